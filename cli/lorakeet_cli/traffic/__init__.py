"""The requests that `lorakeet bench` sends and `lorakeet simulate` replays."""
