"""The OpenAI endpoint, and the choice of agent. Internal: not a public API."""
