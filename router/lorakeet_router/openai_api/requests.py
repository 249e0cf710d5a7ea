"""Request bodies. A field that could change the output is applied, or refused by name."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from lorakeet_core.errors import BadRequest, quoted
from lorakeet_core.schema import did_you_mean, explain

MAX_MESSAGES = 10_000

_NO_EFFECT = {"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
# Not supported, but clients often send these values, which ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "include_obfuscation": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none",),
    "tools": ([],),
    "top_logprobs": (0,),
}


def _asks_for_nothing(key: str, value: object) -> bool:
    # `logprobs: 0` asks for the chosen token's, though in Python it equals False.
    same_kind = (n for n in _NEUTRAL_VALUES.get(key, ()) if (n is False) == (value is False))
    return value is None or key in _NO_EFFECT or value in same_kind


def _refusal(key: str, supported: Iterable[str]) -> str:
    if key in _NEUTRAL_VALUES:
        return f"{key!r} is supported only as {json.dumps(_NEUTRAL_VALUES[key][0])}"
    hint = did_you_mean(key, supported)
    return f"{quoted(key)} is not supported" + (f" ({hint})" if hint else "")


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.model_fields
        for key, value in data.items():
            if key not in fields and not _asks_for_nothing(key, value):
                context = {"key": key[:100], "refusal": _refusal(key, fields)}
                raise PydanticCustomError("unsupported", "{refusal}", context)
        return {key: value for key, value in data.items() if value is not None}


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationBody(_Body):
    model: str
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    ignore_eos: bool = False
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class Message(_Body):
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(
                    f"only parts with text are supported, not this {quoted(kind)} part"
                )
        return "\n".join(part["text"] for part in content)


def _as_template_sees_it(message: Any) -> Any:
    """Nearly all are plain, and a model for each would take most of the time of parsing."""
    if (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and (role := message.get("role")) in ("user", "assistant", "system")
    ):
        return {"role": role, "content": message["content"]}
    return Message.model_validate(message).model_dump(exclude_none=True)


class ChatBody(GenerationBody):
    messages: list[Annotated[dict[str, str], PlainValidator(_as_template_sees_it)]] = Field(
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    max_completion_tokens: int | None = Field(default=None, ge=1)

    def opening(self) -> Iterator[tuple[str, str]]:
        """What all the requests of one conversation share: up to the first user turn."""
        for message in self.messages:
            yield message["role"], message["content"]
            if message["role"] == "user":
                return


class CompletionBody(GenerationBody):
    prompt: str | list[int]

    def opening(self) -> Iterator[tuple[str, str]]:
        yield "prompt", str(self.prompt)

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int}):
            return prompt
        raise ValueError("should be one text, or one list of token ids")


B = TypeVar("B", bound=GenerationBody)


def parse_body(kind: type[B], data: bytes) -> B:
    try:
        # This parser bounds nesting, and refuses lone surrogates.
        content = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        hint = " (is half a surrogate pair missing?)" * ("hex escape" in str(error))
        raise BadRequest(f"the body is not valid JSON: {error}{hint}") from None
    if not isinstance(content, dict):
        raise BadRequest("the body should be a JSON object")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        param = fault["loc"][0] if fault["loc"] else fault.get("ctx", {}).get("key")
        raise BadRequest(explain(error), param=str(param)) from None
