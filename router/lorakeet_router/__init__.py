"""The router, which serves OpenAI's API and picks each request's agent. It is not a public API."""
