"""HTTP clients: the calls to agents, their state streams, and server-sent events."""
