"""Closed-loop chat traffic that costs far less to send than to route."""

import asyncio
import itertools
import json
import random
import time
from pydoc_data.topics import topics

import httptools

KEY = "key"
CONVERSATIONS = 256
TURNS = 7
TURN_CHARACTERS = 480
ADDED_CHARACTERS = 200
CHAT_ROUTE = "/v1/chat/completions"
# Each route has its keys for the messages and their limit, and what marks a token in its stream.
ROUTES = {
    CHAT_ROUTE: ("messages", "max_tokens", b'"content":'),
    "/v1/responses": ("input", "max_output_tokens", b'"delta":'),
    "/v1/messages": ("messages", "max_tokens", b'"text_delta"'),
}
_PROSE = " ".join(" ".join(topics.values()).split())


class Chats:
    """Each request is one of the conversations, with a reply and a question that are new."""

    def __init__(self, route=CHAT_ROUTE):
        self._route = route
        self._messages_key, self._limit_key, self._token_mark = ROUTES[route]
        self._rng = random.Random(0)
        self._numbers = itertools.count()
        roles = ("user", "assistant")
        self._known = [
            json.dumps(
                [
                    {"role": roles[n % 2], "content": self._text(TURN_CHARACTERS)}
                    for n in range(TURNS)
                ]
            )[:-1]
            for _ in range(CONVERSATIONS)
        ]

    def _text(self, length):
        start = self._rng.randrange(len(_PROSE) - length)
        return f"{next(self._numbers)} {_PROSE[start : start + length]}"

    def request(self, tokens):
        added = [
            {"role": r, "content": self._text(ADDED_CHARACTERS)} for r in ("assistant", "user")
        ]
        options = f'"{self._limit_key}":{tokens},"stream":{json.dumps(tokens > 1)}'
        messages = f"{self._rng.choice(self._known)},{json.dumps(added)[1:]}"
        body = f'{{"model":"chat",{options},"{self._messages_key}":{messages}}}'
        return (
            f"POST {self._route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    def tokens_in(self, reply, *, is_streamed):
        return reply.count(self._token_mark if is_streamed else b'"content":')


class _Client(asyncio.Protocol):
    def __init__(self, chats, tokens, until, times):
        self.done = asyncio.get_running_loop().create_future()
        self._chats = chats
        self._tokens = tokens
        self._until = until
        self._times = times
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self._transport = transport
        self._send()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(error or ConnectionResetError())

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._parts.append(body)

    def on_message_complete(self):
        self._times.append((now := time.perf_counter()) - self._sent)
        body = b"".join(self._parts)
        if self._chats.tokens_in(body, is_streamed=self._tokens > 1) != self._tokens:
            self.done.set_exception(ValueError(f"a wrong reply: {body[:300]}"))
        elif now < self._until:
            return self._send()
        else:
            self.done.set_result(None)
        return self._transport.close()

    def _send(self):
        request = self._chats.request(self._tokens)
        self._parts = []
        self._sent = time.perf_counter()
        self._transport.write(request)


async def run_load(port, chats, connections, tokens, seconds):
    """Return the seconds that each request took, and the seconds that they all took."""
    loop = asyncio.get_running_loop()
    started = time.perf_counter()
    times = []

    async def connection():
        client = _Client(chats, tokens, started + seconds, times)
        await loop.create_connection(lambda: client, "127.0.0.1", port)
        await client.done

    await asyncio.gather(*(connection() for _ in range(connections)))
    return times, time.perf_counter() - started
