"""From a request body to token ids and sampling settings, checked against the model's limits."""

import random
from functools import lru_cache

from lorakeet_core.block_keys import pack_tokens, packed_block_keys, root_key
from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.wire import Sampling
from lorakeet_router.models import Model
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody
from lorakeet_router.tenants.directory import Target
from lorakeet_router.tenants.threads import off_loop
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.tokenizer import Scope

# OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16
_INLINE_IDS = 16_384
_root_key = lru_cache(maxsize=4096)(root_key)


async def tokenize(
    body: ChatBody | CompletionBody, model: Model, target: Target, tenant: str, cache: PromptCache
) -> Prompt:
    tokenizer, limit = model.tokenizer, model.base.max_model_len
    root = _root_key(model.base.model_identity, target.revision, tenant, body.cache_salt)
    scope = Scope(cache, root, tenant, limit)
    param = "messages" if isinstance(body, ChatBody) else "prompt"
    try:
        if isinstance(body, ChatBody):
            prompt = await tokenizer.encode_chat(body.messages, scope, target.owner)
        elif isinstance(body.prompt, str):
            prompt = await tokenizer.encode_text(body.prompt, scope)
        else:
            return await _of_ids(body.prompt, scope, model.vocab_size)
    except ContextTooLong as error:
        error.param = param
        raise
    _check_length(len(prompt), limit, param)
    if prompt.highest_token >= model.vocab_size:
        raise _out_of_range(model.vocab_size, param)
    return prompt


def sampling_for(body: ChatBody | CompletionBody, prompt_tokens: int, model: Model) -> Sampling:
    room = model.base.max_model_len - prompt_tokens
    if isinstance(body, ChatBody):
        max_tokens = body.max_completion_tokens or body.max_tokens or room
    else:
        max_tokens = body.max_tokens or min(COMPLETION_MAX_TOKENS, room)
    if max_tokens > room:
        raise ContextTooLong(
            f"the prompt has {prompt_tokens} tokens, so max_tokens can be at most {room} in the "
            f"{model.base.max_model_len}-token context",
            param="max_tokens",
        )
    return Sampling(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=random.getrandbits(63) if body.seed is None else body.seed,
        stop_tokens=() if body.ignore_eos else model.tokenizer.stop_tokens,
    )


async def _of_ids(ids: list[int], scope: Scope, vocab_size: int) -> Prompt:
    def hashed() -> Prompt:
        if min(ids) < 0 or (highest := max(ids)) >= vocab_size:
            raise _out_of_range(vocab_size, "prompt")
        return Prompt(packed := pack_tokens(ids), packed_block_keys(scope.root, packed), highest)

    _check_length(len(ids), scope.limit, "prompt")
    return hashed() if len(ids) <= _INLINE_IDS else await off_loop(scope.tenant, hashed)


def _check_length(tokens: int, limit: int, param: str) -> None:
    if not tokens:
        raise BadRequest("the prompt is empty", param=param)
    if tokens >= limit:
        raise ContextTooLong(
            f"the prompt has {tokens} tokens, which leaves no room for a reply in the "
            f"{limit}-token context",
            param=param,
        )


def _out_of_range(vocab_size: int, param: str) -> BadRequest:
    return BadRequest(f"token ids must be from 0 to {vocab_size - 1}", param=param)
