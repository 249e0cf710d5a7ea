"""Renders a conversation so that all of it reaches the prompt, or refuses it."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from lorakeet_core.errors import BadRequest
from lorakeet_core.runtime.tasks import SingleFlight
from lorakeet_core.text.chat_template import TemplateRefusal
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_core.types import Json
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.learning import LONG_CHAT, learn_plain_style, learn_whole_style
from lorakeet_router.templates.plan import Plan, up_to_mark, with_end_marked
from lorakeet_router.templates.samples import Piece, Sample
from lorakeet_router.templates.shapes import abridged, plain_shape, shape_of
from lorakeet_router.templates.style import Style, as_turns, text_of, with_default_keys
from lorakeet_router.templates.trials import find_plan
from lorakeet_router.text.tokenizer import MAX_PROMPT_CHARACTERS, PromptScope, Tokenizer

_INLINE_VARIABLE_BYTES = 4096
_MOST_PLANS = 256
_SAMPLED_KEYS = frozenset({"role", "content", "reasoning", "tool_calls", "tool_call_id"})

T = TypeVar("T")


@dataclass(slots=True)
class _Findings:
    """What trials have shown of one template."""

    plain_style: Style | None = None
    whole_style: Style | None = None
    plans: dict[Hashable, Plan] = field(default_factory=dict)
    under_way: SingleFlight[Hashable, Any] = field(default_factory=SingleFlight)


_FINDINGS: WeakKeyDictionary[Tokenizer, _Findings] = WeakKeyDictionary()


@dataclass(slots=True)
class ChatRenderer:
    """Renders for one caller. Time in the sandbox counts against the namespace `owner`."""

    tokenizer: Tokenizer
    scope: PromptScope
    sandbox: TemplateSandbox
    owner: str

    async def render(self, conversation: Conversation) -> str:
        known = _FINDINGS.get(self.tokenizer) or _FINDINGS.setdefault(self.tokenizer, _Findings())
        turns = conversation.messages
        tools = conversation.tools or None
        continues = conversation.continue_final_message
        variables = conversation.template_variables()
        shape = None if tools else plain_shape(turns)
        if shape is not None:
            style = known.plain_style or await self._learn_plain_style(known)
            key = abridged(shape)[0] if style.keeps_history else shape
            is_usual = not (variables or style.content)
            if is_usual and (usual := known.plans.get(key)) and not usual.rewrites:
                return await self.tokenizer.render_chat(turns, self.scope, self.owner)
        else:
            style = known.whole_style or await self._learn_whole_style(known)
            turns = as_turns(turns, style)
        plan = await self._plan(known, style, turns, conversation, variables, shape)
        marked = with_end_marked(turns) if continues else turns
        text = await self._render_chat(*(plan or Plan(style)).apply(marked, tools), variables)
        if len(text) > self.tokenizer.max_characters(self.scope):
            return text  # It was cut short, and encoding it will say that it is too long.
        if continues:
            text = _continued(text, turns[-1])
        if plan is None:
            _require_verbatim(text, turns, tools)
        return text

    async def _learn_plain_style(self, known: _Findings) -> Style:
        style = await self._once(known, "plain", lambda: learn_plain_style(self._render_sample))
        known.plain_style = style
        return style

    async def _learn_whole_style(self, known: _Findings) -> Style:
        plain = known.plain_style or await self._learn_plain_style(known)
        style = await self._once(
            known, "whole", lambda: learn_whole_style(self._render_sample, plain)
        )
        known.whole_style = style
        return style

    async def _plan(
        self,
        known: _Findings,
        style: Style,
        turns: Sequence[Json],
        conversation: Conversation,
        variables: Json,
        plain: str | None,
    ) -> Plan | None:
        """Return the plan for a chat, or None if the template refuses every sample of it."""
        shape = plain or shape_of(turns)
        places: Sequence[int] = range(len(shape))
        if style.keeps_history:
            shape, places = abridged(shape)
        elif len(shape) > len(LONG_CHAT) + 1:
            raise BadRequest(
                "messages: the model's chat template leaves out some of a chat this long",
                param="messages",
            )
        continues = conversation.continue_final_message
        has_tools = bool(conversation.tools)
        has_bad_arguments = not plain and style.parses_arguments and _has_bad_arguments(turns)
        extra_keys = [{k: turns[p][k] for k in turns[p].keys() - _SAMPLED_KEYS} for p in places]
        key: Hashable = shape
        if variables or not plain:
            # The values of a client's own keys vary, so a plan that saw some is its tenant's alone.
            own = (self.scope.tenant, *map(frozenset, extra_keys)) if any(extra_keys) else None
            key = shape, bool(plain), has_tools, has_bad_arguments, continues, own, _key(variables)
        if plan := known.plans.get(key):
            return plan
        sample = Sample(
            shape,
            style,
            has_tools=has_tools,
            has_bad_arguments=has_bad_arguments,
            extra_keys=extra_keys,
            variables=variables,
        )
        found = await self._once(
            known, key, lambda: find_plan(self._render_sample, sample, style, continues=continues)
        )
        if isinstance(found, Piece):
            raise _left_out(
                found.field, None if found.place is None else places[found.place], turns
            )
        if found:
            known.plans[key] = found
            if len(known.plans) > _MOST_PLANS:
                del known.plans[next(iter(known.plans))]
        return found

    async def _once(
        self, known: _Findings, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """Share trials among a tenant's requests. Another's might wait in that tenant's queue."""
        result: T = await known.under_way.run((key, self.scope.tenant, self.owner), work)
        return result

    async def _render_sample(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json
    ) -> str:
        await asyncio.sleep(0)  # Other requests get their turn between trials.
        unlimited = replace(self.scope, limit=MAX_PROMPT_CHARACTERS)
        return await self._render(messages, tools, variables, unlimited)

    async def _render_chat(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json
    ) -> str:
        try:
            return await self._render(messages, tools, variables, self.scope)
        except TemplateRefusal:
            if not tools or (complete := list(map(with_default_keys, tools))) == list(tools):
                raise
        return await self._render(messages, complete, variables, self.scope)

    async def _render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        variables: Json,
        scope: PromptScope,
    ) -> str:
        tokenizer = self.tokenizer
        owner = self.owner
        if tools:
            variables = variables | {"tools": tools}
        if variables and not tokenizer.sandbox and len(to_json(variables)) > _INLINE_VARIABLE_BYTES:
            # Even a trusted template may take long over large variables, as when it indents them.
            tokenizer = replace(tokenizer, sandbox=self.sandbox)
            owner = scope.tenant
        return await tokenizer.render_chat(messages, scope, owner, variables)


