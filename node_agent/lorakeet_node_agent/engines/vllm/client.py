"""A client of vLLM's HTTP routes, and the translation of requests and outputs for them."""

import asyncio
import json
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import aiohttp
import msgspec

from lorakeet_core.client.sse import EventParser
from lorakeet_core.errors import BadRequest, EngineHung, LorakeetError, Unavailable, Unreachable
from lorakeet_core.protocol.generate import LogitsParams, Logprobs, Output, SamplingParams
from lorakeet_core.types import Json

CALL_SECONDS = 10.0
# This is below the 5 s after which vLLM closes an idle connection.
_KEEP_ALIVE_SECONDS = 2.0
_MESSAGE_CHARACTERS = 500
_JSON = "application/json"

# Above these, vLLM's GPU runner raises inside a step, which ends the engine. It adds stop tokens.
MAX_BIASES = 1024
MAX_STOP_TOKENS = 100


class _Choice(TypedDict, total=False):
    """The fields that we read. Others are skipped, since one of them repeats the whole prompt."""

    token_ids: Any
    finish_reason: Any
    logprobs: Any


class _Event(TypedDict, total=False):
    choices: list[_Choice]
    usage: Any
    error: Any


_read_event: Callable[[bytes], Any] = msgspec.json.Decoder(_Event).decode
_encode = msgspec.json.Encoder(enc_hook=array.tolist).encode


class VllmError(LorakeetError):
    """vLLM's answer to a call that it did not carry out."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        try:
            message = json.loads(body)["error"]["message"]
            self.has_route = True
        except (ValueError, KeyError, TypeError):
            message = body.decode(errors="replace")
            self.has_route = status not in (404, 405)
        super().__init__(" ".join(str(message).split())[:_MESSAGE_CHARACTERS] or str(status))


class VllmClient:
    """Calls one vLLM server. Each call raises VllmError or Unreachable if it fails."""

    def __init__(self, url: str) -> None:
        self.url = url
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector)

    async def aclose(self) -> None:
        await self._session.close()

    async def text(self, path: str) -> str:
        async with self._call("GET", path, None, CALL_SECONDS) as response:
            return await response.text(errors="replace")

    async def json(self, path: str) -> Any:
        return json.loads(await self.text(path))

    async def load(self, name: str, folder: Path) -> None:
        await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload(self, name: str) -> None:
        await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def complete(self, body: Json) -> AsyncGenerator[Json, None]:
        """Yield the events of a streamed reply. Closing the generator aborts it."""
        async with self._call("POST", "/v1/completions", body, None) as response:
            parser = EventParser()
            async for chunk in response.content.iter_any():
                for _, data in parser.feed(chunk):
                    if data.startswith(b"{"):
                        event = _read_event(data)
                        if error := event.get("error"):
                            raise VllmError(error.get("code") or 500, data)
                        yield event

    async def complete_at_once(self, body: Json) -> Any:
        """Return a reply that is not streamed. Only such a one has `kv_transfer_params`."""
        return json.loads(await self._post("/v1/completions", body))

    async def _post(self, path: str, body: Json) -> bytes:
        async with self._call("POST", path, body, None) as response:
            return await response.read()

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: Json | None, seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = None if body is None else aiohttp.BytesPayload(_encode(body), content_type=_JSON)

        async def send() -> aiohttp.ClientResponse:
            timeout = aiohttp.ClientTimeout(total=seconds)
            return await self._session.request(
                method, self.url + path, data=data, timeout=timeout, allow_redirects=False
            )

        try:
            try:
                response = await send()
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                response = await send()  # It may have closed an idle connection just then.
            async with response:
                if response.status >= 300:
                    raise VllmError(response.status, await response.read())
                yield response
        except TimeoutError as error:
            raise Unreachable(f"it does not answer within {seconds:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"no connection can be made: {error.strerror}") from error
        except aiohttp.ClientError as error:
            raise Unreachable("the connection broke") from error


@asynccontextmanager
async def hang_deadline(seconds: float) -> AsyncIterator[None]:
    """Limit the short requests of an agent's start, when nothing else watches for a hang."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise EngineHung(f"vLLM has not answered a few short requests in {seconds:g} s") from None


def check_sampling(sampling: SamplingParams) -> None:
    """Refuse sampling parameters that vLLM cannot apply."""
    if (logits_params := sampling.logits_params) is None:
        return
    if len(logits_params.logit_bias) > MAX_BIASES:
        raise BadRequest(f"logit_bias: this pool's engine takes at most {MAX_BIASES} tokens")
    if logits_params.min_tokens and len(sampling.stop_tokens) > MAX_STOP_TOKENS:
        raise BadRequest(
            f"stop_token_ids: with min_tokens, this pool's engine takes at most {MAX_STOP_TOKENS}"
        )
    if logits_params.grammar and logits_params.min_tokens:
        raise BadRequest("this pool's engine takes no min_tokens or ignore_eos with a schema")
    if logits_params.continued and _counts_reply(logits_params):
        raise Unavailable(
            "its agent was lost, and vLLM cannot take up half a reply that has a schema, "
            "a presence_penalty or a frequency_penalty"
        )


