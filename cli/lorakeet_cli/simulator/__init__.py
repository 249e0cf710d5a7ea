"""`lorakeet simulate`: the code that decides, on a virtual clock and with no data."""
