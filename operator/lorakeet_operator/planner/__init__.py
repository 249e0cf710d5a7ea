"""The planner: pure functions from a snapshot and a clock to a plan."""
