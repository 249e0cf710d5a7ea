"""Runs first in each process of a scripted cluster, and gives its agent the scripted engine."""

import sys

if "lorakeet_node_agent" in sys.orig_argv:
    from sweep import scripted_engine

    sys.modules["lorakeet_node_agent.engines.native.engine"] = scripted_engine
