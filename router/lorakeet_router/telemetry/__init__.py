"""Metrics, logs, traces and the history of recent requests."""
