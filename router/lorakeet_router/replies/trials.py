"""Learns how a model writes thoughts and calls, by having its template render samples of them."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from lorakeet_core.errors import BadRequest
from lorakeet_core.text.vocabulary import TOOL_CALL
from lorakeet_core.types import Json
from lorakeet_router.replies import harmony
from lorakeet_router.replies.calls.body import SAMPLE_IDS, SAMPLE_KEY, SAMPLE_TOOL, SAMPLE_VALUE
from lorakeet_router.replies.calls.layout import HERMES, CallLayout, layout_of
from lorakeet_router.replies.scanner import words_of
from lorakeet_router.replies.thoughts import (
    KNOWN_TAGS,
    ThoughtTags,
    shared_start,
    tags_in,
    without_lead,
)
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.learnt import Learnt
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.text.tokenizer import Tokenizer

T = TypeVar("T")
_Learn = Callable[[ChatRenderer], Awaitable[T]]
CallForm = CallLayout | Literal["harmony"]

_QUESTION = "lorakeetquestion"
_THOUGHT = "lorakeetthought"
_ANSWER = "lorakeetanswer"
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {
    "type": "object",
    "properties": {SAMPLE_KEY: {"type": "string", "description": "Which one."}},
    "required": [SAMPLE_KEY],
}
_FUNCTION = {"name": SAMPLE_TOOL, "description": "Unlocks it.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLED = {"name": SAMPLE_TOOL, "arguments": json.dumps({SAMPLE_KEY: SAMPLE_VALUE})}
_CALLS = [{"id": id_, "type": "function", "function": _CALLED} for id_ in SAMPLE_IDS]
# A sample need not fit the context of the model, which would cut its rendering short.
_SAMPLE_TOKENS = 16_384
# A tenant's template may write anything, so only this much of a turn is examined.
_LONGEST_TURN = 2048
_HERMES_CALL = re.compile(rf'{TOOL_CALL}\s*\{{[^<]{{0,200}}"name":\s?"{SAMPLE_TOOL}"')


@dataclass(frozen=True)
class Thinking:
    own: ThoughtTags | None
    """These are the model's tags, if its template or vocabulary shows that it thinks."""
    known: tuple[ThoughtTags, ...]
    """A thought is recognised in any of these, since an adapter may have been taught to think."""
    is_harmony: bool = False


_IN_HARMONY = Thinking(harmony.ANALYSIS, (harmony.ANALYSIS,), is_harmony=True)


def once_per_tokenizer(learn: _Learn[T]) -> _Learn[T]:
    """Keep what `learn` finds for each tokenizer."""
    learnt: Learnt[T] = Learnt()

    def with_room(renderer: ChatRenderer) -> Awaitable[T]:
        return learn(replace(renderer, scope=replace(renderer.scope, limit=_SAMPLE_TOKENS)))

    return lambda renderer: learnt.get(renderer, lambda: with_room(renderer))


@once_per_tokenizer
async def thinking_of(renderer: ChatRenderer) -> Thinking:
    added = renderer.tokenizer.vocabulary.added
    plain = await _render(renderer, _ANSWERED)
    if harmony.FINAL in plain:
        return _IN_HARMONY
    pondered = await _render(renderer, _ANSWERED | {"reasoning": _THOUGHT})
    prompts = [
        await _render(renderer, None, variables={"enable_thinking": is_on, "thinking": is_on})
        for is_on in (True, False)
    ]
    before, _, rest = _turn_of(pondered).partition(_THOUGHT)
    between, answer, _ = rest.partition(_ANSWER)
    own = tags_in(before, between, _turn_of(plain).partition(_ANSWER)[0]) if answer else None
    if own:
        own = without_lead(own, prompts[0].removesuffix(own.opener))
        return Thinking(own, (own, *(tags for tags in KNOWN_TAGS if tags.opener != own.opener)))
    shown = "".join([plain, *prompts])
    for tags in KNOWN_TAGS:
        if tags.opener in shown or tags.closer in shown:
            return Thinking(tags, KNOWN_TAGS)
    if harmony.CHANNEL in added and harmony.MESSAGE in added:
        return _IN_HARMONY
    as_tokens = (t for t in KNOWN_TAGS if words_of(t.opener)[0] in added and t.closer in added)
    return Thinking(next(as_tokens, None), KNOWN_TAGS)


@once_per_tokenizer
async def call_form_of(renderer: ChatRenderer) -> CallForm | None:
    plain = await _render(renderer, _ANSWERED, _TOOLS)
    calling = {"role": "assistant", "content": ""}
    called = await _render(renderer, calling | {"tool_calls": _CALLS}, _TOOLS)
    turn = _turn_of(called)
    if SAMPLE_VALUE not in turn:
        called = await _render(renderer, calling | {"tool_calls": _CALLS[:1]}, _TOOLS)
        turn = _turn_of(called)
    thinking = await thinking_of(renderer)
    if thinking.is_harmony and harmony.RECIPIENT + SAMPLE_TOOL in turn:
        return "harmony"
    layout = layout_of(_calls_in(turn, _turn_of(plain), thinking, renderer.tokenizer))
    is_described = TOOL_CALL in (plain or await _render(renderer, None, _TOOLS))
    if (
        layout == HERMES
        and not is_described
        and TOOL_CALL not in (renderer.tokenizer.template or "")
    ):
        return (
            None  # The renderer wrote these calls itself, and nothing tells the model their form.
        )
    # Some templates describe Hermes's form to the model, but render past calls badly or not at all.
    is_hermes = _HERMES_CALL.search(turn) or (is_described and TOOL_CALL not in turn)
    return layout or (HERMES if is_hermes else None)


async def _render(
    renderer: ChatRenderer,
    reply: Json | None,
    tools: Sequence[Json] | None = None,
    variables: Json | None = None,
) -> str:
    """Render a question with its reply, or else as a prompt. Return nothing if it is refused."""
    messages = [_ASKED, reply] if reply else [_ASKED]
    try:
        return await renderer.render(Conversation(messages, tools, variables, reply is None))
    except BadRequest:
        return ""


def _turn_of(rendered: str) -> str:
    return rendered.partition(_QUESTION)[2][:_LONGEST_TURN]


def _calls_in(turn: str, plain: str, thinking: Thinking, tokenizer: Tokenizer) -> str:
    """Cut a turn with calls down to what a model writes, by comparing it with a `plain` one."""
    head, _, ending = plain.partition(_ANSWER)
    turn = turn[len(shared_start(turn, head)) :]
    if thinking.own:
        turn = turn.partition(thinking.own.closer)[2] or turn
    ends = [*words_of(ending)[:1], *map(tokenizer.vocabulary.piece_of, tokenizer.stop_tokens)]
    after_value = turn.find(SAMPLE_VALUE)
    for end in filter(None, [*ends, "<|eom_id|>"]):
        if (at := turn.find(end, after_value)) >= 0:
            turn = turn[:at]
    return turn
