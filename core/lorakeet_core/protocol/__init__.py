"""The messages between services, whose field names are on the wire, and keys and digests."""
