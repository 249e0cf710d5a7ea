"""What it costs to key a long prompt's blocks, against a plain hash chain."""

import hashlib
import timeit
from array import array

from figures import ratios, report
from lorakeet_core.protocol.block_keys import block_keys
from support.models import random_prompt
from workload import VOCABULARY

KEYED_TOKENS = 50_000


def plain_chain(tokens: list[int]) -> list[bytes]:
    data = array("I", tokens).tobytes()
    key = bytes(32)
    keys = []
    for start in range(0, len(data) - 63, 64):
        key = hashlib.sha256(key + data[start : start + 64]).digest()
        keys.append(key)
    return keys


def measure(rounds: int) -> None:
    tokens = random_prompt(KEYED_TOKENS, 0, VOCABULARY)
    ours = []
    plain = []
    for _ in range(rounds):
        ours.append(timeit.timeit(lambda: block_keys(bytes(32), tokens), number=100) * 10)
        plain.append(timeit.timeit(lambda: plain_chain(tokens), number=100) * 10)
    print(f"Block keys for {KEYED_TOKENS} tokens")
    report("Lorakeet", ours, "ms")
    report("plain SHA-256 chain", plain, "ms")
    report("ratio", ratios(ours, plain), "x")
