"""`lorakeet import`: from a folder of adapters, and a vLLM command line, to YAML."""
