"""What every dialect's chats have: messages in the one shape that templates get, and variables."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import field_validator

from lorakeet_core.errors import BadRequest
from lorakeet_core.text.chat_template import RESERVED_VARIABLES
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.fields import SMALL, Body
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.style import text_of

MAX_MESSAGES = 10_000
MAX_PAST_CALLS = 10_000
MAX_ARGUMENT_VALUES = 200_000
# transformers takes these beside a template's variables, so clients send them in either place.
_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool, "reasoning_effort": str}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatFields(Body):
    chat_template_kwargs: Annotated[dict[str, Any], SMALL] | None = None

    @abstractmethod
    def conversation(self) -> Conversation: ...

    def opening(self) -> Iterator[tuple[str, str]]:
        """Yield the messages up to the first user turn, which all of a chat's requests share."""
        for message in self.conversation().messages:
            yield message["role"], text_of(message["content"])
            if message["role"] == "user":
                return

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if taken := (variables.keys() & RESERVED_VARIABLES) - _OPTIONS.keys():
            raise ValueError(f"{min(taken)} cannot be set here")
        for name, kind in _OPTIONS.items():
            if not isinstance(variables.get(name), kind | None):
                raise ValueError(f"{name} should be a {'boolean' if kind is bool else 'string'}")
        return variables

    def _conversation(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, **given: Any
    ) -> Conversation:
        """Return the conversation. `given` has options and variables from the dialect's fields."""
        variables = {name: value for name, value in given.items() if value is not None}
        for name, value in (self.chat_template_kwargs or {}).items():
            if value is None and (name in _OPTIONS or name in variables):
                continue
            if variables.setdefault(name, value) != value:
                param = "chat_template_kwargs"
                raise BadRequest(f"{param}: another field gives {name} otherwise", param=param)
        continues = variables.pop("continue_final_message", False)
        opens_turn = variables.pop("add_generation_prompt", not continues)
        if continues and opens_turn:
            param = "continue_final_message"
            raise BadRequest(f"{param}: add_generation_prompt must be false with it", param=param)
        effort = variables.pop("reasoning_effort", None)
        return Conversation(messages, tools or None, variables, opens_turn, continues, effort)


def content_of(texts: Sequence[str]) -> str | list[Json]:
    """Return a message's content. Several texts stay apart, for a template that takes parts."""
    if len(texts) < 2:
        return texts[0] if texts else ""
    return [{"type": "text", "text": text} for text in texts]


def limit_past_calls(messages: list[Json]) -> list[Json]:
    """Limit past calls' arguments: they are JSON in a string, which the body's limits skip."""
    calls = [call for each in messages if "tool_calls" in each for call in each["tool_calls"]]
    if len(calls) > MAX_PAST_CALLS:
        raise ValueError(f"they have over {MAX_PAST_CALLS} tool calls")
    arguments = "".join([call["function"]["arguments"] for call in calls])
    if sum(map(arguments.count, ",[{")) + len(calls) > MAX_ARGUMENT_VALUES:
        raise ValueError(f"their tool calls have over {MAX_ARGUMENT_VALUES} values")
    return messages


def refuse_chat_keys(message: Any) -> Any:
    """Refuse a chat completion's calls and reasoning in a dialect that would drop them."""
    for key in ("tool_calls", "function_call", "reasoning", "reasoning_content"):
        if isinstance(message, dict) and message.get(key):
            raise ValueError(f"a message has {key!r} only in a chat completion")
    return message


class Turns:
    """Gathers messages from a dialect that lists a turn's thoughts, texts and calls one by one."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._role = ""
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        self._speak(role)
        self._texts.append(text)

    def add_thought(self, text: str) -> None:
        self._speak("assistant")
        self._thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._speak("assistant")
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, texts: Sequence[str]) -> None:
        self.end_turn()
        result = {"role": "tool", "content": content_of(texts), "tool_call_id": call_id}
        self._messages.append(result)

    def end_turn(self) -> None:
        if not self._role:
            return
        message: Json = {"role": self._role, "content": content_of(self._texts)}
        if self._thoughts:
            if reasoning := "\n".join(filter(None, self._thoughts)):
                message["reasoning"] = reasoning
            self._thoughts = []
        if self._calls:
            message["tool_calls"] = self._calls
            self._calls = []
        self._messages.append(message)
        self._role = ""
        self._texts = []

    def finish(self) -> list[Json]:
        self.end_turn()
        if not 0 < len(self._messages) <= MAX_MESSAGES:
            raise ValueError(f"should make from 1 to {MAX_MESSAGES} messages")
        return limit_past_calls(self._messages)

    def _speak(self, role: str) -> None:
        if role != self._role:
            self.end_turn()
            self._role = role
