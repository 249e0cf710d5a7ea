"""What each of vLLM's ranks and the node agent say to each other, over a Unix socket.

A rank says `Hello`, and is handed the agent's shared memory as a file descriptor. From then on,
it announces each `Load` and `Save`. The agent answers with any number of `Copy`, and one `Done`.
"""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

VERSION = 1

# These are keys of a request's `kv_transfer_params`.
TICKET = "lorakeet_ticket"
"""The agent's name for the request. The connector leaves alone a request that has none."""
STORED_TOKENS = "lorakeet_stored_tokens"
"""How many leading tokens the tiers held when the request was sent."""
DESCRIBE = "lorakeet_describe"
"""Asks for a `Description`, which the reply gives under the same key."""

ACTIVATION = "lorakeet_activation"
"""In a request's `vllm_xargs`: where its adapter comes on, and the revision's name and digest."""
SCORES = "lorakeet_scores"
"""In a request's `vllm_xargs`, it asks for the prompt's scores as two arrays in base64.

The reply's `kv_transfer_params` has them under the same key. Each row of the first, in float32, has
a token's logprob and the likeliest tokens'. The second, in int32, has its rank and their ids.
"""
PURGE = "lorakeet_purge"
"""In a request's `vllm_xargs`: the present tag of each tenant whose other blocks are to go."""

# These are variables of vLLM's environment, for the plugin.
SLOT_MEMORY = "LORAKEET_SLOT_MEMORY"
"""The bytes that LoRA slots may take, or `auto` for a share of the device's."""
HOST_MEMORY = "LORAKEET_HOST_MEMORY"
"""The bytes of RAM that are set aside for the server, such as its container's request."""
MORE_SEQS = "LORAKEET_MORE_SEQS"
"""The most sequences that may be added to the batch on a GPU."""

# The plugin adds these labels to the metric `vllm:cache_config_info`.
MAX_SEQS_LABEL = "lorakeet_max_num_seqs"
ON_GPU_LABEL = "lorakeet_on_gpu"
SCORES_LABEL = "lorakeet_scores_prompts"
PURGES_LABEL = "lorakeet_purges"

_LENGTH = struct.Struct("<I")


def tag_in(salt: str | None) -> str:
    """Return the `TENANT-PURGE` that follows the last colon of a cache salt, or else nothing."""
    _, colon, tag = (salt or "").rpartition(":")
    return tag if colon else ""


class Description(msgspec.Struct):
    """What vLLM's scheduler knows, and tells the agent over HTTP."""

    sockets: list[str] = []
    """The path of each rank's socket."""
    block_tokens: int = 0
    fault: str = ""
    """Why the tiers cannot hold this cache, if they cannot."""


class Message(msgspec.Struct, tag=True):
    pass


class Hello(Message):
    version: int
    block_bytes: int = 0
    """The bytes of this rank's part of a block."""
    layout: str = ""
    """All that gives those bytes their meaning, other than the model's weights."""
    fault: str = ""
    """Why this rank's blocks cannot be copied, if they cannot."""


class Load(Message):
    """vLLM has set these blocks aside for a prompt's blocks from `start` on."""

    request: str
    ticket: str
    blocks: list[int]
    start: int


class Save(Message):
    """A request has ended, and vLLM keeps its full blocks until the agent is done with them."""

    request: str
    ticket: str
    blocks: list[int]
    reply: list[int]


class Copy(Message):
    """Copy each block to or from the shared memory at its offset, and answer with `Copied`."""

    to_device: bool
    blocks: list[int]
    offsets: list[int]


class Copied(Message):
    pass


class Done(Message):
    request: str
    loaded: int = 0
    """How many of a load's leading blocks are filled. vLLM computes the others."""


_DECODER = msgspec.msgpack.Decoder(Hello | Load | Save | Copy | Copied | Done)


class Channel:
    """One end of a connection. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """Send a message. If the other end has gone, the receiving thread finds that out."""
        packed = msgspec.msgpack.encode(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(packed)) + packed)

    def __iter__(self) -> Iterator[Message]:
        """Yield each message until the other end has gone."""
        with self.socket.makefile("rb") as stream, suppress(ConnectionError):
            while len(head := stream.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(head)
                if len(packed := stream.read(length)) < length:
                    return
                yield _DECODER.decode(packed)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Only this wakes a thread that is receiving.
        self.socket.close()
