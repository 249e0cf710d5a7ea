"""One generate call on a link, which hands each output on as soon as its frame is read."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable

from lorakeet_core.errors import Failure, ProtocolError, Unavailable, error_from
from lorakeet_core.protocol.codec import decode
from lorakeet_core.protocol.generate import Logprobs, Output
from lorakeet_core.protocol.link import Item

Wait = Callable[[], Awaitable[None]]
Receiver = Callable[[Output], Wait | None]
"""Takes a call's next output. It runs within the link's read, since waking a task costs more.

If it must wait, as for a slow client, it returns a function for the call's own task to await. The
call's later outputs are held until then. If it raises, the call ends with that error.
"""

_ACCEPTED = Output()


class Call:
    __slots__ = (
        "_cached_tokens",
        "_error",
        "_held",
        "_is_held",
        "_receive",
        "_scores",
        "_wait",
        "_waiter",
        "accept_by",
        "is_over",
    )

    def __init__(self, receive: Receiver, accept_by: float) -> None:
        self.accept_by = accept_by
        """This is infinite once the agent has answered."""
        self.is_over = False
        """Whether the agent has sent its last output."""
        self._receive = receive
        self._cached_tokens = 0
        self._scores: list[Logprobs] = []
        self._is_held = False
        # What is held stays as it came, which is smallest. `max_tokens` bounds it.
        self._held: deque[Item | Failure] = deque()
        self._wait: Wait | None = None
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def deliver(self, item: Item | Failure) -> None:
        """Take the call's next item, or the failure of its link. This never raises."""
        if self._is_held:
            self._held.append(item)
            return
        try:
            if type(item) is int:
                wait = self._receive(Output((item,), self._cached_tokens))
            else:
                wait = self._read(item)
            if wait is None and not self.is_over:
                return
            self._wait = wait
        except Exception as error:
            self._error = error
        self._is_held = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def run(self) -> None:
        """Return once the receiver has had the last output."""
        try:
            while True:
                if not self._is_held:
                    self._waiter = asyncio.get_running_loop().create_future()
                    await self._waiter
                if self._error:
                    raise self._error
                if self._wait:
                    await self._wait()
                if self.is_over:
                    return
                self._is_held = False
                while self._held and not self._is_held:
                    self.deliver(self._held.popleft())
        finally:
            self._error = None  # Its traceback refers to this object.

    def _read(self, item: Item | Failure) -> Wait | None:
        self.accept_by = math.inf
        if item is None:
            return self._receive(_ACCEPTED)
        if isinstance(item, Failure):
            raise error_from(item)
        if not isinstance(item, bytes):
            raise Unavailable("the agent sent something other than an output")
        try:
            output = decode(Output, item)
        except ProtocolError as error:
            raise Unavailable(str(error)) from error
        self.is_over = output.is_last
        if output.failure:
            raise error_from(output.failure)
        if not (output.tokens or output.finish):
            self._scores += output.prompt_logprobs
            return None
        if self._scores:
            output.prompt_logprobs = (*self._scores, *output.prompt_logprobs)
            self._scores = []
        self._cached_tokens = output.cached_tokens
        return self._receive(output)
