"""The operator without Kubernetes: Adapters from YAML files, and state in a folder."""
