"""Writes the grammar of a reply that must be JSON, or whose tool calls must fit their schemas."""

import json
from collections.abc import Mapping

from lorakeet_core.errors import BadSchema, quoted
from lorakeet_core.types import Json
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.options import Constraint

# This allows indentation. With no bound, a confused model writes spaces to the end of its context.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
# Forcing would pick each token of a fixed text for the model, by a tokenizer that it is not given.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"


def grammar_for(
    constraint: Constraint | None, form: ReplyForm | None, tags: Mapping[str, int] | None = None
) -> str | None:
    """Return a Lark grammar, or None if any reply will do. The engine knows `tags` only by id."""
    schema = constraint.value if constraint and isinstance(constraint.value, dict) else None
    if form is None or (tools := form.tools) is None or (syntax := form.syntax) is None:
        if schema is None:
            return None
        return f"{_OPTIONS}\nstart: {_json_rule(schema, 'response_format')}"
    if schema is None and not tools.is_required and not tools.is_strict:
        return None
    rules = [_OPTIONS]
    tags = dict(tags or {})
    opener_token = tags.pop(syntax.opener, None)
    closer_token = tags.pop(syntax.closer, None)
    opener = _literal(syntax.opener)
    opening = _either(syntax.opener, opener_token)
    for number, (name, function) in enumerate(tools.functions.items()):
        head = _literal(f'{{"name": "{name}", "{syntax.arguments_key}": ')
        rules.append(f'tool{number}: {head} {_arguments_rule(name, function)} "}}"')
    rules.append("call: " + " | ".join(f"tool{number}" for number in range(len(tools.functions))))
    if syntax.is_opener_optional:
        more = f" ({_literal(syntax.separator)} call)*"
        rules.append(f"rest: call{more}" if tools.allows_several else "rest: call")
        # Text that starts like a call must be one.
        free = f"/[ \\t\\r\\n]*([^{{ \\t\\r\\n](?s:.*))?/ & ~({_ANY_TEXT} {opener} {_ANY_TEXT})"
        rules += [f"calls: {opening} rest | rest", f"TEXT: {free}"]
    else:
        rules.append(f'body: "\\n" call "\\n" {_either(syntax.closer, closer_token)}')
        more = f" ({_literal(syntax.separator)} {opening} body)*"
        rules.append(f"rest: body{more}" if tools.allows_several else "rest: body")
        free = f"{_ANY_TEXT} & ~({_ANY_TEXT} {opener} {_ANY_TEXT})"
        rules += [f"calls: {opening} rest", f"TEXT: {free}"]
    if tools.is_required:
        rules.append("start: calls")
    elif schema is not None:
        rules += ["start: calls | answer", f"answer: {_json_rule(schema, 'response_format')}"]
    else:
        rules.append(f"lead[lazy]: TEXT {opener}")
        ends = "TEXT | lead rest"
        if opener_token is not None:
            ends += f" | TEXT <[{opener_token}]> rest"
        if tags:  # Text may have other tags, such as <think>.
            ends = f"(TEXT <[{','.join(map(str, tags.values()))}]>)* ({ends})"
        rules.append(f"start: {ends} | rest" if syntax.is_opener_optional else f"start: {ends}")
    return "\n".join(rules)


def _arguments_rule(name: str, function: Json) -> str:
    schema = function.get("parameters") or {"additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise BadSchema(f"the parameters of {quoted(name)} should be of type object", param="tools")
    return _json_rule(schema | {"type": "object"}, "tools", lenient=not function.get("strict"))


def _json_rule(schema: Json, param: str, *, lenient: bool = False) -> str:
    """Return the rule for a schema. If `lenient`, keywords that cannot be enforced are ignored."""
    options = {"whitespace_pattern": WHITESPACE, "lenient": lenient}
    try:
        return "%json " + json.dumps(schema | {"x-guidance": options}, allow_nan=False)
    except ValueError:
        raise BadSchema("the schema has a number that is too large", param=param) from None


def _either(text: str, token: int | None) -> str:
    return _literal(text) if token is None else f"({_literal(text)} | <[{token}]>)"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
