"""Checks on a finished prompt, and the errors for what a template leaves out."""

from collections.abc import Sequence

from lorakeet_core.errors import BadRequest
from lorakeet_core.types import Json
from lorakeet_router.templates.plan import up_to_mark
from lorakeet_router.templates.samples import Piece


def continued(text: str, final: Json) -> str:
    """End a prompt where the last message's text ends, if the template kept that text."""
    prompt = up_to_mark(text)
    if prompt is None or _texts(final)[-1] not in prompt:
        raise BadRequest(
            "continue_final_message: the model's chat template changes the last message's text",
            param="continue_final_message",
        )
    return prompt


def require_verbatim(text: str, turns: Sequence[Json], tools: Sequence[Json] | None) -> None:
    """Look for a chat's own texts, since its template takes them and refuses any sample's."""
    if tools and tools[0]["function"]["name"] not in text:
        raise left_out(Piece("tools"), turns)
    start = 0
    for place, turn in enumerate(turns):
        wanted = [("content", part) for part in _texts(turn)]
        wanted += [("tool_calls", call["function"]["name"]) for call in turn.get("tool_calls", ())]
        for field, part in wanted:
            if (start := text.find(part, start)) < 0:
                raise left_out(Piece(field, place), turns)
            start += len(part)


def left_out(piece: Piece, turns: Sequence[Json]) -> BadRequest:
    cause = f"the model's chat template leaves out the {piece.field}"
    if piece.place is None:
        param = "tools" if piece.field == "tools" else "chat_template_kwargs"
        return BadRequest(f"{param}: {cause}", param=param)
    role = turns[piece.place]["role"]
    return BadRequest(f"messages[{piece.place}]: {cause} of this {role} message", param="messages")


def _texts(turn: Json) -> list[str]:
    content = turn["content"] or ""
    return [content.strip()] if isinstance(content, str) else [p["text"].strip() for p in content]
