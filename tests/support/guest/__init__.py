"""A real kubelet, inside a machine that QEMU emulates. tests/e2e/kubelet/README.md explains it."""

from pathlib import Path

# What is slow to make is kept here between runs.
CACHE = Path("/var/cache/lorakeet-kubelet")
