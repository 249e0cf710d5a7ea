"""Checks requests, since the engine trusts its input and one bad request would stop them all."""

import math
from itertools import chain

import numpy

from lorakeet_core.errors import BadRequest, ContextTooLong, Unavailable
from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_core.protocol.generate import GenerateRequest, SamplingParams
from lorakeet_node_agent.engines.base import EngineInfo

# An engine indexes these between two steps, while every other reply waits.
MAX_BAD_TOKENS = 65_536


def check_request(request: GenerateRequest, engine: EngineInfo) -> None:
    prompt = request.prompt
    sampling = request.sampling
    if request.model_identity != engine.model_identity:
        raise Unavailable("the agent now runs another base model")
    params = sampling.logits_params
    if params and sum(map(len, params.bad_sequences)) > MAX_BAD_TOKENS:
        raise BadRequest(f"bad_words: all their spellings may have at most {MAX_BAD_TOKENS} tokens")
    # An adapter may add tokens, and how many is known once it is in a slot.
    check_tokens(request, MAX_VOCAB_SIZE if request.revision else engine.vocab_size)
    if not (_is_in_range(sampling, len(prompt)) and 0 <= request.reply_tokens < len(prompt)):
        raise BadRequest("the sampling settings are out of range")
    if len(prompt) + sampling.max_tokens > engine.max_model_len:
        raise ContextTooLong(f"prompt and reply exceed the {engine.max_model_len}-token context")


def check_tokens(request: GenerateRequest, vocab_size: int) -> None:
    prompt = numpy.asarray(request.prompt)
    logits_params = request.sampling.logits_params
    if not prompt.size or prompt.min() < 0 or prompt.max() >= vocab_size:
        raise BadRequest(f"a prompt is one or more token ids from 0 to {vocab_size - 1}")
    if logits_params is None:
        return
    tokens_by_field = {
        "logit_bias": [token for token, _ in logits_params.logit_bias],
        "allowed_token_ids": logits_params.allowed_tokens,
        "bad_words": list(chain.from_iterable(logits_params.bad_sequences)),
    }
    for name, tokens in tokens_by_field.items():
        if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise BadRequest(f"{name}: token ids must be from 0 to {vocab_size - 1}")


def _is_in_range(sampling: SamplingParams, prompt_tokens: int) -> bool:
    if sampling.max_tokens < 1 or not math.isfinite(sampling.temperature + sampling.top_p):
        return False
    params = sampling.logits_params
    return params is None or (
        params.repetition_penalty > 0
        and 0 <= params.min_p <= 1
        and 0 <= params.continued <= prompt_tokens
        and (params.logprobs or 0) >= 0
        and (params.prompt_logprobs or 0) >= 0
        and all(params.bad_sequences)
    )
