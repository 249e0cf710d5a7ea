"""The operator: turns Adapters into agents' desired states and the routers' catalog. Internal."""
