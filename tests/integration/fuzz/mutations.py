"""Changes one value of a document, so that the rest stays well formed."""

import copy
import json
import math
from random import Random

import msgpack

_NUMBERS = (0, 1, -1, 2, 16, 4096, 2**32, 2**63 - 1, 2**64 - 1, -(2**63), 0.5, -0.5, 5e-324, 1e308)
_EDGES = (*_NUMBERS, math.inf, -math.inf, math.nan, None, True, "", "9" * 400, "nan", [], {})


def mutate_messages(data: bytes, rng: Random) -> bytes:
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    messages = list(unpacker)
    _change(messages, rng, (*_EDGES, b"", bytes(32), msgpack.ExtType(1, b"")))
    # No packer would write these: one is too deep, and the other promises what never comes.
    odd = rng.choice((b"\x91" * 1020 + b"\x00", b"\xdd\x00\xff\xff\xff", b"\xdc\x03\xff" * 1000))
    packed = b"".join(map(msgpack.packb, messages))
    return packed.replace(b"\xc0", odd, 1) if rng.random() < 0.05 else packed


def mutate_json(data: bytes, rng: Random) -> bytes:
    document = [json.loads(data)]
    _change(document, rng, (*_EDGES, 10**400, -(10**400)))
    return json.dumps(document[0]).encode()


def _change(root: list, rng: Random, edges: tuple) -> None:
    places = list(_places(root))
    (parent, at), (other, other_at) = rng.choice(places), rng.choice(places)
    value = parent[at]
    borrowed = copy.deepcopy(other[other_at])
    match rng.randrange(8):
        case 0:
            del parent[at]
        case 1:
            parent[at] = borrowed
        case 2 if isinstance(parent, list):
            parent.insert(rng.randrange(len(parent) + 1), copy.deepcopy(value))
        case 3 if isinstance(value, bytes):
            half = value[: len(value) // 2]
            parent[at] = rng.choice((half, half * 2, value * 2, value[:-4]))
        case 4 if isinstance(borrowed, bytes):
            parent[at] = borrowed[:32]
        case _:
            parent[at] = rng.choice(edges)


def _places(node):
    if isinstance(node, list | dict):
        for at in node if isinstance(node, dict) else range(len(node)):
            yield node, at
            yield from _places(node[at])
