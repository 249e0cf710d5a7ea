"""The OpenAI API: its requests, its replies and its routes."""
