"""Runs first in each Python pod, to do what a container's mounts or a GPU would.

`patch` fails on a name that has gone, where an assignment would silently change nothing.
"""

import os
import sys
from unittest.mock import patch

if folder := os.environ.get("SERVICE_ACCOUNT_FOLDER"):
    from kubernetes.aio.config import incluster_config

    incluster_config.SERVICE_TOKEN_FILENAME = f"{folder}/token"
    incluster_config.SERVICE_CERT_FILENAME = f"{folder}/ca.crt"

if "--require-gpu" in sys.orig_argv:
    # The nodes' GPUs are only numbers.
    sys.argv = [word for word in sys.argv if word != "--require-gpu"]

if "agent" in sys.orig_argv:
    patch("lorakeet_node_agent.sources.base.SETTLE_SECONDS", 1.0).start()

if os.environ.get("STAND_IN_ENGINE"):
    import stand_in_engine

    sys.modules["lorakeet_node_agent.engines.native.engine"] = stand_in_engine

if os.environ.get("SMALL_ROUTER_CACHES"):
    # No setting sizes these caches. At full size they take hours to fill, which looks like a leak.
    for name, size in {
        "text.prompt_cache.PromptCache.__init__.__defaults__": (2**19,),
        "text.word_cache.CAPACITY_WORDS": 2000,
        "telemetry.request_history.MAX_SERVED": 500,
        "telemetry.request_history.MAX_OF_OTHER_KINDS": 50,
    }.items():
        patch(f"lorakeet_router.{name}", size).start()

if os.environ.get("SMALL_AGENT_CACHES"):
    patch("lorakeet_node_agent.kv.eviction.REMEMBERED_PROMPTS", 500).start()
