"""A generate request's life on the agent, from validation to its last token."""
