"""The agent's side of the connector, which puts the tier store under vLLM."""
