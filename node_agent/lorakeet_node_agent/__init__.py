"""Runs a base model and its adapters on one device. Internal: not a public API."""
