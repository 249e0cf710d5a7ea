"""Tool calls: how each kind of model is told of tools, writes a call, and is held to one."""
