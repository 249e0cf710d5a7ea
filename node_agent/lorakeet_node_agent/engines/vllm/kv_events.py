"""Reads vLLM's KV events, and turns them into Lorakeet's block keys."""

import asyncio
import itertools
import re
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgpack
import zmq
import zmq.asyncio

from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, Activation, block_keys, reusable_blocks
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.vllm.activation import find_fork
from lorakeet_node_agent.prompt_keys import prompt_keys

REPLAY_SECONDS = 2.0
_ANY_ADDRESS = re.compile(r"^tcp://(\*|0\.0\.0\.0|\[::\]|::):")
# An event may come after its reply, so a tagged prompt is kept until so many more have come.
_TAGGED_PROMPTS = 512
_DEVICE_MEDIA = (None, "GPU")

Hash = int | bytes


class KvEvents:
    """vLLM's stream of KV events, in order and with its gaps replayed."""

    def __init__(self, url: str, replay_url: str | None, host: str) -> None:
        """The URLs are as vLLM was given them, and vLLM runs on `host`."""
        self._context = zmq.asyncio.Context()
        self._replay_url = replay_url and _address(replay_url, host)
        self._next: int | None = None
        self._socket = self._new_socket(zmq.SUB)
        self._socket.subscribe(b"")
        try:
            self._join(url, host)
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"its KV events at {quoted(url)} cannot be read: {error}") from None

    def close(self) -> None:
        self._context.destroy(linger=0)

    async def batches(self) -> AsyncGenerator[list[Json] | None, None]:
        """Yield each batch from the first that arrives, and None where some are lost."""
        while True:
            number, payload = _numbered(await self._socket.recv_multipart())
            wanted = number if self._next is None else self._next
            self._next = number + 1
            if number < wanted:
                raise Unreachable("it has restarted")
            if number > wanted:
                missed = await self._replay(range(wanted, number))
                if missed is None:
                    yield None
                for each in missed or ():
                    yield _events(each)
            yield _events(payload)

    async def _replay(self, numbers: range) -> list[bytes] | None:
        if not self._replay_url:
            return None
        found: list[bytes] = []
        # Each replay has a new socket, so that nothing of an earlier answer is left in it.
        with self._new_socket(zmq.DEALER) as socket, suppress(TimeoutError, zmq.ZMQError):
            socket.connect(self._replay_url)
            async with asyncio.timeout(REPLAY_SECONDS):
                await socket.send_multipart([b"", numbers.start.to_bytes(8)])
                for wanted in numbers:
                    number, payload = _numbered(await socket.recv_multipart())
                    if number != wanted:
                        return None
                    found.append(payload)
                return found
        return None

    def _join(self, url: str, host: str) -> None:
        """Bind or connect. Given one TCP address, vLLM connects to it, so we have to bind it."""
        address = _address(url, host)
        if url.startswith("tcp://") and not _ANY_ADDRESS.match(url.replace("0.0.0.0", LOOPBACK)):
            with suppress(zmq.ZMQError):  # It is taken, so vLLM has bound it after all.
                self._socket.bind(address)
                return
        self._socket.connect(address)

    def _new_socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.rcvhwm = 0
        return socket


def _address(url: str, host: str) -> str:
    return _ANY_ADDRESS.sub(f"tcp://{host}:", url).replace("//localhost:", f"//{LOOPBACK}:")


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    return int.from_bytes(frames[-2], signed=True), frames[-1]


def _events(payload: bytes) -> list[Json]:
    events: list[Json] = msgpack.unpackb(payload)[1]
    return events


@dataclass(slots=True)
class _Block:
    keys: list[bytes]
    """Our keys, of which one of vLLM's blocks may have several."""
    is_in_window: bool = False
    """Whether it is part of a long prompt's last window, where `keys` are not its own."""
    copies: int = 0
    """Two requests may each compute a block, and both are reported."""


