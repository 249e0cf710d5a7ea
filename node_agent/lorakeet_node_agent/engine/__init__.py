"""The engine interface, and the built-in torch engine. `interface` imports no torch."""
