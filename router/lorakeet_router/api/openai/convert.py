"""Converts a request body to token ids and sampling parameters, within its model's limits."""

import asyncio
import random
from dataclasses import replace
from functools import lru_cache, partial

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol import block_keys
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_core.types import Json
from lorakeet_router.api.openai.requests import (
    ChatBody,
    ChatOrCompletion,
    Conversation,
    TokenizeBody,
)
from lorakeet_router.api.openai.tool_fields import AllowedTools, NamedTool, schema_of, size_of
from lorakeet_router.inference.dispatcher import InferenceJob
from lorakeet_router.inference.models import ServedModel
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.tokenizer import PromptScope
from lorakeet_router.text.vocabulary import off_loop
from lorakeet_router.replies.grammars import grammar_for
from lorakeet_router.templates.messages import adapt_messages, is_plain, with_default_keys
from lorakeet_router.replies.parser import ToolSet, traits_of

# This is OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16
# People call /tokenize to learn whether a text fits, so it may be longer than the context.
MAX_COUNTED_TOKENS = 2**18
# Work on more than these is done off the event loop.
_INLINE_IDS = 16_384
_INLINE_VARIABLE_BYTES = 4096
# A request that sets none of these skips `_logits_params`, so list every field that it reads.
_LOGITS_PARAMS_FIELDS = {
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_p"),
    *("min_tokens", "logprobs", "logprob_count"),
}
_NO_LOGITS_PARAMS = LogitsParams()
_root_key = lru_cache(maxsize=4096)(block_keys.root_key)


