"""What every process needs: tasks, worker processes, caches and memory limits."""
