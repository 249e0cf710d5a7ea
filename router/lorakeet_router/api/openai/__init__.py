"""OpenAI's request and response formats, and the handler that serves them."""
