"""The catalog's way from the operator to routers, in one process or through Redis."""
