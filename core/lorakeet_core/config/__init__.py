"""Settings, overrides and Secrets, and the files that users write them in."""
