"""Reads and checks an adapter that PEFT saved."""