def _key(variables: Json) -> bytes:
    """Return a digest of the variables as a sample has them, which is without documents' texts."""
    if documents := variables.get("documents"):
        variables = variables | {"documents": [list(documents[0])]}
    return hashlib.sha256(to_json(variables)).digest() if variables else b""


def _has_bad_arguments(turns: Sequence[Json]) -> bool:
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    return any(type(call["function"]["arguments"]) is not dict for call in calls)


def _continued(text: str, final: Json) -> str:
    prompt = up_to_mark(text)
    content = final["content"] or ""
    ending = content if isinstance(content, str) else content[-1]["text"]
    if (text and not prompt and ending) or ending.strip() not in prompt:
        raise BadRequest(
            "continue_final_message: the model's chat template changes the last message's text",
            param="continue_final_message",
        )
    return prompt


def _require_verbatim(text: str, turns: Sequence[Json], tools: Sequence[Json] | None) -> None:
    """Check a prompt itself, for a template that takes the client's texts and no sample's."""
    if tools and tools[0]["function"]["name"] not in text:
        raise _left_out("tools", None, turns)
    start = 0
    for place, turn in enumerate(turns):
        pieces = [("content", line.strip()) for line in text_of(turn["content"]).splitlines()]
        pieces += [("tool_calls", call["function"]["name"]) for call in turn.get("tool_calls", ())]
        for name, piece in pieces:
            if (start := text.find(piece, start)) < 0:
                raise _left_out(name, place, turns)
            start += len(piece)


def _left_out(name: str, place: int | None, turns: Sequence[Json]) -> BadRequest:
    if place is None:
        param = "tools" if name == "tools" else "chat_template_kwargs"
        return BadRequest(f"{param}: the model's chat template leaves out the {name}", param=param)
    return BadRequest(
        f"messages[{place}]: the model's chat template leaves out the {name} of this "
        f"{turns[place]['role']} message",
        param="messages",
    )
