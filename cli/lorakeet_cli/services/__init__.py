"""`lorakeet agent`, `lorakeet operator` and `lorakeet router`: one service to a process."""
