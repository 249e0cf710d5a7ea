"""Reads vLLM's KV events, and turns them into Lorakeet's block keys."""

import asyncio
import re
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgpack
import zmq
import zmq.asyncio

from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, block_keys, is_landmark, reusable_blocks
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.types import Json

REPLAY_SECONDS = 2.0
_ANY_ADDRESS = re.compile(r"^tcp://(\*|0\.0\.0\.0|\[::\]|::):")

RAM = "ram"
_TIERS = {None: DEVICE, "GPU": DEVICE, "CPU": RAM}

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
    position: int
    """The position of the first key in its conversation."""
    copies: dict[str, int] = field(default_factory=dict)
    """The copies in each tier. Two requests may each compute a block, and both are reported."""


class BlockKeyMap:
    """Tracks which of our keys vLLM holds. Its hashes serve only to tell its blocks apart."""

    def __init__(self, block_tokens: int, group: int | None = None) -> None:
        """A model with several kinds of layer has a cache for each. Only `group` is followed."""
        self.held: Counter[str] = Counter()
        self.stored: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        """These three count vLLM's blocks in each tier."""
        self._block_tokens = block_tokens
        self._group = group
        self._epoch = secrets.token_hex(8)
        self._blocks: dict[Hash, _Block] = {}
        # Blocks that begin alike share their first keys.
        self._holders: dict[str, dict[bytes, int]] = {DEVICE: {}, RAM: {}}
        self._changes: dict[str, dict[bytes, bool]] = {}

    def salt(self, root_key: bytes) -> str:
        """Return a cache salt. vLLM repeats it in events, and shares no block between two salts."""
        return f"{root_key.hex()}.{self._epoch}"

    def apply(self, events: Iterable[Json]) -> None:
        for event in events:
            tier = _TIERS.get(event.get("medium"))
            if event["type"] == "AllBlocksCleared":
                self.reset()
            elif tier is None or event.get("group_idx") not in (None, self._group):
                continue
            elif event["type"] == "BlockStored":
                self._learn(event)
                self._count(event["block_hashes"], tier, 1)
            elif event["type"] == "BlockRemoved":
                self._count(event["block_hashes"], tier, -1)

    def reset(self) -> None:
        """Forget all blocks and change the salts, since vLLM announces each block only once."""
        self._epoch = secrets.token_hex(8)
        for tier, holders in self._holders.items():
            if holders:
                self._changes.setdefault(tier, {}).update(dict.fromkeys(holders, False))
            holders.clear()
        self._blocks.clear()
        self.held.clear()

    def take_changes(self) -> dict[str, dict[bytes, bool]]:
        changes = self._changes
        self._changes = {}
        return changes

    def hit_tokens(self, root_key: bytes, prompt: list[int]) -> dict[str, int]:
        """Return a prompt's cached tokens by tier. Below the device, vLLM may find more."""
        keys = block_keys(root_key, prompt[: reusable_blocks(len(prompt)) * BLOCK_TOKENS])
        hits = {}
        reach = 0
        for tier, holders in self._holders.items():
            end = reach
            for position in range(reach // BLOCK_TOKENS, len(keys)):
                if keys[position] in holders:
                    end = (position + 1) * BLOCK_TOKENS
                elif tier == DEVICE or is_landmark(position):
                    break
            end -= end % self._block_tokens
            if end > reach:
                hits[tier] = end - reach
                reach = end
        return hits

    def _learn(self, event: Json) -> None:
        """Compute new blocks' keys. An offloaded one has no salt, but was on the device first."""
        hashes = event["block_hashes"]
        tokens = event["token_ids"]
        if not hashes or len(tokens) != len(hashes) * self._block_tokens:
            return
        if parent := self._blocks.get(event["parent_block_hash"]):
            start = parent.keys[-1]
            position = parent.position + len(parent.keys)
        elif event["parent_block_hash"] is None and (root := self._root_of(event)):
            start = root
            position = 0
        else:
            return
        keys = block_keys(start, tokens)
        each = self._block_tokens // BLOCK_TOKENS
        for at, block_hash in zip(range(0, len(keys), each), hashes, strict=True):
            self._blocks.setdefault(block_hash, _Block(keys[at : at + each], position + at))

    def _root_of(self, event: Json) -> bytes | None:
        for extra in (event.get("extra_keys") or [None])[0] or ():
            root, _, epoch = str(extra).partition(".")
            if epoch == self._epoch:
                return bytes.fromhex(root)
        return None

    def _count(self, hashes: Iterable[Hash], tier: str, change: int) -> None:
        for block_hash in hashes:
            block = self._blocks.get(block_hash)
            if block is None or (copies := block.copies.get(tier, 0) + change) < 0:
                continue
            self.held[tier] += change
            (self.stored if change > 0 else self.dropped)[tier] += 1
            block.copies[tier] = copies
            self._count_keys(block, tier, change)
            if not any(block.copies.values()):
                del self._blocks[block_hash]

    def _count_keys(self, block: _Block, tier: str, change: int) -> None:
        holders = self._holders[tier]
        for position, key in enumerate(block.keys, block.position):
            if tier == DEVICE or is_landmark(position):
                before = holders.pop(key, 0)
                if after := before + change:
                    holders[key] = after
                if not (before and after):
                    self._changes.setdefault(tier, {})[key] = bool(after)
