"""`lorakeet status`: what the dashboard shows, in a terminal."""