class BlockKeyMap:
    """Tracks which of our keys vLLM's device holds. Its hashes only tell its blocks apart."""

    def __init__(self, block_tokens: int, group: int | None = None) -> None:
        """A model with several kinds of layer has a cache for each. Only `group` is followed."""
        self.held = 0
        self.stored = 0
        self.dropped = 0
        """These three count vLLM's blocks."""
        self._block_tokens = block_tokens
        self._group = group
        self._epoch = secrets.token_hex(8)
        self._blocks: dict[Hash, _Block] = {}
        # Blocks that begin alike share their first keys.
        self._holders: dict[bytes, int] = {}
        self._changes: dict[bytes, bool] = {}
        self._window: int | None = None
        self._tagged: dict[str, list[bytes]] = {}
        self._tags = itertools.count()

    def salt(self, root_key: bytes) -> str:
        """Return a cache salt. vLLM repeats it in events, and shares no block between two salts."""
        return f"{root_key.hex()}.{self._epoch}"

    def tag(
        self, root_key: bytes, prompt: Sequence[int], activation: Activation | None = None
    ) -> Json:
        """Return the fields that a request needs besides its salt, for its events to be read.

        If every layer has a sliding window, vLLM keeps only the blocks of a prompt's last window.
        Their events lack the salt and a known parent, but they repeat the request's session.
        """
        if self._window is None or len(prompt) <= self._window:
            return {}
        session = f"{next(self._tags)}.{self._epoch}"
        reusable = (len(prompt) - 1) // self._block_tokens * self._block_tokens
        self._tagged[session] = prompt_keys(root_key, prompt[:reusable], activation)
        if len(self._tagged) > _TAGGED_PROMPTS:
            del self._tagged[next(iter(self._tagged))]
        return {"session_id": session}

    def apply(self, events: Iterable[Json]) -> None:
        for event in events:
            is_on_device = event.get("medium") in _DEVICE_MEDIA
            if event["type"] == "AllBlocksCleared":
                self.reset()
            elif not is_on_device or event.get("group_idx") not in (None, self._group):
                continue
            elif event["type"] == "BlockStored":
                self._learn(event)
                self._count(event["block_hashes"], 1)
            elif event["type"] == "BlockRemoved":
                self._count(event["block_hashes"], -1)

    def reset(self) -> None:
        """Forget all blocks and change the salts, since vLLM announces each block only once."""
        self._epoch = secrets.token_hex(8)
        self._changes.update(dict.fromkeys(self._holders, False))
        self._holders.clear()
        self._blocks.clear()
        self._tagged.clear()
        self.held = 0

    def take_changes(self) -> dict[str, dict[bytes, bool]]:
        changes = self._changes
        self._changes = {}
        return {DEVICE: changes} if changes else {}

    def hit_tokens(
        self, root_key: bytes, prompt: Sequence[int], activation: Activation | None = None
    ) -> int:
        """Return how many of a prompt's tokens are cached on the device."""
        reusable = prompt[: reusable_blocks(len(prompt)) * BLOCK_TOKENS]
        keys = prompt_keys(root_key, reusable, activation)
        found = len(list(itertools.takewhile(self._holders.__contains__, keys))) * BLOCK_TOKENS
        return found - found % self._block_tokens

    def _learn(self, event: Json) -> None:
        """Compute the keys of new blocks."""
        if event.get("kv_cache_spec_kind") == "sliding_window":
            self._window = event["kv_cache_spec_sliding_window"]
        if not (hashes := event["block_hashes"]):
            return
        if tagged := self._tagged.get(event.get("session_id", "")):
            self._learn_window(hashes, tagged)
            return
        length = len(hashes) * self._block_tokens
        # A window omits the block that ends with the prompt, since no hit can include that.
        if len(event["token_ids"]) not in (
            length,
            length + self._block_tokens * bool(self._window),
        ):
            return
        tokens = event["token_ids"][:length]
        parent = self._blocks.get(event["parent_block_hash"])
        if parent and not parent.is_in_window:
            start = parent.keys[-1]
        elif event["parent_block_hash"] is None and (root := self._root_of(event)):
            start = root
        else:
            return
        each = self._block_tokens // BLOCK_TOKENS
        activation, fork = find_fork(event)
        first = activation.position // self._block_tokens - fork if activation else 0
        keys = block_keys(start, tokens, activation, first * each)
        for at, block_hash in zip(range(0, len(keys), each), hashes, strict=True):
            self._blocks.setdefault(block_hash, _Block(keys[at : at + each]))

    def _learn_window(self, hashes: list[Hash], keys: list[bytes]) -> None:
        """Let the last block stand for the whole prompt. It is evicted first, ending the hit."""
        self._blocks.setdefault(hashes[-1], _Block(keys, is_in_window=True))
        for block_hash in hashes[:-1]:
            self._blocks.setdefault(block_hash, _Block([], is_in_window=True))

    def _root_of(self, event: Json) -> bytes | None:
        for extra in (event.get("extra_keys") or [None])[0] or ():
            root, _, epoch = str(extra).partition(":")[0].partition(".")
            if epoch == self._epoch:
                return bytes.fromhex(root)
        return None

    def _count(self, hashes: Iterable[Hash], change: int) -> None:
        for block_hash in hashes:
            if (block := self._blocks.get(block_hash)) is None:
                continue
            self.held += change
            if change > 0:
                self.stored += 1
            else:
                self.dropped += 1
            block.copies += change
            self._count_keys(block.keys, change)
            if not block.copies:
                del self._blocks[block_hash]

    def _count_keys(self, keys: Iterable[bytes], change: int) -> None:
        for key in keys:
            before = self._holders.pop(key, 0)
            if after := before + change:
                self._holders[key] = after
            if not (before and after):
                self._changes[key] = bool(after)
