"""The headline's traffic: one endless sequence of chat turns, and the users who send it."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from lorakeet_cli.bench.client import Endpoint, Reply, base_url
from workload import VOCABULARY

OPEN_CHATS = 48
TURNS = 8
OPENING_TOKENS = (256, 768)
QUESTION_TOKENS = 32
REPLY_TOKENS = 24
LONGEST_CHAT = OPENING_TOKENS[1] + TURNS * (QUESTION_TOKENS + REPLY_TOKENS)
PATIENCE_SECONDS = 120
FIRST_PLAIN_TOKEN = 17


def random_tokens(rng: random.Random, count: int) -> list[int]:
    """Prompts are token ids, since vllm-router matches no prefix of a text that it cannot split."""
    return rng.choices(range(FIRST_PLAIN_TOKEN, VOCABULARY), k=count)


def request_body(adapter: str, prompt: list[int], tokens: int) -> dict:
    greedy = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    # Without a salt, LMCache gives one adapter the KV of another.
    return {"model": adapter, "prompt": prompt, "cache_salt": adapter} | greedy


@dataclass(frozen=True)
class Turn:
    chat: int
    adapter: str
    prompt: list[int]

    def body(self, tokens: int) -> bytes:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(request_body(self.adapter, self.prompt, tokens) | streamed).encode()


def _chat(number: int, adapters: Sequence[str], rng: random.Random) -> list[Turn]:
    """Replies are scripted, so that no stack's own output changes its later prompts."""
    zipf = [1 / rank for rank in range(1, len(adapters) + 1)]
    (adapter,) = rng.choices(adapters, zipf)
    history = random_tokens(rng, rng.randint(*OPENING_TOKENS))
    turns = []
    for _ in range(TURNS):
        history += random_tokens(rng, QUESTION_TOKENS)
        turns.append(Turn(number, adapter, history.copy()))
        history += random_tokens(rng, REPLY_TOKENS)
    return turns


def _turns(adapters: Sequence[str], seed: int) -> Iterator[Turn]:
    """Yield a turn of every open chat, and then turns of chats that are drawn evenly.

    An even draw gives an LRU cache hits in proportion to its size. A rota would give it none.
    """
    rng = random.Random(seed)
    # The first chats are under way already, so that they do not all end together.
    chats = [_chat(n, adapters, rng)[n % TURNS :] for n in range(OPEN_CHATS)]
    for chat in chats:
        yield chat.pop(0)
    begun = OPEN_CHATS
    while True:
        place = rng.randrange(OPEN_CHATS)
        if not chats[place]:
            chats[place] = _chat(begun, adapters, rng)
            begun += 1
        yield chats[place].pop(0)


@dataclass(frozen=True)
class Played:
    replies: list[Reply]
    """In the order in which they ended."""
    ends: list[float]
    """When each ended, in seconds since the first was sent."""


class Traffic:
    """Each call goes on where the last one stopped."""

    def __init__(self, url: str, adapters: Sequence[str], seed: int) -> None:
        self._url = url
        self._turns = _turns(adapters, seed)

    def warm_up(self, users: int) -> Played:
        """Have every open chat computed once. A reply of one token is enough for that."""
        return self.play(users, lambda sent: sent == OPEN_CHATS, reply_tokens=1)

    def play(
        self, users: int, is_over: Callable[[int], bool], reply_tokens: int = REPLY_TOKENS
    ) -> Played:
        """Keep `users` turns in flight, until `is_over` says so of the number that were sent."""
        return asyncio.run(self._play(users, is_over, reply_tokens))

    async def _play(self, users: int, is_over: Callable[[int], bool], tokens: int) -> Played:
        played = Played([], [])
        sent = 0
        # A chat's turn waits here for the reply before it, and its user then sends it.
        busy: dict[int, list[Turn]] = {}

        async def send(turn: Turn) -> None:
            reply = await endpoint.complete(turn.body(tokens), time.monotonic())
            if not reply.failure and reply.reply_tokens != tokens:
                reply.failure = f"{reply.reply_tokens} tokens in place of {tokens}"
            played.replies.append(reply)
            played.ends.append(time.monotonic() - started)

        async def user() -> None:
            nonlocal sent
            while not is_over(sent):
                turn = next(self._turns)
                sent += 1
                if turn.chat in busy:
                    busy[turn.chat].append(turn)
                    continue
                waiting = busy[turn.chat] = [turn]
                while waiting:
                    await send(waiting.pop(0))
                del busy[turn.chat]

        endpoint = Endpoint(base_url(self._url), None, chat=False, timeout=PATIENCE_SECONDS)
        async with aclosing(endpoint):
            started = time.monotonic()
            await asyncio.gather(*(user() for _ in range(users)))
        return played
