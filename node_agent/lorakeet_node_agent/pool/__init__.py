"""The adapter pool: disk store, host RAM and device slots."""
