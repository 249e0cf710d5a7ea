"""Adapter weights on this agent: fetched, stored on disk, cached in RAM, loaded in slots."""
