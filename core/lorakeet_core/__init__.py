"""What every Lorakeet service agrees on. Internal: not a public API."""
