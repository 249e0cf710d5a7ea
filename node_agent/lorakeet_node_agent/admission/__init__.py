"""Decides which requests run, wait or pause, and which adapter gets a slot. It does no I/O."""
