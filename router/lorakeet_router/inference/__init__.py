"""Runs a tokenised request on agents, fails it over, and decodes its reply."""
