"""Converts a request to the jobs that agents run, within its model's limits."""

import asyncio
from functools import partial

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_router.api.bodies.request import GenerationRequest
from lorakeet_router.api.sampling import COMPLETION_MAX_TOKENS, logits_params_of, sampling_of
from lorakeet_router.inference.dispatcher import InferenceJob
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.replies.form import ReplyForm, reply_form
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.text.prompt_cache import Prompt

MAX_PROMPT_LOGPROBS = 500_000
MAX_REPEATED_TOKENS = 4_000_000


async def jobs_for(
    request: GenerationRequest, encoder: PromptEncoder, caller: Caller, record: RequestRecord
) -> tuple[list[InferenceJob], ReplyForm | None]:
    """Return a job for each of the request's prompts, and the form of a chat's reply."""
    try:
        prompts, form = await _prompts(request, encoder)
    except ContextTooLong as error:
        error.param = error.param or request.prompt_param
        raise
    if request.prompt_copies:
        _limit_repeats(request, sum(map(len, prompts)))
    logits_params = await logits_params_of(request, form, encoder)
    model = encoder.model
    fields = request.sampling
    job = partial(InferenceJob, record, model.target, caller, fields.cache_salt, model.base)
    job = partial(job, purge=encoder.purge)
    jobs: list[InferenceJob] = []
    is_activated = bool(model.invocation)
    for prompt in prompts:
        sampling = sampling_of(request, logits_params, encoder, len(prompt))
        keyed = await encoder.activate(prompt) if is_activated else prompt
        jobs.append(job(keyed, sampling, fields.priority, is_activated, is_recorded=not jobs))
    return jobs, form


async def _prompts(
    request: GenerationRequest, encoder: PromptEncoder
) -> tuple[list[Prompt], ReplyForm | None]:
    if request.truncate_to is not None:
        encoder.allow_long()
    given = request.prompts
    form = None
    if isinstance(given, Conversation):
        renderer = encoder.renderer()
        text = await renderer.render(given)
        form = await reply_form(renderer, given, text, request.tools)
        given = [text]
    param = request.prompt_param
    prompts: list[Prompt] = []
    for each in given:
        if prompts:
            await asyncio.sleep(0)  # Other requests' tokens flow meanwhile.
        prompt = await encoder.encode(each, param, framed=request.add_special_tokens)
        if request.truncate_to is not None:
            is_framed = request.add_special_tokens and isinstance(each, str)
            prompt = await _truncated(prompt, request, encoder, is_framed=is_framed)
        _check_length(len(prompt), encoder.model.base.max_model_len, param)
        encoder.check_tokens(prompt, param)
        prompts.append(prompt)
    return prompts, form


async def _truncated(
    prompt: Prompt, request: GenerationRequest, encoder: PromptEncoder, *, is_framed: bool
) -> Prompt:
    """Cut one end off a prompt. As in transformers, the tokens that frame a text are kept."""
    size = request.truncate_to or 0
    if size == -1:
        size = _room_for_prompt(request, encoder.model.base.max_model_len)
    if len(prompt) <= size:
        return prompt
    frame = encoder.model.tokenizer.frame
    before, after = (frame.before, frame.after) if is_framed else ((), ())
    if (kept := size - len(before) - len(after)) < 1:
        param = "truncate_prompt_tokens"
        raise BadRequest(f"{param}: it leaves nothing of the prompt", param=param)
    tokens = unpack_tokens(prompt.packed)[len(before) : len(prompt) - len(after)]
    tokens = tokens[-kept:] if request.sampling.truncation_side == "left" else tokens[:kept]
    return await encoder.encode([*before, *tokens, *after], request.prompt_param, framed=False)


def _room_for_prompt(request: GenerationRequest, context: int) -> int:
    reply = COMPLETION_MAX_TOKENS if request.max_tokens is None else request.max_tokens
    if request.may_lower_max_tokens:
        reply = min(reply, COMPLETION_MAX_TOKENS)
    if reply >= context:
        param = request.max_tokens_param
        message = f"{param}: it leaves no room for a prompt in the {context}-token context"
        raise ContextTooLong(message, param=param)
    return context - max(reply, 1)


def _check_length(tokens: int, context: int, param: str) -> None:
    if not tokens:
        raise BadRequest("the prompt is empty", param=param)
    if tokens >= context:
        raise ContextTooLong(
            f"the prompt has {tokens} tokens, which leaves no room for a reply in the "
            f"{context}-token context"
        )


def _limit_repeats(request: GenerationRequest, prompt_tokens: int) -> None:
    """Refuse a request whose reply would say too much of its prompts, which comes all at once."""
    repeated = prompt_tokens * request.prompt_copies
    if repeated > MAX_REPEATED_TOKENS:
        message = f"the reply would repeat over {MAX_REPEATED_TOKENS} tokens of its prompts"
        raise BadRequest(f"{message}: send fewer prompts, or lower n", param="n")
    count = request.prompt_logprobs
    if count is not None and repeated * (1 + count) > MAX_PROMPT_LOGPROBS:
        message = f"the prompts would have over {MAX_PROMPT_LOGPROBS} log-probabilities"
        cure = "send fewer prompts, or ask for fewer of the likeliest tokens"
        raise BadRequest(f"{message}: {cure}", param="prompt_logprobs")
