"""Runs first in each Python pod, and in a cluster that has a brake.

It does what a container's mounts or a GPU would, and lets tests pass on a slow machine.
`patch` fails on a name that has gone, where an assignment would silently change nothing.
"""

import os
import sys
import time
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

if {"agent", "lorakeet_node_agent"} & set(sys.orig_argv):
    from lorakeet_node_agent.engines.step_timer import StepTimer

    def record_and_brake(*arguments, record=StepTimer.record):
        record(*arguments)
        if os.access(os.environ["BRAKE_FILE"], os.F_OK):
            time.sleep(0.1)

    # The engine's thread calls this after each step, and importing it does not import torch.
    patch.object(StepTimer, "record", record_and_brake).start()

if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
    patch("lorakeet_core.telemetry.tracing.LAST_EXPORT_SECONDS", 30).start()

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
