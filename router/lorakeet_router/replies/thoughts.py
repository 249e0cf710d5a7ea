"""The tags around a model's thought, and whether a prompt ends inside them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal

from lorakeet_core.types import Json
from lorakeet_router.replies.scanner import TAG
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer

Stage = Literal["start", "thought", "answer"]
"""Where a reply begins: where a thought may yet open, inside one, or past any."""

# A template opens a thought within this many characters of the prompt's end.
_TAIL = 256
_END_OF_CHAT = "lorakeetendofchat"


@dataclass(frozen=True)
class ThoughtTags:
    opener: str
    closer: str
    lead: str = ""
    """This space may come before the opener."""
    gap: str = ""
    """This space comes between the closer and the answer."""


KNOWN_TAGS = (
    ThoughtTags("<think>", "</think>", gap="\n\n"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<|channel>thought", "<channel|>"),
    ThoughtTags("<seed:think>", "</seed:think>"),
)
_LAST_TAG = re.compile(rf"(?:{TAG})\w*\s*\Z")


def tags_in(before: str, between: str, plain_before: str) -> ThoughtTags | None:
    """Learn the tags from what a turn has `before` its thought, and `between` that and its answer.

    `plain_before` is what comes before the answer in a turn that has no thought.
    """
    shared = shared_start(before, plain_before)
    opener = before[len(shared) :].strip()
    words = between.split()
    closer = words[0] if words and re.match(TAG, words[0]) else between.strip()
    if closer and closer in plain_before:  # The template writes an empty thought by itself.
        found = _LAST_TAG.search(before)
        opener = found[0].rstrip() if found else ""
    # Quotes show a template that dumps the message, and has no place for a thought.
    if not all(re.fullmatch(r"""[^"']{2,64}""", tag) for tag in (opener, closer)):
        return None
    ahead = before[: before.rindex(opener)]
    behind = between[between.index(closer) + len(closer) :]
    lead = ahead[len(ahead.rstrip()) :]
    return ThoughtTags(opener, closer, lead[:4], behind[: len(behind) - len(behind.lstrip())][:4])


def without_lead(tags: ThoughtTags, prompt: str) -> ThoughtTags:
    """Drop the space before the opener if a generation prompt writes that itself."""
    return replace(tags, lead="") if prompt[-1:].isspace() else tags


def shared_start(one: str, other: str) -> str:
    """Return what two texts start with, short of any tag in which they part."""
    shared = commonprefix([one, other])  # noqa: RUF071
    return re.sub(r"<[^<>\s]*\Z|\[[^\[\]\s]*\Z", "", shared)


async def stage_of(
    renderer: ChatRenderer, conversation: Conversation, prompt: str, known: Sequence[ThoughtTags]
) -> tuple[Stage, ThoughtTags | None]:
    """Return where the reply to a prompt begins, and the tags of any thought that is open."""
    last = conversation.messages[-1]
    if conversation.continue_final_message:
        return _stage_within(last, prompt, known)
    tail = prompt[-_TAIL:].rstrip()
    for tags in known:
        if tail.endswith(tags.closer) or tags.opener in tail.rpartition(tags.closer)[2]:
            break
    else:
        return "start", None
    said = _text_of(last).rstrip()
    if not tail.endswith((tags.opener, tags.closer)) or said.endswith((tags.opener, tags.closer)):
        # The tag may be a message's, so find what the template itself puts after the last one.
        marked = last | {"content": said + _END_OF_CHAT}
        text = await renderer.render(
            replace(conversation, messages=[*conversation.messages[:-1], marked])
        )
        _, mark, tail = text.rpartition(_END_OF_CHAT)
        tail = tail.rstrip() if mark else ""
    for tags in known:
        if tags.opener in tail.rpartition(tags.closer)[2]:
            return "thought", tags
        if tail.endswith(tags.closer):
            return "answer", None
    return "start", None


def _stage_within(
    message: Json, prompt: str, known: Sequence[ThoughtTags]
) -> tuple[Stage, ThoughtTags | None]:
    """Return how far a message that is to be continued has come."""
    said = _text_of(message).strip()
    written = said or str(message.get("reasoning") or "").strip()
    head = prompt.rstrip().removesuffix(written).rstrip()
    for tags in known:
        is_opened = said.startswith(tags.opener) or head.endswith(tags.opener)
        if is_opened and tags.closer not in said:
            return "thought", tags
    is_past = said or head.endswith(tuple(tags.closer for tags in known))
    return "answer" if is_past else "start", None


def _text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
