"""The OpenAPI document of the client port.

Its request schemas are the models that parse requests. The reply models here only describe the
replies, which `responses.py` builds as plain dicts for speed.
"""

import functools
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema

from lorakeet_core.types import Json
from lorakeet_router.api.openai.requests import ChatBody, CompletionBody, TokenizeBody
from lorakeet_router.fleet import directory

Finish = Literal["stop", "length", "tool_calls"]
_Schema = type[BaseModel]

_SCHEMAS = "#/components/schemas/{model}"
_ERRORS = {
    400: "A field is invalid or not supported, or the context is too short.",
    401: "There is no API key, or it is unknown.",
    404: "The model is unknown, or another tenant's.",
    413: "The body is too large.",
    429: "A limit is reached, or the queues are full.",
    500: "The adapter's weights overflow.",
    503: "The model cannot be served now.",
}
_HEADERS = {
    "x-request-id": "Names the request in logs, traces and the dashboard.",
    "x-lorakeet-agent": "The agent that gave the first token.",
    "x-lorakeet-revision": "The adapter's revision, or the base model's identity.",
}
_SIDE = {
    "name": directory.SIDE_HEADER,
    "in": "header",
    "description": "Chooses the side of an adapter that has a canary.",
    "schema": {"type": "string", "enum": [directory.STABLE, directory.CANARY]},
}
_MODEL = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}


class _Described(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class PromptDetails(_Described):
    cached_tokens: int


class Usage(_Described):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Envelope(_Described):
    id: str
    created: int
    model: str


class Rival(_Described):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Rival):
    top_logprobs: list[Rival]


class ChatLogprobs(_Described):
    content: list[ScoredToken]
    refusal: None


class CalledFunction(_Described):
    name: str
    arguments: str
    """A JSON object."""


class ToolCall(_Described):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(_Described):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_Described):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class StreamedToolCall(ToolCall):
    index: int


class Delta(_Described):
    role: Literal["assistant"] | None = None
    content: str
    tool_calls: list[StreamedToolCall] | None = None


class ChatChunkChoice(_Described):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None = None


class TextLogprobs(_Described):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(_Described):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    """Null only in a chunk."""


class CompletionChunk(_Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: Usage | None = None


class Completion(CompletionChunk):
    usage: Usage


class Tokens(_Described):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Model(_Described):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(_Described):
    object: Literal["list"]
    data: list[Model]


class Status(_Described):
    status: str


class Cause(_Described):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str


class Error(_Described):
    error: Cause


@functools.cache
def document() -> Json:
    used: dict[_Schema, None] = {}

    def ref(model: _Schema) -> Json:
        used[model] = None
        return {"$ref": _SCHEMAS.format(model=model.__name__)}

    def as_json(model: _Schema) -> Json:
        return {"application/json": {"schema": ref(model)}}

    def operation(name: str, summary: str, reply: _Schema, *errors: int) -> Json:
        responses = {"200": {"description": summary, "content": as_json(reply)}} | {
            str(status): {"description": _ERRORS[status], "content": as_json(Error)}
            for status in errors
        }
        keyless: Json = {} if 401 in errors else {"security": []}
        return {"operationId": name, "summary": summary, "responses": responses} | keyless

    def post(name: str, summary: str, body: _Schema, reply: _Schema, *chunks: _Schema) -> Json:
        described = operation(name, summary, reply, *_ERRORS)
        described["parameters"] = [_SIDE]
        described["requestBody"] = {"required": True, "content": as_json(body)}
        if chunks:
            success = described["responses"]["200"]
            success["content"]["text/event-stream"] = _events([*map(ref, chunks), ref(Error)])
            success["headers"] = {
                header: {"description": text, "required": True, "schema": {"type": "string"}}
                for header, text in _HEADERS.items()
            }
        return {"post": described}

    chat = post("createChatCompletion", "A chat's next turn.", ChatBody, ChatCompletion, ChatChunk)
    completion = post(
        "createCompletion", "What follows a prompt.", CompletionBody, Completion, CompletionChunk
    )
    one_model = operation("retrieveModel", "One model.", Model, 401, 404, 503)
    paths = {
        "/v1/chat/completions": chat,
        "/v1/completions": completion,
        "/tokenize": post("tokenize", "A prompt's or a chat's tokens.", TokenizeBody, Tokens),
        "/v1/models": {"get": operation("listModels", "The caller's models.", ModelList, 401)},
        "/v1/models/{model}": {"get": one_model | {"parameters": [_MODEL]}},
        "/healthz": {"get": operation("health", "The router runs.", Status)},
        "/readyz": {"get": operation("readiness", "It is ready.", Status, 503)},
    }
    _, schemas = models_json_schema(
        [(model, "validation") for model in used], ref_template=_SCHEMAS
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lorakeet", "version": version("lorakeet")},
        "paths": paths,
        "security": [{"apiKey": []}, {}],  # Keys may be off.
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _events(kinds: list[Json]) -> Json:
    """Return the schema of one event, since OpenAPI 3.1 cannot describe the items of a stream."""
    chunk = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"anyOf": kinds},
    }
    data = {"anyOf": [{"const": "[DONE]"}, chunk]}
    return {"schema": {"type": "object", "required": ["data"], "properties": {"data": data}}}
