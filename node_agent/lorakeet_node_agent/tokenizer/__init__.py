"""Reads the base model's and adapters' tokenizer files, and offers them to routers."""
