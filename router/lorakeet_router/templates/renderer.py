"""Renders a conversation with a model's chat template."""

from dataclasses import dataclass, replace

from pydantic_core import to_json

from lorakeet_core.errors import BadRequest
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.messages import (
    adapt_messages,
    is_plain,
    knows_tools,
    with_default_keys,
)
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer

_INLINE_VARIABLE_BYTES = 4096


@dataclass(slots=True)
class ChatRenderer:
    """Renders for one caller. Time in the sandbox counts against the namespace `owner`."""

    tokenizer: Tokenizer
    scope: PromptScope
    sandbox: TemplateSandbox
    owner: str

    async def render(self, conversation: Conversation) -> str:
        tokenizer = self.tokenizer
        owner = self.owner
        messages = conversation.messages
        tools = conversation.tools
        variables = dict(conversation.variables or ())
        if tokenizer.template and (tools or not is_plain(messages)):
            messages = adapt_messages(messages, tools or (), tokenizer.template)
            if tools and knows_tools(tokenizer.template):
                variables["tools"] = tools
        size = len(to_json(variables)) if variables else 0
        if not conversation.add_generation_prompt:
            variables["add_generation_prompt"] = False
        if size > _INLINE_VARIABLE_BYTES and not tokenizer.sandbox:
            # Even a trusted template may take long over large variables, as when it indents them.
            tokenizer = replace(tokenizer, sandbox=self.sandbox)
            owner = self.scope.tenant
        try:
            return await tokenizer.render_chat(messages, self.scope, owner, variables)
        except BadRequest:
            given = variables.get("tools", [])
            variables["tools"] = with_default_keys(given)
            if variables["tools"] == given:
                raise
        return await tokenizer.render_chat(messages, self.scope, owner, variables)
