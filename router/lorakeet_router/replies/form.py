"""Learns how a model writes its reasoning and its tool calls."""

from dataclasses import dataclass

from lorakeet_core.errors import BadRequest
from lorakeet_router.replies.options import ToolSet
from lorakeet_router.replies.parser import CallSyntax, traits_of
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer


@dataclass(frozen=True)
class ReplyForm:
    """How to read the reply to one chat. A completion has none, and is only text."""

    syntax: CallSyntax | None
    tools: ToolSet | None


async def reply_form(
    renderer: ChatRenderer, conversation: Conversation, prompt: str, tools: ToolSet | None
) -> ReplyForm:
    """Return the form of the reply to `prompt`, which is `conversation` as it was rendered."""
    syntax = traits_of(renderer.tokenizer.template or "").syntax
    if tools and syntax is None:
        raise BadRequest("tools: this model's form of calls is not known", param="tools")
    return ReplyForm(syntax, tools)
