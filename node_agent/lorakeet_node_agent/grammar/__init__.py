"""Keeps a reply within its grammar."""
