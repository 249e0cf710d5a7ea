"""A disk tier: its accounting, directory, reader, writer and daily write budget."""
