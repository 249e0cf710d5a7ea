"""A chat as every API hands it to a template."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.errors import BadRequest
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

    def template_variables(self) -> Json:
        """Return what the template gets besides the messages, tools and special tokens."""
        variables = dict(self.variables) if self.variables else {}
        if variables and not _are_documents(variables.get("documents")):
            raise BadRequest(
                "chat_template_kwargs: documents should be a list of objects",
                param="chat_template_kwargs",
            )
        if self.continue_final_message or not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            # As in vLLM, this reaches the templates that only switch thinking on and off.
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables


def _are_documents(value: object) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(d, dict) for d in value))
