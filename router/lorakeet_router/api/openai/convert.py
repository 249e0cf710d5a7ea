"""From a request body to token ids, checked against the model's limits."""
# MERGED From a request body to what an agent is told about each token.

import asyncio
import random
from dataclasses import replace
from functools import lru_cache

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol.block_keys import pack_tokens, packed_block_keys, root_key
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_router.api.openai.requests import ChatBody, CompletionBody, Conversation
from lorakeet_router.api.openai.tool_fields import AllowedTools, NamedTool, schema_of, size_of
from lorakeet_router.fleet.directory import Target
from lorakeet_router.inference.models import ServedModel
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.tokenizer import Scope
from lorakeet_router.text.vocabulary import off_loop
from lorakeet_router.tools.grammars import grammar_for
from lorakeet_router.tools.messages import described_in_full, is_plain, transcript
from lorakeet_router.tools.parser import Offer, traits_of

_INLINE_IDS = 16_384
_INLINE_VARIABLE_BYTES = 4096
_root_key = lru_cache(maxsize=4096)(root_key)

# OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16
_LOGITS_PARAMS_FIELDS = {
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_p"),
    *("min_tokens", "logprobs", "logprob_count"),
}
_NO_LOGITS_PARAMS = LogitsParams()


def scope_of(
    model: ServedModel, target: Target, tenant: str, salt: str | None, cache: PromptCache
) -> Scope:
    root = _root_key(model.base.model_identity, target.revision, tenant, salt)
    return Scope(cache, root, tenant, model.base.max_model_len)


async def tokenize(
    body: ChatBody | CompletionBody, model: ServedModel, target: Target, scope: Scope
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


async def of_chat(body: Conversation, model: ServedModel, target: Target, scope: Scope) -> Prompt:
    tokenizer = model.tokenizer
    owner = target.owner
    messages = body.messages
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
        tokenizer = replace(tokenizer, sandbox=model.sandbox)
        owner = scope.tenant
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


def offer_of(body: ChatBody | CompletionBody, model: ServedModel) -> Offer | None:
    if not isinstance(body, ChatBody) or not body.tools or body.tool_choice == "none":
        return None
    if (dialect := traits_of(model.tokenizer.template or "").dialect) is None:
        raise BadRequest(
            "tools: this model's template has neither the Hermes nor the Llama 3 form of calls",
            param="tools",
        )
    choice = body.tool_choice
    functions = {t["function"]["name"]: t["function"] for t in body.tools}
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    return Offer(
        dialect,
        {name: functions[name] for name in body.chosen_tools or functions},
        is_required=mode != "auto",
        allows_several=body.parallel_tool_calls and not isinstance(choice, NamedTool),
    )


def grammar_of(
    body: ChatBody | CompletionBody, offer: Offer | None, model: ServedModel, target: Target
) -> Grammar | None:
    tags = model.tokenizer.vocabulary.tags if model.base.needs_tag_ids else None
    if (lark := grammar_for(schema_of(body.response_format), offer, tags)) is None:
        return None
    if not model.tokenizer.stop_tokens:
        raise BadRequest(
            "this model has no end token, so it cannot keep to a schema", param="model"
        )
    return Grammar(lark, model.tokenizer.stop_tokens, target.own_tokenizer)


def sampling_for(
    body: ChatBody | CompletionBody, prompt_tokens: int, model: ServedModel, grammar: Grammar | None
) -> SamplingParams:
    max_tokens = _max_tokens(body, prompt_tokens, model.base.max_model_len)
    stop_tokens = () if body.ignore_eos and not grammar else model.tokenizer.stop_tokens
    if body.stop_token_ids:
        if max(body.stop_token_ids) >= model.vocab_size:
            raise out_of_range(model.vocab_size, "stop_token_ids")
        stop_tokens += tuple(body.stop_token_ids)
    logits_params = None
    if grammar or not _LOGITS_PARAMS_FIELDS.isdisjoint(body.model_fields_set):
        logits_params = _logits_params(body, max_tokens, model, grammar)
    seed = random.getrandbits(63) if body.seed is None else body.seed
    how = body.temperature, body.top_p, body.top_k
    return SamplingParams(max_tokens, *how, seed, stop_tokens, logits_params, body.seed is not None)


def _max_tokens(body: ChatBody | CompletionBody, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    if isinstance(body, ChatBody):
        max_tokens = body.max_completion_tokens or body.max_tokens or room
    else:
        max_tokens = body.max_tokens or min(max(COMPLETION_MAX_TOKENS, body.min_tokens), room)
    if max_tokens > room:
        raise ContextTooLong(
            f"the prompt has {prompt_tokens} tokens, so max_tokens can be at most {room} in the "
            f"{context}-token context",
            param="max_tokens",
        )
    if body.min_tokens > max_tokens:
        raise BadRequest(f"min_tokens: the reply can have at most {max_tokens}", param="min_tokens")
    return max_tokens


def _logits_params(
    body: ChatBody | CompletionBody, max_tokens: int, model: ServedModel, grammar: Grammar | None
) -> LogitsParams | None:
    """Return None if the request asks for nothing, so that the engine skips the work."""
    biases = {int(token): bias for token, bias in (body.logit_bias or {}).items()}
    if biases and max(biases) >= model.vocab_size:
        raise out_of_range(model.vocab_size, "logit_bias")
    logits_params = LogitsParams(
        tuple(biases.items()),
        body.repetition_penalty,
        body.presence_penalty,
        body.frequency_penalty,
        body.min_p,
        # A grammar must end somewhere, so it is only put off.
        max_tokens if grammar and body.ignore_eos else body.min_tokens,
        body.logprob_count,
        grammar,
    )
    return None if logits_params == _NO_LOGITS_PARAMS else logits_params
