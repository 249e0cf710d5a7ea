"""vLLM's stream of KV events, in order and with its gaps replayed."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgpack
import zmq
import zmq.asyncio

from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK
from lorakeet_node_agent.vllm.client import Json

REPLAY_SECONDS = 2.0
_ANY_ADDRESS = re.compile(r"^tcp://(\*|0\.0\.0\.0|\[::\]|::):")


class KvEvents:
    def __init__(self, url: str, replay_url: str | None, host: str) -> None:
        """The URLs are as vLLM was given them, and it runs on `host`."""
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
        """From the first that comes. None stands for some that are lost."""
        while True:
            number, payload = _numbered(await self._socket.recv_multipart())
            wanted, self._next = number if self._next is None else self._next, number + 1
            if number < wanted:
                raise Unreachable("it has restarted")
            if number > wanted:
                missed = await self._replay(range(wanted, number))
                for each in missed or ():
                    yield _events(each)
                if missed is None:
                    yield None
            yield _events(payload)

    async def _replay(self, numbers: range) -> list[bytes] | None:
        if not self._replay_url:
            return None
        found: list[bytes] = []
        # A new socket each time, so that no rest of an earlier answer is in it.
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
        """Given one TCP address, vLLM connects to it, so that address is ours to bind."""
        address = _address(url, host)
        if url.startswith("tcp://") and not _ANY_ADDRESS.match(url.replace("0.0.0.0", LOOPBACK)):
            with suppress(zmq.ZMQError):  # It is taken, so vLLM has bound it after all.
                self._socket.bind(address)
                return
        self._socket.connect(address)

    def _new_socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.rcvhwm = 0, 0
        return socket


def _address(url: str, host: str) -> str:
    return _ANY_ADDRESS.sub(f"tcp://{host}:", url).replace("//localhost:", f"//{LOOPBACK}:")


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    return int.from_bytes(frames[-2], signed=True), frames[-1]


def _events(payload: bytes) -> list[Json]:
    events: list[Json] = msgpack.unpackb(payload)[1]
    return events
