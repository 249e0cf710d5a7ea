"""Back ends that answer at once, to Lorakeet's router as agents and to its peer as vLLM servers."""

import asyncio
import itertools
import json
from collections import OrderedDict

import httptools
import msgpack

from lorakeet_core.protocol.block_keys import RevisionId, packed_block_keys, root_key
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import DEVICE, GENERATE_PATH, STATE_PATH, TIERS, TOKENIZERS_PATH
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


def outputs():
    """Return the first output, those in between, the last, and one that is both first and last."""

    def output(token=260, **fields):
        return chunk(encode(Output((token,), **fields)))

    last, only = (output(timings=timings, finish="length") + END for timings in (None, TIMINGS))
    return output(timings=TIMINGS), list(map(output, WORDS)), last, only


class Backend:
    """Like a real agent, it reports the blocks of what it is sent, once a step."""

    def __init__(self, bundle):
        self.bundle = bundle
        self.outputs = outputs()
        self.info = AgentInfo(0, "model", bundle_digest(bundle), 49152, 8192, 64, 8, 4)
        self.root = root_key("model", REVISION, "team")
        self.blocks = OrderedDict()
        self.fresh = []

    async def serve(self):
        loop = asyncio.get_running_loop()
        self.server = await loop.create_server(lambda: _Connection(self), "127.0.0.1", 0)
        return f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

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


class _Connection(asyncio.Protocol):
    def __init__(self, backend):
        self._backend = backend
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._path = url.decode()
        self._body = b""

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        if self._path == GENERATE_PATH:
            _, request = msgpack.unpackb(self._body)
            count = request["sampling"]["max_tokens"]
            first, middle, last, only = self._backend.outputs
            self._transport.write(head(b"application/msgpack") + (first if count > 1 else only))
            if count > 1:
                self._stream(b"", middle, last, count - 1)
            self._backend.take(request["packed_prompt"])
        elif self._path.startswith(STATE_PATH):
            self._reporting = asyncio.create_task(self._backend.report(self._transport))
        elif self._path.startswith(TOKENIZERS_PATH):
            self._whole(encode(self._backend.bundle))
        elif self._body and (request := json.loads(self._body)).get("stream"):
            self._stream(head(b"text/event-stream"), EVENTS, LAST_EVENT, request["max_tokens"])
        else:
            self._whole(WHOLE)

    def _whole(self, body):
        self._transport.write(head(b"application/json", len(body)) + body)

    def _stream(self, start, pieces, last, left):
        """Write each token by itself, taking turns with the other streams."""
        if self._transport.is_closing():
            return
        self._transport.write(start + (pieces[left % len(pieces)] if left > 1 else last))
        if left > 1:
            asyncio.get_running_loop().call_soon(self._stream, b"", pieces, last, left - 1)
