"""Logs, traces and the metrics that more than one service exports."""
