"""What the dialects share: the fields of their bodies, and the one request that each makes."""
