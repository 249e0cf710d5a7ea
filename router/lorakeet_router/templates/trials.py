"""Renders samples, and finds the least change with which a template shows all of one."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from lorakeet_core.text.chat_template import TemplateRefusal
from lorakeet_core.types import Json
from lorakeet_router.templates.plan import Plan, up_to_mark, with_end_marked
from lorakeet_router.templates.rewrites import rewrites_for
from lorakeet_router.templates.samples import Piece, Sample
from lorakeet_router.templates.style import Style, as_turns

Render = Callable[[Sequence[Json], Sequence[Json] | None, Json], Awaitable[str]]
"""Renders messages with tools and variables."""


@dataclass(frozen=True)
class Outcome:
    text: str | None
    """This is None if the template raised an error."""
    missing: Sequence[Piece]

    def shows(self, field: str, place: int | None = None) -> bool:
        """Say whether the field shows in the message at `place`, or else wherever it is."""
        return not any(p.field == field and place in (None, p.place) for p in self.missing)


async def trial(render: Render, sample: Sample, plan: Plan, *, continues: bool = False) -> Outcome:
    """Render a sample. Only the template's own error is an outcome, since any other may pass."""
    turns = as_turns(sample.messages, plan.style)
    messages, tools = plan.apply(with_end_marked(turns) if continues else turns, sample.tools)
    try:
        text = await render(messages, tools, sample.variables)
    except TemplateRefusal:
        return Outcome(None, sample.missing_from(""))
    prompt = up_to_mark(text) if continues else text
    return Outcome(text, sample.missing_from(prompt or ""))


async def find_plan(
    render: Render, sample: Sample, style: Style, *, continues: bool
) -> Plan | Piece | None:
    """Return a plan, or else what the template leaves out, or None if it only raises errors.

    Rewrites are added until all shows, and then each is taken out again if it was not needed.
    """
    # Many templates drop past reasoning on purpose, and clients cannot know which.
    optional = ("reasoning",) if style.shows_text else ("reasoning", "content")
    lost: Piece | None = None

    async def works(plan: Plan) -> bool:
        nonlocal lost
        outcome = await trial(render, sample, plan, continues=continues)
        if outcome.text is None:
            return False
        lost = next((piece for piece in outcome.missing if piece.field not in optional), None)
        return lost is None

    plan = Plan(style)
    turns = as_turns(sample.messages, style)
    untried = rewrites_for(style)
    while not await works(plan):
        tried = plan.apply(turns, sample.tools)
        while plan.apply(turns, sample.tools) == tried:
            if not untried:
                return lost
            plan = Plan(style, (*plan.rewrites, untried.pop(0)))
    for rewrite in reversed(plan.rewrites[:-1]):
        fewer = Plan(style, tuple(other for other in plan.rewrites if other is not rewrite))
        # One that changes nothing in the sample goes without a trial.
        is_idle = fewer.apply(turns, sample.tools) == plan.apply(turns, sample.tools)
        if is_idle or await works(fewer):
            plan = fewer
    return plan
