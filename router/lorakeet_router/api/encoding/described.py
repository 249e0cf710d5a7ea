"""The base of the models that describe replies. Encoders build plain dicts, for speed."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Described(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Rival(Described):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Rival):
    top_logprobs: list[Rival]


class Cause(Described):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str


class Error(Described):
    error: Cause
