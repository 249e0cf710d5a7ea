"""The fields about sampling, which every dialect takes under vLLM's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_router.api.bodies.fields import SMALL, Body, Fields
from lorakeet_router.replies.options import Constraint

MAX_TOP_LOGPROBS = 20
MAX_BIASES = 16_384
MAX_STOPS = 64
MAX_BAD_WORDS = 1024
MAX_CHOICE_TEXTS = 16_384

TokenId = Annotated[int, Field(ge=0, lt=MAX_VOCAB_SIZE)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Schema = Annotated[dict[str, Any], SMALL]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_BadWord = Annotated[str, Field(max_length=256, pattern=r"\S")]
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICE_TEXTS, fail_fast=True)]


class StructuredOutputs(Fields):
    """It has exactly one of these fields."""

    json_schema: Schema | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    choice: Annotated[_Choices, SMALL] | None = None
    regex: Annotated[str, SMALL] | None = None
    grammar: Annotated[str, Field(min_length=1), SMALL] | None = None
    """In Lark or GBNF."""

    @field_validator("json_schema", mode="before", json_schema_input_type=dict[str, Any] | str)
    @classmethod
    def _parse_text(cls, schema: object) -> object:
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, choice, regex and grammar")
        return self

    def constraint(self) -> Constraint:
        param = "structured_outputs"
        if self.choice is not None:
            return Constraint("choice", self.choice, param)
        if self.regex is not None:
            return Constraint("regex", self.regex, param)
        if self.grammar is not None:
            return Constraint("grammar", self.grammar, param)
        return json_constraint(self.json_schema, param)


def json_constraint(schema: dict[str, Any] | None, param: str) -> Constraint:
    """Return the constraint of a schema. With none, any object will do."""
    return Constraint("json", {"type": "object"} if schema is None else schema, param)


class SamplingFields(Body):
    """The first seven take the model's or the adapter's own default if they are left out."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MAX_BIASES
    )
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, fail_fast=True)
    bad_words: list[_BadWord] | None = Field(None, max_length=MAX_BAD_WORDS, fail_fast=True)
    structured_outputs: StructuredOutputs | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    min_tokens: int = Field(default=0, ge=0)
    stop: tuple[Stop, ...] = Field((), max_length=MAX_STOPS, strict=False, fail_fast=True)
    stop_token_ids: list[TokenId] | None = Field(None, max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Keep only this many of the prompt's tokens. With -1, keep as many as fit."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that is cut off."""
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    """Among one tenant's requests, a lower one runs sooner."""
    stream: bool = False

    @field_validator(
        "stop",
        mode="before",
        json_schema_input_type=Literal[""]
        | Stop
        | Annotated[list[Stop], Field(max_length=MAX_STOPS)],
    )
    @classmethod
    def _stop_as_list(cls, stop: object) -> object:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: object) -> object:
        """Check the count first, or pydantic would build an error for each bad entry."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"should have at most {MAX_BIASES} tokens")
        return biases
