"""`lorakeet up`: every service on one machine."""
