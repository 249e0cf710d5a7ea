"""From a request body to token ids, checked against the model's limits."""

import asyncio
from dataclasses import replace
from functools import lru_cache

from lorakeet_core.block_keys import pack_tokens, packed_block_keys, root_key
from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_router.models import Model
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody, Conversation
from lorakeet_router.openai_api.tool_fields import size_of
from lorakeet_router.tenants.directory import Target
from lorakeet_router.tenants.threads import off_loop
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.tokenizer import Scope
from lorakeet_router.tools.dialects import traits_of
from lorakeet_router.tools.transcript import described_in_full, is_plain, transcript

_INLINE_IDS, _INLINE_VARIABLE_BYTES = 16_384, 4096
_root_key = lru_cache(maxsize=4096)(root_key)


def scope_of(
    model: Model, target: Target, tenant: str, salt: str | None, cache: PromptCache
) -> Scope:
    root = _root_key(model.base.model_identity, target.revision, tenant, salt)
    return Scope(cache, root, tenant, model.base.max_model_len)


async def tokenize(
    body: ChatBody | CompletionBody, model: Model, target: Target, scope: Scope
) -> list[Prompt]:
    param = "messages" if isinstance(body, ChatBody) else "prompt"
    prompts = []
    try:
        if isinstance(body, ChatBody):
            prompts.append(await of_chat(body, model, target, scope))
        else:
            for each in body.prompts:
                if prompts:
                    await asyncio.sleep(0)  # Tokens flow meanwhile.
                if isinstance(each, str):
                    encoding = model.tokenizer.encode_text(
                        each, scope, framed=body.add_special_tokens
                    )
                else:
                    encoding = _of_ids(each, scope, model.vocab_size)
                prompts.append(await encoding)
    except ContextTooLong as error:
        error.param = param
        raise
    for prompt in prompts:
        _check_length(len(prompt), scope.limit, param)
        if prompt.highest_token >= model.vocab_size:
            raise out_of_range(model.vocab_size, param)
    return prompts


async def of_chat(body: Conversation, model: Model, target: Target, scope: Scope) -> Prompt:
    tokenizer, owner, messages = model.tokenizer, target.owner, body.messages
    variables = dict(body.chat_template_kwargs or ())
    size = size_of(variables) if variables else 0
    if tokenizer.template and (body.tools or not is_plain(messages)):
        traits = traits_of(tokenizer.template)
        messages = transcript(messages, body.tools or (), traits)
        if body.tools and traits.knows_tools:
            variables["tools"] = body.tools
            size += size_of(body.tools)
    if not body.add_generation_prompt:
        variables["add_generation_prompt"] = False
    if size > _INLINE_VARIABLE_BYTES and not tokenizer.sandbox:
        # Even a template that we trust may take long over them, as when it indents them.
        tokenizer, owner = replace(tokenizer, sandbox=model.sandbox), scope.tenant
    try:
        return await tokenizer.encode_chat(messages, scope, owner, variables)
    except BadRequest:
        if (tools := described_in_full(given := variables.get("tools", []))) == given:
            raise
    return await tokenizer.encode_chat(messages, scope, owner, variables | {"tools": tools})


async def _of_ids(ids: list[int], scope: Scope, vocab_size: int) -> Prompt:
    def hashed() -> Prompt:
        if min(ids) < 0 or (highest := max(ids)) >= vocab_size:
            raise out_of_range(vocab_size, "prompt")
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


def out_of_range(vocab_size: int, param: str) -> BadRequest:
    return BadRequest(f"{param}: token ids must be from 0 to {vocab_size - 1}", param=param)
