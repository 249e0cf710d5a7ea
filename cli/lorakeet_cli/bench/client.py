"""Calls an OpenAI endpoint, and records when each piece of a reply arrives."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from lorakeet_core.client.sse import EventParser
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.types import Json

KEY_VARIABLE = "OPENAI_API_KEY"
CONNECT_SECONDS = 10.0
LIST_SECONDS = 30.0
# A response gets this long to end after its [DONE], so that its connection can be used again.
LINGER_SECONDS = 1.0
MAX_EVENT_BYTES = 16 * 1024**2
_MESSAGE_BYTES = 64 * 1024
_MESSAGE_CHARACTERS = 200


class _Failed(Exception):
    def __init__(self, kind: str, message: str = "") -> None:
        self.kind = kind
        self.message = " ".join(message.split())[:_MESSAGE_CHARACTERS]


@dataclass
class Reply:
    due: float
    """When the request was to be sent. Arrivals count from then, so a late client hides no wait."""
    lateness: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cached_tokens: int | None = None
    failure: str | None = None
    """The kind of failure, such as an HTTP status."""
    message: str = ""
    asked_tokens: int | None = None


def described(failure: str, message: str) -> str:
    return f"{failure}: {message}" if message else failure


def base_url(text: str) -> URL:
    """Parse `--url` as OpenAI's clients take it. With no path, it is /v1."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"--url should be like http://127.0.0.1:8000/v1, not {quoted(text)}")
    if url.user or url.password:
        raise SetupError(f"--url has a user name in it: put the key in {KEY_VARIABLE}")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.with_path(path or "/v1", keep_query=True)


