"""Makes the sampling parameters of a request, with its model's defaults and within its limits."""

import random
from dataclasses import replace

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_router.api.bodies.request import GenerationRequest
from lorakeet_router.inference.models import ServedModel
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.grammars import grammar_for
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.text.vocabulary import Vocabulary

# This is OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16
MAX_BAD_WORD_TOKENS = 16_384
_NO_LOGITS_PARAMS = LogitsParams()
# A request that sets none of these needs no `LogitsParams`, so list every field of those.
_LOGITS_PARAMS_FIELDS = {
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_p"),
    *("min_tokens", "allowed_token_ids", "bad_words"),
}


async def logits_params_of(
    request: GenerationRequest, form: ReplyForm | None, prompts: PromptEncoder
) -> LogitsParams | None:
    """Return None if the request asks for nothing, so that the engine skips the work."""
    fields = request.sampling
    model = prompts.model
    defaults = model.sampling_defaults
    grammar = _grammar(request, form, model)
    is_scored = request.logprobs is not None or request.prompt_logprobs is not None
    has_penalty = defaults.presence_penalty or defaults.frequency_penalty
    has_defaults = has_penalty or defaults.repetition_penalty != 1 or defaults.min_p
    is_asked = not _LOGITS_PARAMS_FIELDS.isdisjoint(fields.model_fields_set)
    if not (grammar or is_scored or has_defaults or is_asked):
        return None
    biases = {int(token): bias for token, bias in (fields.logit_bias or {}).items()}
    prompts.check_id(max(biases, default=0), "logit_bias")
    allowed = tuple(set(fields.allowed_token_ids or ()))
    prompts.check_id(max(allowed, default=0), "allowed_token_ids")
    bad_words, bad_sequences = await _bad_words(fields.bad_words or [], prompts)
    presence = fields.presence_penalty
    frequency = fields.frequency_penalty
    logits_params = LogitsParams(
        logit_bias=tuple(biases.items()),
        repetition_penalty=fields.repetition_penalty or defaults.repetition_penalty,
        presence_penalty=defaults.presence_penalty if presence is None else presence,
        frequency_penalty=defaults.frequency_penalty if frequency is None else frequency,
        min_p=defaults.min_p if fields.min_p is None else fields.min_p,
        min_tokens=fields.min_tokens,
        logprobs=request.logprobs,
        grammar=grammar,
        allowed_tokens=allowed,
        bad_sequences=bad_sequences,
        bad_words=bad_words,
        prompt_logprobs=request.prompt_logprobs,
    )
    return None if logits_params == _NO_LOGITS_PARAMS else logits_params


def sampling_of(
    request: GenerationRequest,
    logits_params: LogitsParams | None,
    prompts: PromptEncoder,
    prompt_tokens: int,
) -> SamplingParams:
    fields = request.sampling
    model = prompts.model
    defaults = model.sampling_defaults
    # An engine gives at least one token, which a reply of none leaves out.
    max_tokens = max(_max_tokens(request, prompt_tokens, model), 1)
    stop_tokens = model.tokenizer.stop_tokens
    if fields.ignore_eos and logits_params and logits_params.grammar:
        # A grammar must end somewhere, so `ignore_eos` only puts the end token off.
        logits_params = replace(logits_params, min_tokens=max_tokens)
    elif fields.ignore_eos:
        stop_tokens = ()
    if fields.stop_token_ids:
        prompts.check_id(max(fields.stop_token_ids), "stop_token_ids")
        stop_tokens += tuple(fields.stop_token_ids)
    return SamplingParams(
        max_tokens,
        defaults.temperature if fields.temperature is None else fields.temperature,
        defaults.top_p if fields.top_p is None else fields.top_p,
        defaults.top_k if fields.top_k is None else fields.top_k,
        random.getrandbits(63) if fields.seed is None else fields.seed,
        stop_tokens,
        logits_params,
        seed_is_given=fields.seed is not None,
    )


def _max_tokens(request: GenerationRequest, prompt_tokens: int, model: ServedModel) -> int:
    context = model.base.max_model_len
    room = context - prompt_tokens
    min_tokens = request.sampling.min_tokens
    if (max_tokens := request.max_tokens) is None:
        is_chat = isinstance(request.prompts, Conversation)
        usual = (model.sampling_defaults.max_tokens or room) if is_chat else COMPLETION_MAX_TOKENS
        max_tokens = min(max(usual, min_tokens), room)
    elif request.may_lower_max_tokens:
        max_tokens = min(max_tokens, room)
    if max_tokens > room:
        param = request.max_tokens_param
        raise ContextTooLong(
            f"the prompt has {prompt_tokens} tokens, so {param} can be at most {room} in the "
            f"{context}-token context",
            param=param,
        )
    if min_tokens > max_tokens:
        raise BadRequest(f"min_tokens: the reply can have at most {max_tokens}", param="min_tokens")
    return max_tokens


def _grammar(
    request: GenerationRequest, form: ReplyForm | None, model: ServedModel
) -> Grammar | None:
    if request.constraint is None and request.tools is None:
        return None
    tokenizer = model.tokenizer
    tags = tokenizer.vocabulary.tags if model.base.needs_tag_ids else None
    if (lark := grammar_for(request.constraint, form, tags)) is None:
        return None
    if not tokenizer.stop_tokens:
        message = "this model has no end token, so it cannot keep to a schema"
        raise BadRequest(message, param="model")
    return Grammar(lark, tokenizer.stop_tokens, model.target.own_tokenizer)


async def _bad_words(
    words: list[str], prompts: PromptEncoder
) -> tuple[tuple[str, ...], tuple[tuple[int, ...], ...]]:
    """Return the words if the base model's tokenizer spells them alike, and their spellings."""
    if not words:
        return (), ()
    own = prompts.model.tokenizer.vocabulary
    base = prompts.model.base_vocabulary
    spellings = await _spellings(words, own, prompts.tenant)
    prompts.check_id(max(map(max, spellings), default=0), "bad_words")
    is_alike = own is base or spellings == await _spellings(words, base, prompts.tenant)
    return tuple(words) if is_alike else (), spellings


async def _spellings(
    words: list[str], vocabulary: Vocabulary, tenant: str
) -> tuple[tuple[int, ...], ...]:
    """Spell each word as vLLM does: alone, and after a space if that takes as many tokens."""
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    try:
        encoded = await vocabulary.encode(texts, MAX_BAD_WORD_TOKENS, tenant)
    except ContextTooLong:
        message = f"bad_words: their spellings have over {MAX_BAD_WORD_TOKENS} tokens"
        raise BadRequest(message, param="bad_words") from None
    spellings = []
    for alone, spaced in zip(encoded[::2], encoded[1::2], strict=True):
        if not alone:
            raise BadRequest("bad_words: one of them has no tokens", param="bad_words")
        spellings.append(tuple(alone))
        if len(spaced) == len(alone) and spaced[0] != alone[0]:
            spellings.append(tuple(spaced))
    return tuple(spellings)
