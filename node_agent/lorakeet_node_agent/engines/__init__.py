"""The `Engine` interface, and the two engines that implement it."""
