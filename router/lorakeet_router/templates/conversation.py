"""A chat as every API hands it to a template."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.types import Json


@dataclass(slots=True)
class Conversation:
    messages: Sequence[Json]
    """These have the shape of OpenAI's chat messages, and any further keys that the client sent.

    `content` is a text, or a list of `{"type": "text", "text": ...}`. Past reasoning is under
    `reasoning`, whatever the client called it. A past call's `arguments` are JSON in a string.
    """
    tools: Sequence[Json] | None = None
    variables: Json | None = None
    """The client's `chat_template_kwargs`, without the three that are fields here."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
