"""The engines that `make bench` runs in turn: Lorakeet and its peers."""
