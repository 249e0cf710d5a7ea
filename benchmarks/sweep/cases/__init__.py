"""The tables of cases. Each module has a list named `CASES`."""