class Converter:
    """Converts one request, for the model that it has been resolved to."""

    def __init__(
        self, model: ServedModel, caller: Caller, salt: str | None, cache: PromptCache
    ) -> None:
        self._model = model
        self._caller = caller
        # An activated adapter's prompt is the base model's at first, so they share the cache.
        owner = None if model.invocation else model.target.revision
        root = _root_key(model.base.model_identity, owner, caller.tenant, salt)
        self._scope = PromptScope(cache, root, caller.tenant, model.base.max_model_len)

    async def jobs(
        self, body: ChatOrCompletion, record: RequestRecord
    ) -> tuple[list[InferenceJob], ToolSet | None]:
        """Return a job for each of the body's prompts, and the tools that the reply may call."""
        prompts = await self._prompts(body)
        tools = self._tools(body)
        grammar = self._grammar(body, tools)
        target = self._model.target
        job = partial(InferenceJob, record, target, self._caller, body.cache_salt, self._model.base)
        jobs: list[InferenceJob] = []
        is_activated = bool(self._model.invocation)
        for prompt in prompts:
            sampling = self._sampling(body, prompt, grammar)
            keyed = await self._activate(prompt) if is_activated else prompt
            jobs.append(job(keyed, sampling, is_activated, is_recorded=not jobs))
        return jobs, tools

    async def count_tokens(self, body: TokenizeBody) -> Json:
        """Return the answer to /tokenize, in vLLM's shape."""
        tokenizer = self._model.tokenizer
        self._scope.limit = max(self._scope.limit, MAX_COUNTED_TOKENS)
        try:
            if body.prompt is None:
                prompt = await self._encode_chat(body)
            else:
                framed = body.add_special_tokens is not False
                prompt = await tokenizer.encode_text(body.prompt, self._scope, framed=framed)
        except ContextTooLong:
            raise ContextTooLong(f"the text has over {self._scope.limit} tokens") from None
        tokens = block_keys.unpack_tokens(prompt.packed)
        texts = list(map(tokenizer.vocabulary.piece_of, tokens)) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._model.base.max_model_len,
            "tokens": tokens,
            "token_strs": texts,
        }

    async def _prompts(self, body: ChatOrCompletion) -> list[Prompt]:
        param = "messages" if isinstance(body, ChatBody) else "prompt"
        prompts = []
        try:
            if isinstance(body, ChatBody):
                prompts.append(await self._encode_chat(body))
            else:
                for given in body.prompts:
                    if prompts:
                        await asyncio.sleep(0)  # Other requests' tokens flow meanwhile.
                    prompts.append(await self._encode_prompt(given, body.add_special_tokens))
        except ContextTooLong as error:
            error.param = param
            raise
        for prompt in prompts:
            self._check_length(len(prompt), param)
            self._check_id(prompt.highest_token, param)
        return prompts

    async def _activate(self, prompt: Prompt) -> Prompt:
        revision = self._model.target.revision
        assert revision is not None
        activate = partial(prompt.activated, self._scope.root, revision, self._model.invocation)
        if len(prompt) <= _INLINE_IDS:
            return activate()
        return await off_loop(self._caller.tenant, activate)

    async def _encode_chat(self, body: Conversation) -> Prompt:
        tokenizer = self._model.tokenizer
        owner = self._model.target.owner
        messages = body.messages
        variables = dict(body.chat_template_kwargs or ())
        size = size_of(variables) if variables else 0
        if tokenizer.template and (body.tools or not is_plain(messages)):
            traits = traits_of(tokenizer.template)
            messages = adapt_messages(messages, body.tools or (), traits)
            if body.tools and traits.knows_tools:
                variables["tools"] = body.tools
                size += size_of(body.tools)
        if not body.add_generation_prompt:
            variables["add_generation_prompt"] = False
        if size > _INLINE_VARIABLE_BYTES and not tokenizer.sandbox:
            # Even a trusted template may take long over large variables, as when it indents them.
            tokenizer = replace(tokenizer, sandbox=self._model.sandbox)
            owner = self._caller.tenant
        try:
            return await tokenizer.encode_chat(messages, self._scope, owner, variables)
        except BadRequest:
            tools = variables.get("tools", [])
            variables["tools"] = with_default_keys(tools)
            if variables["tools"] == tools:
                raise
        return await tokenizer.encode_chat(messages, self._scope, owner, variables)

    async def _encode_prompt(self, given: str | list[int], framed: bool) -> Prompt:
        if isinstance(given, str):
            return await self._model.tokenizer.encode_text(given, self._scope, framed=framed)
        self._check_length(len(given), "prompt")
        if len(given) <= _INLINE_IDS:
            return self._hash_ids(given)
        return await off_loop(self._caller.tenant, self._hash_ids, given)

    def _hash_ids(self, ids: list[int]) -> Prompt:
        highest = max(ids)
        self._check_id(min(ids), "prompt")
        self._check_id(highest, "prompt")
        packed = block_keys.pack_tokens(ids)
        return Prompt(packed, block_keys.packed_block_keys(self._scope.root, packed), highest)

    def _check_length(self, tokens: int, param: str) -> None:
        if not tokens:
            raise BadRequest("the prompt is empty", param=param)
        if tokens >= self._scope.limit:
            raise ContextTooLong(
                f"the prompt has {tokens} tokens, which leaves no room for a reply in the "
                f"{self._scope.limit}-token context",
                param=param,
            )

    def _check_id(self, token: int, param: str) -> None:
        last = self._model.vocab_size - 1
        if not 0 <= token <= last:
            raise BadRequest(f"{param}: token ids must be from 0 to {last}", param=param)

    def _tools(self, body: ChatOrCompletion) -> ToolSet | None:
        if not isinstance(body, ChatBody) or not body.tools or body.tool_choice == "none":
            return None
        if (syntax := traits_of(self._model.tokenizer.template or "").syntax) is None:
            raise BadRequest(
                "tools: this model's template has neither the Hermes nor the Llama 3 form of calls",
                param="tools",
            )
        choice = body.tool_choice
        functions = {tool["function"]["name"]: tool["function"] for tool in body.tools}
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return ToolSet(
            syntax,
            {name: functions[name] for name in body.chosen_tools or functions},
            is_required=mode != "auto",
            allows_several=body.parallel_tool_calls and not isinstance(choice, NamedTool),
        )

    def _grammar(self, body: ChatOrCompletion, tools: ToolSet | None) -> Grammar | None:
        tokenizer = self._model.tokenizer
        tags = tokenizer.vocabulary.tags if self._model.base.needs_tag_ids else None
        if (lark := grammar_for(schema_of(body.response_format), tools, tags)) is None:
            return None
        if not tokenizer.stop_tokens:
            message = "this model has no end token, so it cannot keep to a schema"
            raise BadRequest(message, param="model")
        return Grammar(lark, tokenizer.stop_tokens, self._model.target.own_tokenizer)

    def _sampling(
        self, body: ChatOrCompletion, prompt: Prompt, grammar: Grammar | None
    ) -> SamplingParams:
        max_tokens = _max_tokens(body, len(prompt), self._model.base.max_model_len)
        stop_tokens = () if body.ignore_eos and not grammar else self._model.tokenizer.stop_tokens
        if body.stop_token_ids:
            self._check_id(max(body.stop_token_ids), "stop_token_ids")
            stop_tokens += tuple(body.stop_token_ids)
        logits_params = self._logits_params(body, max_tokens, grammar)
        has_seed = body.seed is not None
        seed = random.getrandbits(63) if body.seed is None else body.seed
        randomness = body.temperature, body.top_p, body.top_k, seed
        return SamplingParams(max_tokens, *randomness, stop_tokens, logits_params, has_seed)

    def _logits_params(
        self, body: ChatOrCompletion, max_tokens: int, grammar: Grammar | None
    ) -> LogitsParams | None:
        """Return None if the request asks for nothing, so that the engine skips the work."""
        if not grammar and _LOGITS_PARAMS_FIELDS.isdisjoint(body.model_fields_set):
            return None
        biases = {int(token): bias for token, bias in (body.logit_bias or {}).items()}
        if biases:
            self._check_id(max(biases), "logit_bias")
        logits_params = LogitsParams(
            logit_bias=tuple(biases.items()),
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            min_p=body.min_p,
            # A grammar must end somewhere, so `ignore_eos` only puts the end token off.
            min_tokens=max_tokens if grammar and body.ignore_eos else body.min_tokens,
            logprobs=body.logprob_count,
            grammar=grammar,
        )
        return None if logits_params == _NO_LOGITS_PARAMS else logits_params


def _max_tokens(body: ChatOrCompletion, prompt_tokens: int, context: int) -> int:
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
