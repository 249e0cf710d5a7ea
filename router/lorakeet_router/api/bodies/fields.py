"""The base classes of request bodies. A field that can change the output is applied or refused."""

import functools
import json
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, from_json

from lorakeet_core.errors import BadRequest, quoted
from lorakeet_core.quantities import format_size
from lorakeet_core.validation import did_you_mean, explain

MAX_SCHEMA_BYTES = 1024**2
NO_EFFECT = (
    *("metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "store", "user"),
)
# Clients often send these values, which ask for nothing, even where the field is not supported.
_NEUTRAL_VALUES: dict[str, object] = {
    "add_special_tokens": False,
    "annotations": [],
    "background": False,
    "bad_words": [],
    "best_of": 1,
    "continue_final_message": False,
    "defer_loading": False,
    "disable_additional_properties": False,
    "disable_any_whitespace": False,
    "echo": False,
    "frequency_penalty": 0,
    "functions": [],
    "include_obfuscation": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logit_bias": {},
    "logprobs": False,
    "min_p": 0,
    "min_tokens": 0,
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "priority": 0,
    "refusal": "",
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
    "top_logprobs": 0,
    "use_beam_search": False,
    "verbosity": "medium",
}
_AMENDED_TYPES = frozenset({type(None), float})
NO_STATE = "Lorakeet stores no replies, so send the whole conversation as input"
_INSTEAD = {
    "guided_json": "use response_format",
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_regex"), "use structured_outputs"),
    **dict.fromkeys(("conversation", "previous_response_id"), NO_STATE),
}


class Fields(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    ignored: ClassVar[tuple[str, ...]] = NO_EFFECT

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls._names()
        if known.issuperset(data) and _AMENDED_TYPES.isdisjoint(map(type, data.values())):
            return data
        for key, value in data.items():
            if key not in known and value is not None and not _is_neutral(key, value):
                context = {"key": key[:100], "refusal": cls._refusal(key)}
                raise PydanticCustomError("unsupported", "{refusal}", context)
        # Some encoders write every number as a float, as in `n: 1.0`.
        return {
            key: int(value) if type(value) is float and _is_neutral(key, value) else value
            for key, value in data.items()
            if value is not None
        }

    @classmethod
    @functools.cache
    def _names(cls) -> frozenset[str]:
        return frozenset((*(f.alias or name for name, f in cls.model_fields.items()), *cls.ignored))

    @classmethod
    def _refusal(cls, key: str) -> str:
        if key in _NEUTRAL_VALUES:
            return f"{key!r} is supported here only as {json.dumps(_NEUTRAL_VALUES[key])}"
        hint = _INSTEAD.get(key) or did_you_mean(key, cls._names())
        return f"{quoted(key)} is not supported" + (f" ({hint})" if hint else "")

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler, /
    ) -> JsonSchemaValue:
        """Add to the schema what `_refuse_unsupported` accepts: nulls, and fields of no effect."""
        schema = handler.resolve_ref_schema(handler(core_schema))
        properties = schema["properties"]
        null = {"type": "null"}
        for name in properties.keys() - schema.get("required", ()):
            if null not in (own := properties[name]).get("anyOf", ()):
                notes = {k: own.pop(k) for k in ("title", "description", "default") if k in own}
                properties[name] = notes | {"anyOf": [*own.get("anyOf", [own]), null]}
        if issubclass(cls, Body):
            for name, value in _NEUTRAL_VALUES.items():
                neutral = {"enum": [value, None], "description": "Not supported."}
                properties.setdefault(name, neutral)
        for name in cls.ignored:
            if issubclass(cls, Body) or name not in NO_EFFECT:
                properties.setdefault(name, {"description": "It has no effect."})
        schema["additionalProperties"] = null
        return schema


class Body(Fields):
    """A whole request."""

    model: str
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    @abstractmethod
    def opening(self) -> Iterator[tuple[str, str]]:
        """Yield the labelled texts that decide the side of an adapter's canary."""


def _is_neutral(key: str, value: object) -> bool:
    neutral = _NEUTRAL_VALUES.get(key)
    # `logprobs: 0` asks for the chosen token's log-probability, though in Python it equals False.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], data: bytes) -> B:
    try:
        # This parser bounds nesting, and refuses lone surrogates.
        content = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        hint = " (is half a surrogate pair missing?)" if "hex escape" in str(error) else ""
        raise BadRequest(f"the body is not valid JSON: {error}{hint}") from None
    if not isinstance(content, dict):
        raise BadRequest("the body should be a JSON object")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        param = fault["loc"][0] if fault["loc"] else fault.get("ctx", {}).get("key")
        raise BadRequest(explain(error), param=str(param) if param else None) from None


def refusal(key: str, cause: str) -> PydanticCustomError:
    """Return the error for fields that conflict. `key` is the one that the client should change."""
    return PydanticCustomError("conflict", "{key}: {cause}", {"key": key, "cause": cause})


def _small(value: Any) -> Any:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"should be at most {format_size(MAX_SCHEMA_BYTES)} of JSON")
    return value


SMALL = AfterValidator(_small)


def by_type(param: str, *supported: str, default: str | None = None) -> Discriminator:
    """Tell the members of a union by their `type`, and refuse any other type by its name."""

    def type_of(value: Any) -> str | None:
        if not isinstance(value, dict):
            return None
        if (kind := value.get("type") or default) not in supported:
            cause = NO_STATE if kind == "item_reference" else f"use {' or '.join(supported)}"
            message = f"{param}: the type {quoted(kind)} is not supported ({cause})"
            raise BadRequest(message, param=param)
        return kind

    return Discriminator(
        type_of, custom_error_type="not_object", custom_error_message="should be an object"
    )


TEXT_OR_LIST = Discriminator(lambda value: "text" if isinstance(value, str) else "list")
"""With this, an error tells only of the member that the client meant."""
