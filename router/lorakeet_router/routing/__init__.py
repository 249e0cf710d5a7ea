"""Picks the agent for each request. Nothing here does I/O or reads a clock."""
