"""The operator on Kubernetes: leader election, informers, and writing statuses and Events."""
