"""Writes the grammar of a reply that must be JSON, or whose tool calls must fit their schemas."""

import json
from collections.abc import Mapping

from lorakeet_core.errors import BadSchema, quoted
from lorakeet_core.types import Json
from lorakeet_router.tools.parser import Offer

# Enough to indent. With no bound, a model that is lost writes spaces to the end of its context.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
# Forcing would pick each token of a fixed text for the model, by a tokenizer that it is not given.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"


def grammar_for(
    schema: Json | None, offer: Offer | None, tags: Mapping[str, int] | None = None
) -> str | None:
    """None if the reply is free. `tags` are the tokens that the engine knows only by their ids."""
    if offer is None:
        return (
            None
            if schema is None
            else f"{_OPTIONS}\nstart: {_json_rule(schema, 'response_format')}"
        )
    if schema is None and not offer.is_required and not offer.is_strict:
        return None
    dialect = offer.dialect
    rules = [_OPTIONS]
    tags = dict(tags or {})
    opener_token = tags.pop(dialect.opener, None)
    closer_token = tags.pop(dialect.closer, None)
    opener = _literal(dialect.opener)
    opening = _either(dialect.opener, opener_token)
    for number, (name, function) in enumerate(offer.functions.items()):
        head = _literal(f'{{"name": "{name}", "{dialect.arguments_key}": ')
        rules.append(f'tool{number}: {head} {_arguments_rule(name, function)} "}}"')
    rules.append("call: " + " | ".join(f"tool{number}" for number in range(len(offer.functions))))
    if dialect.is_opener_optional:
        more = f" ({_literal(dialect.separator)} call)*"
        rules.append("rest: call" + more * offer.allows_several)
        # Text that starts like a call must be one.
        free = f"/[ \\t\\r\\n]*([^{{ \\t\\r\\n](?s:.*))?/ & ~({_ANY_TEXT} {opener} {_ANY_TEXT})"
        rules += [f"calls: {opening} rest | rest", f"TEXT: {free}"]
    else:
        rules.append(f'body: "\\n" call "\\n" {_either(dialect.closer, closer_token)}')
        more = f" ({_literal(dialect.separator)} {opening} body)*"
        rules.append("rest: body" + more * offer.allows_several)
        rules += [
            f"calls: {opening} rest",
            f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {opener} {_ANY_TEXT})",
        ]
    if offer.is_required:
        rules.append("start: calls")
    elif schema is not None:
        rules += ["start: calls | answer", f"answer: {_json_rule(schema, 'response_format')}"]
    else:
        rules.append(f"lead[lazy]: TEXT {opener}")
        ends = "TEXT | lead rest" + f" | TEXT <[{opener_token}]> rest" * (opener_token is not None)
        if tags:  # Such as <think>.
            ends = f"(TEXT <[{','.join(map(str, tags.values()))}]>)* ({ends})"
        rules.append(f"start: {ends}" + " | rest" * dialect.is_opener_optional)
    return "\n".join(rules)


def _arguments_rule(name: str, function: Json) -> str:
    schema = function.get("parameters") or {"additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise BadSchema(f"the parameters of {quoted(name)} should be of type object", param="tools")
    return _json_rule(schema | {"type": "object"}, "tools", lenient=not function.get("strict"))


def _json_rule(schema: Json, param: str, *, lenient: bool = False) -> str:
    """`lenient` passes over the keywords that cannot be enforced."""
    options = {"whitespace_pattern": WHITESPACE, "lenient": lenient}
    try:
        return "%json " + json.dumps(schema | {"x-guidance": options}, allow_nan=False)
    except ValueError:
        raise BadSchema("the schema has a number that is too large", param=param) from None


def _either(text: str, token: int | None) -> str:
    return _literal(text) if token is None else f"({_literal(text)} | <[{token}]>)"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
