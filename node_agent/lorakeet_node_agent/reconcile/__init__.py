"""Brings the agent to the operator's desired state, and streams its actual state."""
