"""The agent's connections to vLLM's ranks, which together act as the tier store's copier."""

import secrets
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

import msgspec
import numpy

from lorakeet_connector.messages import (
    VERSION,
    Channel,
    Copied,
    Copy,
    Done,
    Hello,
    Load,
    Message,
    Save,
)
from lorakeet_core.errors import EngineLost, LorakeetError, quoted
from lorakeet_node_agent.engines.vllm.tiers.shared_memory import SharedMemory, SharedSlab
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.options import aligned

HELLO_SECONDS = 10.0


class NoTiers(LorakeetError):
    """Why this vLLM runs without the tiers below its device."""


@dataclass(eq=False)
class _Rank:
    channel: Channel
    messages: Iterator[Message]
    hello: Hello
    offset: int
    """Where this rank's part begins in a block, which holds each rank's part in turn."""
    copies: deque[Future[None]] = field(default_factory=deque)


class Ranks:
    def __init__(self, paths: Sequence[str], block_tokens: int) -> None:
        """Connect to each rank's socket, or raise NoTiers."""
        self.on_transfer: Callable[[Load | Save], None] = self.finish
        """Called on some thread, once every rank has announced a transfer."""
        self.lost: Future[None] = Future()
        """Fails with EngineLost once any rank has gone."""
        self.session = secrets.token_hex(16)
        """Every ticket begins with this, so that no other client of vLLM can make one up."""
        self.block_bytes = 0
        self.block_tokens = block_tokens
        self._ranks: list[_Rank] = []
        self._announcements: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        with ExitStack() as stack:
            for path in paths:
                channel = Channel(socket.socket(socket.AF_UNIX))
                stack.callback(channel.close)
                self._join(channel, path)
            self.memory = SharedMemory()
            for rank in self._ranks:
                socket.send_fds(rank.channel.socket, [b"\0"], [self.memory.descriptor])
            stack.pop_all()
        self.layouts = [rank.hello.layout for rank in self._ranks]
        for rank in self._ranks:
            threading.Thread(target=self._read, args=(rank,), name="kv-rank", daemon=True).start()
        # A rank answers only once it has the memory, and would end a transfer unseen before that.
        self._copy([], [], to_device=False)

    def close(self) -> None:
        for rank in self._ranks:
            rank.channel.close()
        self.memory.close()

    def finish(self, transfer: Load | Save, loaded: int = 0) -> None:
        """Give a transfer's blocks back to vLLM."""
        for rank in self._ranks:
            rank.channel.send(Done(transfer.request, loaded))

    def prepare_thread(self) -> None:
        """Do nothing, since the ranks make the copies."""

    def new_slab(self, blocks: int) -> SharedSlab:
        return SharedSlab(self.memory, blocks, aligned(self.block_bytes))

    def copy_out(self, blocks: Sequence[int], hosts: Sequence[HostBlock]) -> None:
        try:
            for host in hosts:
                if not host.is_touched:
                    self.memory.commit(_offset(host), self.block_bytes)
        except OSError as error:
            # The store passes over an OSError, and would serve the blocks as if they were filled.
            raise MemoryError(f"no memory for KV blocks: {error.strerror}") from None
        self._copy(blocks, hosts, to_device=False)

    def copy_in(self, hosts: Sequence[HostBlock], blocks: Sequence[int]) -> None:
        self._copy(blocks, hosts, to_device=True)

    def copy_within(self, sources: Sequence[HostBlock], targets: Sequence[HostBlock]) -> None:
        for source, target in zip(sources, targets, strict=True):
            numpy.copyto(numpy.asarray(target.view), numpy.asarray(source.view))

    def _join(self, channel: Channel, path: str) -> None:
        messages = iter(channel)
        try:
            channel.socket.settimeout(HELLO_SECONDS)
            channel.socket.connect(path)
            hello = next(messages, None)
            channel.socket.settimeout(None)
        except TimeoutError:
            raise NoTiers("the connector does not answer, so it may have another agent") from None
        except OSError as error:
            raise NoTiers(
                f"the connector's socket {quoted(path)} cannot be used ({error.strerror or error})"
                ": run vLLM as the agent's user, where both have that path"
            ) from None
        except msgspec.DecodeError:
            hello = None
        if not isinstance(hello, Hello) or hello.version != VERSION:
            raise NoTiers("the connector is of another release: run `lorakeet connector` again")
        if hello.fault:
            raise NoTiers(hello.fault)
        self._ranks.append(_Rank(channel, messages, hello, self.block_bytes))
        self.block_bytes += hello.block_bytes

    def _copy(self, blocks: Sequence[int], hosts: Sequence[HostBlock], *, to_device: bool) -> None:
        """Return once every rank has copied its part, or raise EngineLost."""
        copies: list[Future[None]] = [Future() for _ in self._ranks]
        # A rank answers in order, so copies must be sent in the order of its queue.
        with self._sending:
            for rank, copy in zip(self._ranks, copies, strict=True):
                with self._lock:
                    if self.lost.done():
                        raise _lost()
                    rank.copies.append(copy)
                offsets = [_offset(host) + rank.offset for host in hosts]
                rank.channel.send(Copy(to_device, list(blocks), offsets))
        for copy in copies:
            copy.result()

    def _read(self, rank: _Rank) -> None:
        try:
            for message in rank.messages:
                if isinstance(message, Copied):
                    rank.copies.popleft().set_result(None)
                elif isinstance(message, Load | Save):
                    self._note(rank, message)
        finally:
            with self._lock:
                if not self.lost.done():
                    self.lost.set_exception(_lost())
            for copy in rank.copies:
                copy.set_exception(_lost())

    def _note(self, rank: _Rank, transfer: Load | Save) -> None:
        if not transfer.ticket.startswith(self.session):
            # It is an earlier agent's, which the other ranks may have ended already.
            rank.channel.send(Done(transfer.request))
            return
        with self._lock:
            self._announcements[transfer.request] += 1
            if self._announcements[transfer.request] < len(self._ranks):
                return
            del self._announcements[transfer.request]
        self.on_transfer(transfer)


def _offset(host: HostBlock) -> int:
    return cast(SharedSlab, host.slab).offset(host.index)


def _lost() -> EngineLost:
    return EngineLost("vLLM's KV connector has gone")
