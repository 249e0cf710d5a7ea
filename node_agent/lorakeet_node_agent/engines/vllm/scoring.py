"""Has vLLM score a prompt, which it does only in a call that is not streamed."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import numpy

from lorakeet_connector.messages import SCORES
from lorakeet_core.protocol.generate import Logprobs, Output
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.base import NOT_FINITE
from lorakeet_node_agent.engines.scores import read_scores
from lorakeet_node_agent.engines.vllm.client import VllmClient, generate, output_of


async def generate_with_scores(
    client: VllmClient, body: Json, count: int
) -> AsyncGenerator[Output, None]:
    """Yield a reply whose first output has the prompt's scores, and `count` tokens for each place.

    A reply of over one token takes a second call, which finds the prompt in vLLM's cache.
    """
    is_whole = body["max_tokens"] == 1
    call = body | {"max_tokens": 1, "stream": False, "stream_options": None}
    call |= {"prompt_logprobs": count, "vllm_xargs": body.get("vllm_xargs", {}) | {SCORES: 1}}
    if not is_whole:
        # The tiers' ticket is good for one call.
        call |= {"min_tokens": 0, "kv_transfer_params": None}
    answer = await client.complete_at_once(call)
    packed = answer["kv_transfer_params"][SCORES]
    if (scores := await asyncio.to_thread(_unpack, packed, len(body["prompt"]) - 1, count)) is None:
        yield Output(failure=NOT_FINITE)
    elif is_whole:
        output = output_of(answer["choices"][0], body.get("logprobs"), cached=0)
        yield replace(output, prompt_logprobs=tuple(scores))
    else:
        async with aclosing(generate(client, body)) as outputs:
            async for output in outputs:
                yield replace(output, cached_tokens=0, prompt_logprobs=tuple(scores))
                scores.clear()


def _unpack(packed: list[str], rows: int, count: int) -> list[Logprobs] | None:
    values, numbers = (
        numpy.frombuffer(base64.b64decode(text), kind).reshape(rows, count + 1)
        for text, kind in zip(packed, ("<f4", "<i4"), strict=True)
    )
    return read_scores(values, numbers, count)