class Endpoint:
    def __init__(self, url: URL, key: str | None, *, chat: bool, timeout: float) -> None:
        self.url = url
        self.holds_lengths = True
        self._shown = url.with_query(None)  # The query may hold a key.
        self._chat = chat
        self._timeout = timeout
        self._asks_usage = True
        self._limit_key = "max_completion_tokens" if chat else "max_tokens"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # A balancer's sticky cookie would send every request to one backend.
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def adapters_or_models(self) -> list[str]:
        """List the adapters. vLLM gives each a parent, and Lorakeet owns only its base models."""
        try:
            chunks = [chunk async for chunk in self._call("models", None, LIST_SECONDS)]
            cards = json.loads(b"".join(chunks))["data"]
            adapters = [card for card in cards if card.get("parent")]
            if not adapters:
                # Lorakeet lists an adapter under each of its names.
                named = (card for card in cards if card.get("root", card["id"]) == card["id"])
                adapters = [card for card in named if card.get("owned_by") != "lorakeet"]
            if names := sorted(str(card["id"]) for card in adapters or cards[:1]):
                return names
            cause = "it lists none"
        except _Failed as failed:
            cause = described(failed.kind, failed.message)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            cause = "its answer is not a list of them"
        raise SetupError(f"the models at {self._shown} cannot be listed: {cause}")

    async def probe(self, model: str) -> None:
        """Find the fields that the server takes: it may refuse `ignore_eos` or newer ones."""
        limit_keys = ("max_completion_tokens", "max_tokens") if self._chat else ("max_tokens",)
        forms = itertools.product((True, False), limit_keys, (True, False))
        for self._asks_usage, self._limit_key, self.holds_lengths in forms:
            reply = await self.complete(self.body(model, "Hello", 1), time.monotonic())
            if reply.failure not in ("HTTP 400", "HTTP 422"):
                break
        if reply.failure:
            cause = described(reply.failure, reply.message)
            raise SetupError(
                f"a first request for {quoted(model)} at {self._shown} failed: {cause}"
            )

    def body(self, model: str, prompt: str, tokens: int) -> bytes:
        body: Json = {"model": model, "temperature": 0, "stream": True, self._limit_key: tokens}
        if self._asks_usage:
            body["stream_options"] = {"include_usage": True}
        if self._chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        return json.dumps(body | {"ignore_eos": True} if self.holds_lengths else body).encode()

    async def complete(self, body: bytes, due: float) -> Reply:
        reply = Reply(due, time.monotonic() - due)
        stream = _Stream(reply)
        route = "chat/completions" if self._chat else "completions"
        try:
            async with (
                asyncio.timeout(None) as linger,
                aclosing(self._call(route, body, self._timeout)) as chunks,
            ):
                async for chunk in chunks:
                    stream.take(chunk)
                    if stream.is_done and linger.when() is None:
                        linger.reschedule(asyncio.get_running_loop().time() + LINGER_SECONDS)
            stream.take(b"\n")
        except TimeoutError:
            pass
        except _Failed as failed:
            if not stream.is_done:
                reply.failure = failed.kind
                reply.message = failed.message
        if not (reply.failure or (stream.has_ended and reply.arrivals)):
            reply.failure = "bad stream"
            reply.message = "it ended before the reply did"
        return reply

    async def _call(
        self, route: str, body: bytes | None, seconds: float
    ) -> AsyncGenerator[bytes, None]:
        try:
            async with self._session.request(
                "POST" if body else "GET",
                (self.url / route).with_query(self.url.query),
                data=body,
                headers={"Content-Type": "application/json"} if body else {},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    message = _message_of(await response.content.read(_MESSAGE_BYTES))
                    hint = f"(is {KEY_VARIABLE} right?) " if response.status == 401 else ""
                    raise _Failed(f"HTTP {response.status}", hint + message)
                async for chunk in response.content.iter_any():
                    yield chunk
        except aiohttp.ClientConnectorError as error:
            raise _Failed("no connection", error.strerror or str(error.os_error)) from None
        except TimeoutError:
            raise _Failed("timeout", f"it did not connect, or end within {seconds:g} s") from None
        except aiohttp.ClientError as error:
            raise _Failed("connection lost", type(error).__name__) from None


class _Stream:
    """Parses the server-sent events of one response into its `Reply`."""

    def __init__(self, reply: Reply) -> None:
        self.has_ended = False
        self.is_done = False
        self._reply = reply
        self._parser = EventParser()

    def take(self, chunk: bytes) -> None:
        for event, data in self._parser.feed(chunk):
            if self.is_done or event in (b"ping", b"keepalive", b"heartbeat"):
                continue
            if event == b"error":
                raise _Failed("error event", _message_of(data))
            self.is_done = data == b"[DONE]"
            self.has_ended |= self.is_done or _take_event(data, self._reply)
        if len(self._parser.partial_line) > MAX_EVENT_BYTES:
            raise _Failed("bad stream", "a line of it does not end")


def _take_event(data: bytes, reply: Reply) -> bool:
    """Record an event in the reply, and return whether it says that the reply has ended."""
    try:
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            raise _Failed("error event", _message_of(data))
        if usage := event.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            reply.prompt_tokens = _count(usage.get("prompt_tokens"), reply.prompt_tokens)
            reply.reply_tokens = _count(usage.get("completion_tokens"), reply.reply_tokens)
            reply.cached_tokens = _count(details.get("cached_tokens"), reply.cached_tokens)
        choice = (event.get("choices") or [{}])[0]
        # A chat opens with its role, and some servers close with an event that has no text.
        parts = (choice.get("delta") or {}).items()
        has_text = choice.get("text") or any(value for key, value in parts if key != "role")
        if (reason := choice.get("finish_reason")) in ("abort", "error"):
            raise _Failed("error event", f"its finish_reason is {reason}")
        has_ended = bool(reason)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise _Failed("bad stream", data[:_MESSAGE_BYTES].decode(errors="replace")) from None
    if has_text or (has_ended and not reply.arrivals):
        reply.arrivals.append(time.monotonic() - reply.due)
    return has_ended


def _count(given: Any, earlier: int | None) -> int | None:
    """Return the newest count, since some servers give each count in an event of its own."""
    return earlier if given is None else int(given)


def _message_of(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError, RecursionError):
        return body.decode(errors="replace")
