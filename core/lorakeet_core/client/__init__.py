"""Calls to agents: desired state, generation, and the state stream."""
