"""Back ends that answer at once, to Lorakeet's router as agents and to its peer as vLLM servers."""

import asyncio
import itertools
import json
from collections import OrderedDict
from types import SimpleNamespace

import httptools

from lorakeet_core.protocol.block_keys import RevisionId, packed_block_keys, root_key
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import DEVICE, LINK_PATH, STATE_PATH, TIERS, TOKENIZERS_PATH
from lorakeet_core.protocol.generate import Output, Timings
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Rates,
    RevisionState,
    StateUpdate,
    TierStats,
)
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.requests.link import RouterLink

REVISION = RevisionId("team/chat", "sha256:" + "0" * 64)
STEP_SECONDS = 0.01
BLOCKS_KEPT = 50_000
WORDS = {260: " the", 2365: " quick", 6354: " brown", 16438: " fox"}
RATES = Rates(step=STEP_SECONDS, decode_token=1e-4, prefill_token=1e-4)
TIERS = {tier: TierStats(restore_token=1e-5) for tier in TIERS}


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def head(kind, length=None):
    size = b"transfer-encoding: chunked" if length is None else b"content-length: %d" % length
    return b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\n%s\r\n\r\n" % (kind, size)


def openai_reply(kind, content, finish):
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
    envelope = {"id": "chatcmpl-" + "0" * 32, "object": kind, "created": 0, "model": "chat"}
    return json.dumps(envelope | {"choices": [choice]}, separators=(",", ":")).encode()


END = chunk(b"")
WHOLE = openai_reply(
    "chat.completion", {"message": {"role": "assistant", "content": "a"}}, "length"
)
EVENTS = [
    chunk(b"data: %s\n\n" % openai_reply("chat.completion.chunk", {"delta": {"content": w}}, None))
    for w in WORDS.values()
]
TIMINGS = Timings(1e-3, 0.0, 0.0, 0.0, 1e-2, "slot", {DEVICE: 800})
LAST_EVENT = EVENTS[0] + chunk(b"data: [DONE]\n\n") + END
OUTPUTS = [Output((token,)) for token in WORDS]


class Backend:
    """Like a real agent, it reports the blocks of what it is sent, once a step.

    A reply's first token comes at once. Then each step gives a token to every stream, whichever
    router it is for. With no `step_seconds`, a step is a turn of the event loop.
    """

    def __init__(self, bundle, step_seconds=0):
        self.bundle = bundle
        self.step_seconds = step_seconds
        self._streams = []
        self.info = AgentInfo(0, "model", bundle_digest(bundle), 49152, 8192, 64, 8, 4)
        self.root = root_key("model", REVISION, "team")
        self.blocks = OrderedDict()
        self.fresh = []

    async def serve(self, tls=None):
        loop = asyncio.get_running_loop()
        self.server = await loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, ssl=tls)
        return f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def start(self, stream):
        """Run a generator up to its first `yield` now, and on to the next one in each step."""
        if next(stream, False):
            if not self._streams:
                self._step_later()
            self._streams.append(stream)

    def _step_later(self):
        asyncio.get_running_loop().call_later(self.step_seconds, self._step)

    def _step(self):
        self._streams = [stream for stream in self._streams if next(stream, False)]
        if self._streams:
            self._step_later()

    def take(self, prompt):
        for key in reversed(packed_block_keys(self.root, prompt)):
            if key not in self.blocks:
                self.fresh.append(key)
            self.blocks[key] = None
            self.blocks.move_to_end(key)

    async def report(self, transport):
        gauges = Gauges(spare_slots=7, rates=RATES, tiers=TIERS, in_use=(REVISION.name,))
        held = RevisionState(REVISION, "slot", vocab_size=49152, tokenizer=BASE_TOKENIZER)
        snapshot = StateUpdate("epoch", 0, gauges, self.info, (held,))
        transport.write(head(b"application/msgpack") + chunk(encode(snapshot)))
        for sequence in itertools.count(1):
            for _ in range(100):
                await asyncio.sleep(STEP_SECONDS)
                if self.fresh:
                    break
            if transport.is_closing():
                return
            excess = range(len(self.blocks) - BLOCKS_KEPT)
            dropped = [self.blocks.popitem(last=False)[0] for _ in excess]
            fresh = self.fresh
            self.fresh = []
            update = StateUpdate("epoch", sequence, gauges, blocks=fresh, dropped_blocks=dropped)
            transport.write(chunk(encode(update)))


class _Link(RouterLink):
    """The agent's own end of a link, with nothing behind it."""

    def __init__(self, backend):
        super().__init__(self)
        self._backend = backend
        self._new = []

    def submit(self, request):
        call = SimpleNamespace(request=request, is_aborted=False)
        self._new.append(call)
        return call

    def cancel(self, call):
        call.is_aborted = True

    def flush(self, **options):
        """Send a first token with its call's acceptance, as the peer gets one with its head."""
        new = self._new
        self._new = []
        for call in new:
            self._backend.start(_outputs(call))
        super().flush(**options)
        for call in new:
            self._backend.take(call.request.packed_prompt)


def _outputs(call):
    timings = TIMINGS
    for left in range(call.request.sampling.max_tokens, 1, -1):
        call.send(Output((260,), timings=timings) if timings else OUTPUTS[left % len(OUTPUTS)])
        timings = None
        yield not call.is_aborted
    call.send(Output((260,), finish="length", timings=timings))


def _events(transport, count):
    start = head(b"text/event-stream")
    for left in range(count, 0, -1):
        if transport.is_closing():
            return
        transport.write(start + (EVENTS[left % len(EVENTS)] if left > 1 else LAST_EVENT))
        start = b""
        yield left > 1


class _Connection(asyncio.Protocol):
    def __init__(self, backend):
        self._backend = backend
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            _Link(self._backend).take_over(self._transport)

    def on_url(self, url):
        self._path = url.decode()
        self._body = b""

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        if self._path == LINK_PATH:
            return
        if self._path.startswith(STATE_PATH):
            self._reporting = asyncio.create_task(self._backend.report(self._transport))
        elif self._path.startswith(TOKENIZERS_PATH):
            self._whole(encode(self._backend.bundle))
        elif self._body and (request := json.loads(self._body)).get("stream"):
            self._backend.start(_events(self._transport, request["max_tokens"]))
        else:
            self._whole(WHOLE)

    def _whole(self, body):
        self._transport.write(head(b"application/json", len(body)) + body)
