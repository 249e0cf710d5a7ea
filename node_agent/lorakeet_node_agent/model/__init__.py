"""Reads a base model's config and an adapter's PEFT files, for either engine."""
