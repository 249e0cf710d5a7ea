"""Reads tokenizer files, and finds what an adapter changes of its base model's."""
