"""`make check-gpu`: the tests and benchmarks that need a GPU, in parts of a few minutes."""
