"""Carries the catalog and its API keys from the operator to routers, in memory or by Redis."""
