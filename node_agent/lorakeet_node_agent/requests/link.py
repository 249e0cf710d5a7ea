"""An agent's end of its link to a router: submits the calls, and sends their outputs back."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lorakeet_core.errors import BadRequest, BodyTooLarge, ProtocolError, RequestError
from lorakeet_core.protocol.codec import MAX_MESSAGE_BYTES, decode, encode
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.generate import GenerateRequest, Output
from lorakeet_core.protocol.link import UPGRADE_HEADERS, Frame, LinkEnd, Piece
from lorakeet_node_agent.requests.manager import ActiveRequest, RequestManager

# A router decodes this many of a prompt's log-probabilities in about a millisecond.
SCORES_AT_ONCE = 4096

log = logging.getLogger(__name__)


class RouterLink(LinkEnd):
    def __init__(self, requests: RequestManager) -> None:
        super().__init__()
        self._requests = requests
        self._calls: dict[int, ActiveRequest] = {}
        self._arriving: dict[int, bytearray] = {}
        self._http: asyncio.BaseProtocol | None = None

    def take_over(self, transport: asyncio.Transport) -> None:
        """Accept the upgrade that a router has asked for on this connection."""
        self._http = transport.get_protocol()
        transport.set_protocol(self)
        transport.write(f"HTTP/1.1 101 Switching Protocols\r\n{UPGRADE_HEADERS}\r\n".encode())
        self.connection_made(transport)
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self._send_heartbeat)

    def close(self) -> None:
        """Send what is ready and hang up, which aborts the calls that still run."""
        self.flush()
        if self._transport:
            self._transport.close()

    def take(self, frame: Frame) -> None:
        for call, item in frame.items:
            if item is None:
                self._abort(call)
            elif isinstance(item, int) or call in self._calls:
                raise ProtocolError(f"call {call} has an item out of place")
            elif isinstance(item, Piece):
                self._gather(call, item.data)
            elif call in self._arriving:
                self._gather(call, item)
                self._submit(call, self._arriving.pop(call))
            else:
                self._submit(call, item)
        # A request may kill the agent once it runs, and routers suspect only accepted ones.
        self.flush()

    def break_off(self, error: ProtocolError) -> None:
        log.warning("closing a router's link: %s", error)
        if self._transport:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._heartbeat.cancel()
        for call in list(self._calls):
            self._abort(call)
        if self._http:
            self._http.connection_lost(error)

    def send_message(self, call: int, output: Output) -> None:
        """Send an output that is more than a token."""
        if call not in self._calls:
            return
        if output.is_last:
            del self._calls[call]
        if output.prompt_logprobs:
            self.send_parts(call, _in_slices(output))
        else:
            self.send(call, encode(output))

    def _gather(self, call: int, data: bytes) -> None:
        message = self._arriving.setdefault(call, bytearray())
        if len(message) <= MAX_MESSAGE_BYTES:
            message += data

    def _submit(self, call: int, message: bytes | bytearray) -> None:
        try:
            if len(message) > MAX_MESSAGE_BYTES:
                raise BodyTooLarge(f"the request is over {MAX_MESSAGE_BYTES} bytes")
            active = self._requests.submit(decode(GenerateRequest, message))
        except Exception as error:
            self.send(call, encode(Output(failure=_as_refusal(error).failure)))
        else:
            active.send = _Outputs(self, call).send
            self._calls[call] = active
            self.send(call, None)

    def _abort(self, call: int) -> None:
        self._arriving.pop(call, None)
        self.drop_parts(call)
        if active := self._calls.pop(call, None):
            self._requests.cancel(active)

    def _send_heartbeat(self) -> None:
        self.flush(even_empty=True)
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self._send_heartbeat)


@dataclass(slots=True)
class _Outputs:
    """Sends each output of one call in the shortest form that loses nothing."""

    link: RouterLink
    call: int
    cached_tokens: int = 0

    def send(self, output: Output) -> None:
        if (
            len(output.tokens) != 1
            or output.cached_tokens != self.cached_tokens
            or output.finish
            or output.failure
            or output.timings
            or output.device_seconds
            or output.logprobs
            or output.prompt_logprobs
        ):
            if output.tokens:
                self.cached_tokens = output.cached_tokens
            self.link.send_message(self.call, output)
        else:
            self.link.send(self.call, output.tokens[0])


def _in_slices(output: Output) -> Iterator[bytes]:
    """Encode a prompt's scores a slice at a time, and then the output that they came with."""
    scores = output.prompt_logprobs
    places = max(SCORES_AT_ONCE // (1 + len(scores[0].top)), 1)
    for start in range(0, len(scores), places):
        yield encode(Output(prompt_logprobs=scores[start : start + places]))
    yield encode(replace(output, prompt_logprobs=()))


def _as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ProtocolError):
        return BadRequest(str(error))
    log.error("a request could not be submitted", exc_info=error)
    return RequestError("an internal error; the agent's log has it")
