"""What the router knows of the cluster: the catalog, agents' state and model names."""
