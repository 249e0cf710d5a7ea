"""Tokenises prompts and detokenises replies, with the caches that make it quick."""
