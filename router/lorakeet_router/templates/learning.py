"""Learns a template's style from what it makes of samples."""

from dataclasses import replace
from itertools import product

from lorakeet_router.templates.in_words import calls_in_words
from lorakeet_router.templates.plan import Plan
from lorakeet_router.templates.samples import ARGUMENT, FUNCTION, Piece, Sample
from lorakeet_router.templates.style import THINKING_PART, Content, Style
from lorakeet_router.templates.trials import Outcome, Render, trial

LONG_CHAT = "ua" * 32 + "u"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_PLACES = (None, THINKING_PART, "thought", "tool_plan")


async def learn_plain_style(render: Render) -> Style:
    """Learn what a plain chat needs. For most templates that takes one trial."""
    if not (await _try(render, "s" + LONG_CHAT, Style())).missing:
        return Style()
    raises_always = True
    for opening, form in product(("", "s"), Content):
        style = _with_form(Style(opening=opening), form, *_ROLES)
        outcome = await _try(render, opening + "u", style)
        raises_always &= outcome.text is None
        if outcome.shows("content", len(opening)):
            break
    else:
        return Style(shows_text=raises_always)
    style = await _learn_content(render, "su", 0, style, "system", "developer") or style
    shape = opening + "uau"
    style = await _learn_content(render, shape, len(opening) + 1, style, "assistant") or style
    outcome = await _try(render, opening + LONG_CHAT, style)
    return replace(style, keeps_history=outcome.text is None or not outcome.missing)


async def learn_whole_style(render: Render, style: Style) -> Style:
    """Add to a plain chat's style what tools, reasoning and the developer's role need."""
    with_tools = await _try(render, style.opening + "u", style, has_tools=True)
    style = replace(
        style,
        knows_developer=await _knows_developer(render, style),
        shows_tools=with_tools.shows("tools"),
    )
    style = await _learn_results(render, await _learn_calls(render, style))
    return await _learn_reasoning(render, style)


async def _try(render: Render, shape: str, style: Style, *, has_tools: bool = False) -> Outcome:
    # A template that drops calls may still show the results that follow them.
    plan = Plan(style, () if style.shows_calls else (calls_in_words,))
    return await trial(render, Sample(shape, style, has_tools=has_tools), plan)


def _with_form(style: Style, form: Content, *roles: str) -> Style:
    forms = {**style.content, **dict.fromkeys(roles, form)}
    return replace(style, content={r: f for r, f in forms.items() if f is not Content.TEXT})


async def _learn_content(
    render: Render, shape: str, place: int, style: Style, *roles: str
) -> Style | None:
    for form in Content:
        tried = _with_form(style, form, *roles)
        if (await _try(render, shape, tried, has_tools="t" in shape)).shows("content", place):
            return tried
    return None


async def _knows_developer(render: Render, style: Style) -> bool:
    """A template that prints any role's name does not know this one, nor does its model."""
    texts = []
    for role in ("developer", "bystander"):
        sample = Sample("du", style)
        sample.messages[0]["role"] = role
        tried = _with_form(style, style.content.get("developer", Content.TEXT), role)
        outcome = await trial(render, sample, Plan(replace(tried, knows_developer=True)))
        text = (outcome.text or "").lower() if outcome.shows("content", 0) else ""
        texts.append(text.replace("bystander", "developer"))
    return texts[0] not in ("", texts[1])


async def _learn_calls(render: Render, style: Style) -> Style:
    """Short ids and results' names do no harm, so they stay on until the rest is known."""
    careful = replace(style, needs_short_ids=True, needs_result_names=True)
    for ending, is_null in product(("uct", "uc"), (False, True)):
        shape = style.opening + ending
        found = None
        for parses in (True, False):
            tried = replace(careful, parses_arguments=parses, calls_need_null_content=is_null)
            outcome = await _try(render, shape, tried, has_tools=True)
            if outcome.shows("tool_calls"):
                found = tried
                # A template that prints an object as Python does was written for a string.
                if f"{{'{ARGUMENT}': '" not in (outcome.text or ""):
                    break
        if found:
            any_ids = replace(found, needs_short_ids=False)
            outcome = await _try(render, shape, any_ids, has_tools=True)
            return any_ids if outcome.shows("tool_calls") else found
    return replace(style, shows_calls=False, needs_result_names=True)


async def _learn_results(render: Render, style: Style) -> Style:
    shape = style.opening + "uct"
    named = await _learn_content(render, shape, len(shape) - 1, style, "tool")
    if named is None:
        return replace(style, shows_results=False, needs_result_names=False)
    nameless = replace(named, needs_result_names=False)
    with_name = await _try(render, shape, named, has_tools=True)
    without = await _try(render, shape, nameless, has_tools=True)
    if not without.shows("content", len(shape) - 1):
        return named
    # The name is also needed if the template leaves a gap where it would be.
    full, bare = (outcome.text or "" for outcome in (with_name, without))
    has_gap = full != bare and full.replace(FUNCTION, "") == bare.replace(FUNCTION, "")
    return named if has_gap else nameless


async def _learn_reasoning(render: Render, style: Style) -> Style:
    """Templates show reasoning only in some places, most often since the last user's message."""
    has_tools = style.shows_calls and style.shows_results
    shape = style.opening + ("uAuCtA" if has_tools else "uAuA")
    thoughts = {Piece("reasoning", place) for place, kind in enumerate(shape) if kind.isupper()}
    for place in _REASONING_PLACES:
        tried = replace(style, reasoning_place=place)
        variables = {"add_generation_prompt": False}
        sample = Sample(shape, tried, has_tools=has_tools, variables=variables)
        outcome = await trial(render, sample, Plan(tried))
        # A template that expects a text prints a list of parts as it is.
        is_dumped = any(f"{q}thinking{q}:" in (outcome.text or "") for q in "'\"")
        if thoughts - set(outcome.missing) and not (place == THINKING_PART and is_dumped):
            return tried
    return style
