"""A disk tier: its file format, directory, reader, writer and daily write budget."""
