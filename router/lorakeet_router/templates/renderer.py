"""Renders a conversation so that all of it reaches the prompt, or refuses it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
from pydantic_core import to_json

from lorakeet_core.errors import BadRequest
from lorakeet_core.text.chat_template import TemplateRefusal
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_core.types import Json
from lorakeet_router.templates.checks import continued, require_verbatim
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.findings import plan_for, takes_as_it_is, turns_and_style
from lorakeet_router.templates.plan import Plan, with_end_marked
from lorakeet_router.templates.shapes import plain_shape
from lorakeet_router.templates.style import with_default_keys
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer

# A trusted template gets this much in variables on the event loop, and the next on a thread.
_INLINE_VARIABLE_BYTES = 64 * 1024
_UNLIMITED_VARIABLE_BYTES = 512 * 1024
_MESSAGES_AT_ONCE = 256
# A sample's prompt is searched on the event loop, so it may be only so much longer than the sample.
_SAMPLE_GROWTH = 8
_SAMPLE_CHARACTERS = 400_000


@dataclass(slots=True)
class ChatRenderer:
    """Renders for one caller. Time in the sandbox counts against the namespace `owner`."""

    tokenizer: Tokenizer
    scope: PromptScope
    sandbox: TemplateSandbox
    owner: str

    async def render(self, conversation: Conversation) -> str:
        messages = conversation.messages
        tools = conversation.tools or None
        variables = conversation.template_variables()
        shape = None if tools else plain_shape(messages)
        if shape and not variables and takes_as_it_is(self.tokenizer, shape):
            return await self.tokenizer.render_chat(messages, self.scope, self.owner)
        if not messages:
            raise BadRequest("messages: there should be at least one", param="messages")
        await _pause_if_long(messages)
        turns, style = await turns_and_style(self, messages, is_plain=bool(shape))
        await _pause_if_long(messages)
        plan = await plan_for(self, conversation, variables, turns, style, shape)
        marked = with_end_marked(turns) if conversation.continue_final_message else turns
        text = await self._render_chat(*(plan or Plan(style)).apply(marked, tools), variables)
        if len(text) > self.tokenizer.max_characters(self.scope):
            return text  # It was cut short, and encoding it will say that it is too long.
        if conversation.continue_final_message:
            text = continued(text, turns[-1])
        if plan is None:
            require_verbatim(text, turns, tools)
        return text

    async def render_sample(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json
    ) -> str:
        """Render messages as they are, whatever the caller's context can hold."""
        await asyncio.sleep(0)  # Other requests get their turn between trials.
        characters = _SAMPLE_CHARACTERS + _SAMPLE_GROWTH * len(to_json([messages, variables]))
        scope = replace(self.scope, limit=characters // self.tokenizer.vocabulary.longest_token + 1)
        return await self._render(messages, tools, variables, scope)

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
        size = _indented_size(variables) if variables and not tokenizer.sandbox else 0
        if size > _UNLIMITED_VARIABLE_BYTES:
            # Even a trusted template may take long over large variables, as when it indents them.
            tokenizer = replace(tokenizer, sandbox=self.sandbox)
            owner = scope.tenant
        is_long = size > _INLINE_VARIABLE_BYTES
        return await tokenizer.render_chat(messages, scope, owner, variables, is_long=is_long)


async def _pause_if_long(messages: Sequence[Json]) -> None:
    """Let other requests' tokens flow between the passes over a chat."""
    if len(messages) > _MESSAGES_AT_ONCE:
        await asyncio.sleep(0)


def _indented_size(variables: Json) -> int:
    """Measure variables so that depth counts. Those that are too large anyway are not indented."""
    flat = msgspec.json.encode(variables)
    if len(flat) > _UNLIMITED_VARIABLE_BYTES // 4:
        return 4 * len(flat)
    return len(msgspec.json.format(flat, indent=1))
