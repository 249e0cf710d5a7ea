"""From our requests to the bodies of vLLM's /v1/completions, and from its events to our outputs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from lorakeet_core.errors import BadRequest, Unavailable, Unreachable
from lorakeet_core.wire import Logprobs, Output, Sampling, Steering
from lorakeet_node_agent.vllm.client import Json, Refusal, VllmClient

# Above these, vLLM's GPU runner raises inside a step, which ends the engine. It adds stop tokens.
MAX_BIASES, MAX_STOP_TOKENS = 1024, 100


def check_sampling(how: Sampling) -> None:
    if (steering := how.steering) is None:
        return
    if len(steering.logit_bias) > MAX_BIASES:
        raise BadRequest(f"logit_bias: this pool's engine takes at most {MAX_BIASES} tokens")
    if steering.min_tokens and len(how.stop_tokens) > MAX_STOP_TOKENS:
        raise BadRequest(
            f"stop_token_ids: with min_tokens, this pool's engine takes at most {MAX_STOP_TOKENS}"
        )
    if steering.grammar and steering.min_tokens:
        raise BadRequest("this pool's engine takes no min_tokens or ignore_eos with a schema")
    if steering.continued and _counts_reply(steering):
        raise Unavailable(
            "its agent was lost, and vLLM cannot take up half a reply that has a schema, "
            "a presence_penalty or a frequency_penalty"
        )


def can_resume(how: Sampling) -> bool:
    """vLLM's seed starts afresh with each call, so a seeded reply would go on differently."""
    follows_seed = how.seed_is_given and not how.is_greedy
    return not (follows_seed or (how.steering and _counts_reply(how.steering)))


def _counts_reply(steering: Steering) -> bool:
    return bool(steering.grammar or steering.presence_penalty or steering.frequency_penalty)


def completion_body(model: str, prompt: list[int], how: Sampling, salt: str) -> Json:
    """With every sampling field, or vLLM would take the model's own defaults."""
    steering = how.steering or Steering()
    is_greedy = how.is_greedy or not how.top_p
    body: Json = {
        "model": model,
        "prompt": prompt,
        "cache_salt": salt,
        "max_tokens": how.max_tokens,
        "temperature": 0.0 if is_greedy else how.temperature,
        "top_p": how.top_p or 1.0,
        "top_k": max(how.top_k, 0),
        "min_p": steering.min_p,
        "repetition_penalty": steering.repetition_penalty,
        "presence_penalty": steering.presence_penalty,
        "frequency_penalty": steering.frequency_penalty,
        "stop_token_ids": list(how.stop_tokens),
        # An adapter may have other end tokens than vLLM knows, but its grammars end with its own.
        "ignore_eos": steering.grammar is None,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if how.seed_is_given and not is_greedy:
        body["seed"] = how.seed % 2**63
    if how.stop_tokens and steering.min_tokens > steering.continued:
        body["min_tokens"] = steering.min_tokens - steering.continued
    if steering.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in steering.logit_bias}
    if steering.logprobs is not None:
        body |= {"logprobs": steering.logprobs, "return_tokens_as_token_ids": True}
    if steering.grammar:
        body["structured_outputs"] = {"grammar": steering.grammar.lark}
    return body


async def generate(client: VllmClient, body: Json, cached: int = 0) -> AsyncGenerator[Output, None]:
    """vLLM tells its cached tokens only after the last token. Until then they are `cached`."""
    last: Output | None = None
    async with aclosing(client.complete(body)) as events:
        async for event in events:
            if event["choices"]:
                output = _output(event["choices"][0], body.get("logprobs"), cached)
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


def _output(choice: Json, top_count: int | None, cached: int) -> Output:
    if (finish := choice.get("finish_reason")) not in (None, "stop", "length"):
        raise Refusal(500, f"it ended the reply with the reason {finish}".encode())
    logprobs: tuple[Logprobs, ...] = ()
    if top_count is not None and (scores := choice.get("logprobs")):
        pairs = zip(scores["token_logprobs"], scores["top_logprobs"], strict=True)
        logprobs = tuple(Logprobs(chosen, _likeliest(top, top_count)) for chosen, top in pairs)
    return Output(tuple(choice["token_ids"]), cached, finish, logprobs=logprobs)


def _likeliest(top: dict[str, float], count: int) -> tuple[tuple[int, float], ...]:
    """vLLM puts the chosen token among them, however unlikely it was."""
    ranked = sorted(top.items(), key=lambda pair: -pair[1])[:count]
    return tuple((int(token.removeprefix("token_id:")), value) for token, value in ranked)
