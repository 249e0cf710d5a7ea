"""The messages between services, and the identities of blocks and revisions."""
