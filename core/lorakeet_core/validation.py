"""The base of the schemas that users write, and their errors in plain words."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from lorakeet_core.errors import quoted

_MOST_FAULTS_SHOWN = 3

T = TypeVar("T")
_validators: dict[type, TypeAdapter[Any]] = {}


class Schema(BaseModel):
    """A schema with camelCase keys and snake_case attributes. An unknown key is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                hint = did_you_mean(key, known) or f"known here: {', '.join(known)}"
                raise ValueError(f"unknown key {quoted(key)} ({hint})")
        # As in Kubernetes, a key left empty takes its default.
        return {key: value for key, value in data.items() if value is not None}


def validator(kind: type[T]) -> TypeAdapter[T]:
    """Return pydantic's reader and writer for a type. Building one is slow, so they are kept."""
    if kind not in _validators:
        _validators[kind] = TypeAdapter(kind)
    return _validators[kind]


def did_you_mean(key: object, known: Iterable[str]) -> str | None:
    nearest = difflib.get_close_matches(str(key)[:100], known, n=1, cutoff=0.65)
    return f"did you mean {nearest[0]!r}?" if nearest else None


def explain(error: ValidationError) -> str:
    """Return one line that names the faulty fields, and says what is wrong with each."""
    faults = []
    for fault in error.errors(include_input=False, include_url=False)[:_MOST_FAULTS_SHOWN]:
        where = ".".join(str(part)[:80] for part in fault["loc"])
        what = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "model_type":
            what = "should be a mapping"
        elif fault["type"] == "string_pattern_mismatch" and fault["loc"][-1:] == ("uri",):
            what = "should be one line, with no control character"
        elif fault["type"] == "list_type":
            what = "should be a list, such as [one, two]"
        faults.append(f"{where}: {what}" if where else what)
    return "; ".join(faults)
