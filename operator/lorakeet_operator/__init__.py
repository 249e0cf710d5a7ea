"""Decides where adapters live. Internal: not a public API."""
