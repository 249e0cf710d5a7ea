"""The `lorakeet` command. Internal: not a public API."""