def can_resume(sampling: SamplingParams) -> bool:
    """Return whether half a reply can go on. vLLM's seed starts afresh with each call."""
    follows_seed = sampling.seed_is_given and not sampling.is_greedy
    if (params := sampling.logits_params) is None:
        return not follows_seed
    # A pause could fall inside such a word, and vLLM would then let the reply complete it.
    has_long_words = any(len(sequence) > 1 for sequence in params.bad_sequences)
    return not (follows_seed or has_long_words or _counts_reply(params))


def _counts_reply(logits_params: LogitsParams) -> bool:
    """Return whether sampling depends on which tokens are the reply's and not the prompt's."""
    return bool(
        logits_params.grammar or logits_params.presence_penalty or logits_params.frequency_penalty
    )


def completion_body(model: str, prompt: Sequence[int], sampling: SamplingParams, salt: str) -> Json:
    """Return a request with every sampling field, or vLLM would take the model's own defaults."""
    logits_params = sampling.logits_params or LogitsParams()
    is_greedy = sampling.is_greedy or not sampling.top_p
    body: Json = {
        "model": model,
        "prompt": prompt,
        "cache_salt": salt,
        "max_tokens": sampling.max_tokens,
        "temperature": 0.0 if is_greedy else sampling.temperature,
        "top_p": sampling.top_p or 1.0,
        "top_k": max(sampling.top_k, 0),
        "min_p": logits_params.min_p,
        "repetition_penalty": logits_params.repetition_penalty,
        "presence_penalty": logits_params.presence_penalty,
        "frequency_penalty": logits_params.frequency_penalty,
        "stop_token_ids": list(sampling.stop_tokens),
        # An adapter may have other end tokens than vLLM knows, but its grammars end with its own.
        "ignore_eos": logits_params.grammar is None,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if sampling.seed_is_given and not is_greedy:
        body["seed"] = sampling.seed % 2**63
    if sampling.stop_tokens and logits_params.min_tokens > logits_params.continued:
        body["min_tokens"] = logits_params.min_tokens - logits_params.continued
    if logits_params.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in logits_params.logit_bias}
    if logits_params.allowed_tokens:
        body["allowed_token_ids"] = sorted(set(logits_params.allowed_tokens))
    if logits_params.bad_words:
        body["bad_words"] = list(logits_params.bad_words)
    if logits_params.logprobs is not None:
        body |= {"logprobs": logits_params.logprobs, "return_tokens_as_token_ids": True}
    if logits_params.grammar:
        body["structured_outputs"] = {"grammar": logits_params.grammar.lark}
    return body


async def generate(client: VllmClient, body: Json, cached: int = 0) -> AsyncGenerator[Output, None]:
    """Yield a reply. Outputs claim `cached` tokens, since vLLM tells the true count only last."""
    last: Output | None = None
    async with aclosing(client.complete(body)) as events:
        async for event in events:
            if event["choices"]:
                output = output_of(event["choices"][0], body.get("logprobs"), cached)
                if output.finish:
                    last = output
                elif output.tokens:
                    yield output
            elif last and (details := event["usage"].get("prompt_tokens_details")):
                last = replace(last, cached_tokens=details["cached_tokens"])
    if last is None:
        raise Unreachable("it ended a reply before its last token")
    yield last


async def whole_reply(client: VllmClient, body: Json) -> list[Output]:
    return [output async for output in generate(client, body)]


def output_of(choice: Json, top_count: int | None, cached: int) -> Output:
    if (finish := choice.get("finish_reason")) not in (None, "stop", "length"):
        raise VllmError(500, f"it ended the reply with the reason {finish}".encode())
    logprobs: tuple[Logprobs, ...] = ()
    if top_count is not None and (scores := choice.get("logprobs")):
        pairs = zip(scores["token_logprobs"], scores["top_logprobs"], strict=True)
        logprobs = tuple(Logprobs(chosen, _likeliest(top, top_count)) for chosen, top in pairs)
    return Output(tuple(choice["token_ids"]), cached, finish, logprobs=logprobs)


def _likeliest(top: dict[str, float], count: int) -> tuple[tuple[int, float], ...]:
    """Return the `count` likeliest tokens. vLLM adds the chosen one, however unlikely it was."""
    ranked = sorted(top.items(), key=lambda pair: -pair[1])[:count]
    return tuple((int(token.removeprefix("token_id:")), value) for token, value in ranked)
