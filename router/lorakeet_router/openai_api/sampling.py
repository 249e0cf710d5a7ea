"""From a request body to what an agent is told about each token."""

import random

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.wire import Grammar, Sampling, Steering
from lorakeet_router.models import Model
from lorakeet_router.openai_api.prompts import out_of_range
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody
from lorakeet_router.openai_api.tool_fields import AllowedTools, NamedTool, schema_of
from lorakeet_router.tenants.directory import Target
from lorakeet_router.tools.dialects import traits_of
from lorakeet_router.tools.grammars import grammar_for
from lorakeet_router.tools.offer import Offer

# OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16
_STEERING_FIELDS = {
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_p"),
    *("min_tokens", "logprobs", "logprob_count"),
}
_NO_STEERING = Steering()


def offer_of(body: ChatBody | CompletionBody, model: Model) -> Offer | None:
    if not isinstance(body, ChatBody) or not body.tools or body.tool_choice == "none":
        return None
    if (dialect := traits_of(model.tokenizer.template or "").dialect) is None:
        raise BadRequest(
            "tools: this model's template has neither the Hermes nor the Llama 3 form of calls",
            param="tools",
        )
    choice, functions = body.tool_choice, {t["function"]["name"]: t["function"] for t in body.tools}
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    return Offer(
        dialect,
        {name: functions[name] for name in body.chosen_tools or functions},
        is_required=mode != "auto",
        allows_several=body.parallel_tool_calls and not isinstance(choice, NamedTool),
    )


def grammar_of(
    body: ChatBody | CompletionBody, offer: Offer | None, model: Model, target: Target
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
    body: ChatBody | CompletionBody, prompt_tokens: int, model: Model, grammar: Grammar | None
) -> Sampling:
    max_tokens = _max_tokens(body, prompt_tokens, model.base.max_model_len)
    stop_tokens = () if body.ignore_eos and not grammar else model.tokenizer.stop_tokens
    if body.stop_token_ids:
        if max(body.stop_token_ids) >= model.vocab_size:
            raise out_of_range(model.vocab_size, "stop_token_ids")
        stop_tokens += tuple(body.stop_token_ids)
    steering = None
    if grammar or not _STEERING_FIELDS.isdisjoint(body.model_fields_set):
        steering = _steering(body, max_tokens, model, grammar)
    seed = random.getrandbits(63) if body.seed is None else body.seed
    how = body.temperature, body.top_p, body.top_k
    return Sampling(max_tokens, *how, seed, stop_tokens, steering, body.seed is not None)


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


def _steering(
    body: ChatBody | CompletionBody, max_tokens: int, model: Model, grammar: Grammar | None
) -> Steering | None:
    """None if it asks for nothing, so that an agent of the last release will do."""
    biases = {int(token): bias for token, bias in (body.logit_bias or {}).items()}
    if biases and max(biases) >= model.vocab_size:
        raise out_of_range(model.vocab_size, "logit_bias")
    steering = Steering(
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
    return None if steering == _NO_STEERING else steering
