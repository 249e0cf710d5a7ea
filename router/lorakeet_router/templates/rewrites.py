"""Ways to rearrange a chat whose template would refuse it, or leave some of it out."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from lorakeet_core.types import Json
from lorakeet_router.templates.in_words import all_in_words, calls_in_words, results_in_words
from lorakeet_router.templates.style import Style, text_of

Rewrite = Callable[[Sequence[Json]], Iterable[Json]]
_SYSTEM_ROLES = ("system", "developer")


def rewrites_for(style: Style) -> list[Rewrite]:
    """List the rewrites that may help, in the order in which they are tried and applied."""
    in_words: list[Rewrite] = [all_in_words]
    if style.shows_tools:
        # A model that has its own form of calls must not see another in its history.
        in_words = [] if style.shows_calls else [calls_in_words]
        in_words += [] if style.shows_results else [results_in_words]
    return [
        *in_words,
        _one_system_turn,
        _one_question_at_a_time,
        _answer_after_results,
        _one_call_a_turn,
        _text_before_calls,
        _one_answer_a_question,
        _system_in_user_turn,
        _without_reasoning,
    ]


def _one_system_turn(turns: Sequence[Json]) -> Iterator[Json]:
    if system := [turn for turn in turns if turn["role"] in _SYSTEM_ROLES]:
        yield _joined(system) | {"role": system[0]["role"]}
    yield from (turn for turn in turns if turn["role"] not in _SYSTEM_ROLES)


def _one_question_at_a_time(turns: Sequence[Json]) -> Iterator[Json]:
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        yield from [_joined(run)] if role == "user" else run


def _answer_after_results(turns: Sequence[Json]) -> Iterator[Json]:
    """Put in an empty answer where a user spoke before the assistant could give one."""
    is_answered = True
    for turn in turns:
        if turn["role"] == "user" and not is_answered:
            yield {"role": "assistant", "content": ""}
        is_answered = _is_answer(turn) or (is_answered and turn["role"] != "user")
        yield turn


def _one_call_a_turn(turns: Sequence[Json]) -> Iterator[Json]:
    """Give each call a turn, followed by its result, since such templates show no ids."""
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str | None, deque[Json]] = defaultdict(deque)
        while index < len(turns) and turns[index]["role"] == "tool":
            results[turns[index].get("tool_call_id")].append(turns[index])
            index += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = _without(turn, "reasoning") | {"content": ""}
            if own := results[call.get("id")] or results[None]:
                yield own.popleft()
        yield from (result for left in results.values() for result in left)


def _text_before_calls(turns: Sequence[Json]) -> Iterator[Json]:
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            yield _without(turn, "tool_calls", "reasoning")
            yield turn | {"content": ""}
        else:
            yield turn


def _one_answer_a_question(turns: Sequence[Json]) -> Iterator[Json]:
    """Move an assistant's texts into its last one before the next user's turn."""
    for _, group in groupby(turns, lambda turn: turn["role"] == "user"):
        run = list(group)
        answers = list(filter(_is_answer, run))
        for turn in run:
            if not _is_answer(turn):
                yield turn
            elif turn is answers[-1]:
                yield _joined(answers)


def _system_in_user_turn(turns: Sequence[Json]) -> Sequence[Json]:
    if turns[0]["role"] not in _SYSTEM_ROLES:
        return turns
    count = 2 if len(turns) > 1 and turns[1]["role"] == "user" else 1
    return [_joined(turns[:count]) | {"role": "user"}, *turns[count:]]


def _without_reasoning(turns: Sequence[Json]) -> Iterator[Json]:
    return (_without(turn, "reasoning") for turn in turns)


def _is_answer(turn: Json) -> bool:
    return turn["role"] == "assistant" and "tool_calls" not in turn


def _joined(turns: Sequence[Json]) -> Json:
    if len(turns) == 1:
        return turns[0]
    texts = filter(None, (text_of(turn["content"]) for turn in turns))
    keys = {key: value for turn in turns for key, value in turn.items()}
    return keys | {"content": "\n\n".join(texts)}


def _without(turn: Json, *keys: str) -> Json:
    return {key: value for key, value in turn.items() if key not in keys}
