"""The example adapters that `lorakeet up` serves when it is given no path."""
