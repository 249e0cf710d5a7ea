"""Finds the style and the plan for a chat, and runs the trials that it still needs."""

import hashlib
from collections.abc import Awaitable, Hashable, Sequence

from pydantic_core import to_json

from lorakeet_core.errors import BadRequest
from lorakeet_core.types import Json
from lorakeet_router.templates.checks import left_out
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.learning import LONG_CHAT, learn_plain_style, learn_whole_style
from lorakeet_router.templates.learnt import Caller, Learnt
from lorakeet_router.templates.plan import Plan
from lorakeet_router.templates.samples import Piece, Sample
from lorakeet_router.templates.shapes import abridged, shape_of
from lorakeet_router.templates.style import Style, as_turns
from lorakeet_router.templates.trials import find_plan
from lorakeet_router.text.tokenizer import Tokenizer

_SAMPLED_KEYS = frozenset({"role", "content", "reasoning", "tool_calls", "tool_call_id"})
_PLAIN_STYLES: Learnt[Style] = Learnt()
_WHOLE_STYLES: Learnt[Style] = Learnt()
_PLANS: Learnt[Plan | Piece | None] = Learnt(lambda found: isinstance(found, Plan))


def takes_as_it_is(tokenizer: Tokenizer, plain_shape: str) -> bool:
    """Say whether a plain chat with no variables is known to need no change."""
    if (style := _PLAIN_STYLES.peek(tokenizer)) is None or style.content:
        return False
    plan = _PLANS.peek(tokenizer, abridged(plain_shape)[0] if style.keeps_history else plain_shape)
    return isinstance(plan, Plan) and not plan.rewrites


async def turns_and_style(
    caller: Caller, messages: Sequence[Json], *, is_plain: bool
) -> tuple[Sequence[Json], Style]:
    plain = await _PLAIN_STYLES.get(caller, lambda: learn_plain_style(caller.render_sample))
    if is_plain:
        return messages, plain
    whole = await _WHOLE_STYLES.get(caller, lambda: learn_whole_style(caller.render_sample, plain))
    return as_turns(messages, whole), whole


async def plan_for(
    caller: Caller,
    chat: Conversation,
    variables: Json,
    turns: Sequence[Json],
    style: Style,
    plain_shape: str | None,
) -> Plan | None:
    """Return the plan for a chat, or None if the template refuses every sample of it."""
    shape, places = _sampled(plain_shape or shape_of(turns), style)
    continues = chat.continue_final_message
    has_bad_arguments = False
    extra_keys: list[Json] = []
    key: Hashable = shape
    if not plain_shape:
        has_bad_arguments = style.parses_arguments and _has_bad_arguments(turns)
        extra_keys = [{k: turns[p][k] for k in turns[p].keys() - _SAMPLED_KEYS} for p in places]
        # The values of a client's own keys vary, so a plan that saw some is its tenant's alone.
        own = _digest([caller.scope.tenant, *map(sorted, extra_keys)]) if any(extra_keys) else 0
        key = shape, bool(chat.tools), has_bad_arguments, own
    if variables:
        # Were this plan shared, a quick reply would confirm a guess at another's variables.
        key = key, continues, caller.scope.tenant, _digest(_as_sampled(variables))

    def learn() -> Awaitable[Plan | Piece | None]:
        sample = Sample(
            shape,
            style,
            has_tools=bool(chat.tools),
            has_bad_arguments=has_bad_arguments,
            extra_keys=extra_keys,
            variables=variables,
        )
        return find_plan(caller.render_sample, sample, style, continues=continues)

    found = await _PLANS.get(caller, learn, key)
    if isinstance(found, Piece):
        place = None if found.place is None else places[found.place]
        raise left_out(Piece(found.field, place), turns)
    return found


def _sampled(shape: str, style: Style) -> tuple[str, Sequence[int]]:
    """Return the shape of a chat's sample, and the chat's message that each letter stands for."""
    if style.keeps_history:
        return abridged(shape)
    if len(shape) > len(style.opening + LONG_CHAT):
        message = "messages: the model's chat template leaves out some of a chat this long"
        raise BadRequest(message, param="messages")
    return shape, range(len(shape))


def _has_bad_arguments(turns: Sequence[Json]) -> bool:
    calls = [call for turn in turns if "tool_calls" in turn for call in turn["tool_calls"]]
    return any(type(call["function"]["arguments"]) is not dict for call in calls)


def _as_sampled(variables: Json) -> Json:
    """Leave out the documents' texts, as a sample does."""
    documents = variables.get("documents")
    return variables | {"documents": [list(documents[0])]} if documents else variables


def _digest(value: object) -> bytes:
    return hashlib.sha256(to_json(value)).digest()
