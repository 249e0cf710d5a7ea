"""Which agent a request goes to. Nothing here does I/O, and it is told the time."""
