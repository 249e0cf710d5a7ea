"""Writes the grammar of a reply whose answer or tool calls must have a shape. A thought is free."""

from collections.abc import Mapping

from lorakeet_core.errors import BadSchema
from lorakeet_core.text.client_grammar import CLIENT_RULE, with_client_grammar
from lorakeet_router.replies import harmony
from lorakeet_router.replies.calls.json_bodies import JsonBody
from lorakeet_router.replies.calls.layout import CallLayout
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.lark import ANY_SPACE, Lark, dumped, json_options, literal, regex
from lorakeet_router.replies.options import Constraint, ToolSet
from lorakeet_router.replies.scanner import words_of

_ANSWER_RULE = "answer"


def grammar_for(
    constraint: Constraint | None, form: ReplyForm | None, tags: Mapping[str, int] | None = None
) -> str | None:
    """Return a Lark grammar, or None if any reply will do. The engine knows `tags` only by id."""
    tools = form.tools if form else None
    if tools and tools.is_required:
        constraint = None
    elif constraint is None and not (tools and tools.is_strict):
        return None
    lark = _new_lark(form, tags or {})
    answer = lark.rule(_constraint_rule(lark, constraint), _ANSWER_RULE) if constraint else ""
    text = lark.text(_reply_rule(lark, form, answer) if form else answer)
    if constraint and constraint.kind == "grammar":
        return with_client_grammar(text, str(constraint.value))
    return text


def binds_answer(lark: str) -> bool:
    """Return whether a grammar from `grammar_for` has a constraint on the answer."""
    return f"\n{_ANSWER_RULE}" in lark


def _new_lark(form: ReplyForm | None, tags: Mapping[str, int]) -> Lark:
    if form is None:
        return Lark({}, (), ())
    vocabulary = form.tokenizer.vocabulary
    free = list(tags.values())
    if isinstance(layout := form.calls, CallLayout):  # A thought may mention a call.
        words = [*layout.openers, *words_of(layout.after)]
        ids = [vocabulary.added[word] for word in words if word in vocabulary.added]
        free += vocabulary.special_tokens.intersection(ids)
    return Lark(vocabulary.added, form.tokenizer.stop_tokens, free)


def _constraint_rule(lark: Lark, constraint: Constraint) -> str:
    value = constraint.value
    if isinstance(value, dict):
        return "%json " + dumped(value | json_options(lenient=False), constraint.param)
    if constraint.kind == "choice":
        return lark.choice(value)
    if constraint.kind == "grammar":
        return CLIENT_RULE
    try:
        return regex(str(value))
    except ValueError as error:
        raise BadSchema(str(error), param=constraint.param) from None


def _reply_rule(lark: Lark, form: ReplyForm, answer: str) -> str:
    """Return the expression for a chat's reply. `answer` is empty if it has no constraint."""
    tools = form.tools
    is_free = not answer and not (tools and tools.is_required)
    calls = ""
    if tools and isinstance(form.calls, CallLayout):
        answer = _answer_or_calls(lark, form, form.calls, tools, answer)
    elif tools:
        rules = [lark.rule(harmony.call_rule(lark, *each)) for each in tools.functions.items()]
        calls = " | ".join(rules)
        if is_free:
            answer = lark.free_text({})
    if form.thinking.is_harmony:
        return harmony.reply_rule(lark, form.stage, answer, calls, is_free)
    thoughts = []
    for tags in form.thoughts(is_free):
        lead = ANY_SPACE if is_free else tags.lead and literal(tags.lead)
        opener = lark.opening(tags.opener, lead) if form.stage == "start" else ""
        thoughts.append(f"{opener} {lark.text_until(tags.closer)} {lark.spell(tags.gap)}")
    if not thoughts:
        return answer
    return f"({' | '.join(thoughts)}){'?' if form.stage == 'start' else ''} {answer}"


def _answer_or_calls(
    lark: Lark, form: ReplyForm, layout: CallLayout, tools: ToolSet, answer: str
) -> str:
    body = layout.body
    if answer and isinstance(body, JsonBody) and body.may_be_answer:
        rules = [body.rule_beside_json(*each) for each in tools.functions.items()]
    else:
        rules = [body.rule(lark, *each) for each in tools.functions.items()]
    call = lark.rule(" | ".join(map(lark.rule, rules)))
    more = f"({lark.spell(layout.between)} {call})*" if tools.allows_several else ""
    before = layout.before if layout.is_bare else layout.before.removeprefix(layout.openers[0])
    rest = lark.rule(f"{lark.spell(before)} {call} {more} {lark.spell(layout.after)}")
    starts = [rest] if layout.is_bare else []
    if answer or tools.is_required:
        added = form.tokenizer.vocabulary.added
        openers = [opener for opener in layout.openers if opener in added or not layout.is_bare]
        starts += [f"{lark.opening(opener)} {rest}" for opener in openers]
        return lark.rule(" | ".join(filter(None, [*starts, answer])))
    text = lark.free_text(
        dict.fromkeys(layout.openers, rest),
        banned=[tags.opener for tags in form.thoughts(is_answer_free=True)],
        bad_start=layout.bare_start,
    )
    return lark.rule(" | ".join([*starts, text]))
