"""Stands for a vLLM that an agent starts, and that answers some adapters with a 500."""

import json
import os
import sys
import threading

from support.vllm.tapes import Player

CAUSE = "the kernel has no such shape"


def refuse(status, text):
    if any(digest in text for digest in os.environ["REFUSED_DIGESTS"].split()):
        return 500, json.dumps({"error": {"message": CAUSE, "code": 500}})
    return status, text


if __name__ == "__main__":
    flags = dict(each.split("=", 1) for each in sys.argv if "=" in each)
    player = Player("contract", flags["--model"])
    player.port = int(flags["--port"])
    player.overrides["/v1/load_lora_adapter"] = refuse
    with player:
        threading.Event().wait()
