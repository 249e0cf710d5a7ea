"""The client port: its routes, and the limits on request bodies."""
