"""Works out how the reply to one chat is written: its reasoning and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.errors import BadRequest
from lorakeet_router.replies import harmony
from lorakeet_router.replies.calls.layout import CallLayout
from lorakeet_router.replies.options import ToolSet
from lorakeet_router.replies.thoughts import Stage, ThoughtTags, stage_of
from lorakeet_router.replies.trials import CallForm, Thinking, call_form_of, thinking_of
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class ReplyForm:
    """How to read the reply to one chat. A completion has none, and is only text."""

    tokenizer: Tokenizer
    thinking: Thinking
    stage: Stage
    thought: ThoughtTags | None
    """The tags of the thought that is open, or of one that may come before a bound answer."""
    is_continued: bool
    calls: CallForm | None
    tools: ToolSet | None

    def thoughts(self, is_answer_free: bool) -> Sequence[ThoughtTags]:
        """Return the tags of each thought that the reply may begin with, or begins within."""
        if self.stage != "start" or not is_answer_free:
            return [self.thought] if self.thought else []
        if isinstance(self.calls, CallLayout) and self.calls.bare_start == "[":
            # A grammar that allowed `[THINK]` would rule out a call that starts with `[T`.
            known = self.thinking.known
            return [tags for tags in known if tags.opener[0] != "[" or tags == self.thinking.own]
        return self.thinking.known


async def reply_form(
    renderer: ChatRenderer, conversation: Conversation, prompt: str, tools: ToolSet | None
) -> ReplyForm:
    """Return the form of the reply to `prompt`, which is `conversation` as it was rendered."""
    thinking = await thinking_of(renderer)
    calls = await call_form_of(renderer) if tools else None
    if tools and calls is None:
        message = "tools: this model's chat template writes calls in a form that cannot be read"
        raise BadRequest(message, param="tools")
    stage, thought = await stage_of(renderer, conversation, prompt, thinking.known)
    if thinking.is_harmony and stage != "thought":
        is_in_message = conversation.continue_final_message or prompt.endswith(harmony.MESSAGE)
        stage = "answer" if is_in_message else "start"
    if stage == "start" and thinking.own and not _turns_thinking_off(conversation):
        thought = thinking.own
    is_continued = conversation.continue_final_message
    if stage == "answer" and not (is_continued or thinking.is_harmony):
        stage = "start"  # The template has closed an empty thought, but the model may open another.
    return ReplyForm(renderer.tokenizer, thinking, stage, thought, is_continued, calls, tools)


def _turns_thinking_off(conversation: Conversation) -> bool:
    """Return whether the client asks for no thought, which not every prompt's end shows."""
    variables = conversation.variables or {}
    switch = variables.get("enable_thinking", variables.get("thinking"))
    return switch is False or (switch is None and conversation.reasoning_effort == "none")
