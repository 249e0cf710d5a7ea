"""The OpenAPI document of the client port. Its request schemas are the models that parse them."""

import functools
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from lorakeet_core.types import Json
from lorakeet_router.api.anthropic import schemas as anthropic
from lorakeet_router.api.completions import schemas as completions
from lorakeet_router.api.encoding.described import Described, Error
from lorakeet_router.api.responses import schemas as responses
from lorakeet_router.api.routes import ROUTES
from lorakeet_router.fleet import directory

_Schema = type[BaseModel]

_SCHEMAS = "#/components/schemas/{model}"
_ERRORS = {
    400: "A field is invalid or not supported, or the context is too short.",
    401: "There is no API key, or it is unknown.",
    403: "The adapter is suspended.",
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
_CLIENT_ID = {
    "name": "x-request-id",
    "in": "header",
    "description": "The caller's own id, which the usage log keeps and the dashboard finds.",
    "schema": {"type": "string"},
}
_MODEL = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}


class Model(Described):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    """An adapter's full name, under whichever name it is listed."""


class ModelList(Described):
    object: Literal["list"]
    data: list[Model]


class Status(Described):
    status: str


@dataclass(frozen=True)
class _Post:
    name: str
    summary: str
    reply: _Schema
    events: tuple[_Schema, ...] = ()
    error: _Schema = Error


_POSTS = {
    "/v1/chat/completions": _Post(
        "createChatCompletion",
        "A chat's next turn.",
        completions.ChatCompletion,
        (completions.ChatChunk, Error),
    ),
    "/v1/completions": _Post(
        "createCompletion",
        "What follows a prompt.",
        completions.Completion,
        (completions.CompletionChunk, Error),
    ),
    "/v1/responses": _Post(
        "createResponse",
        "A chat's next turn, as a response.",
        responses.Response,
        (
            responses.ResponseEvent,
            responses.ItemEvent,
            responses.ContentEvent,
            responses.ErrorEvent,
        ),
    ),
    "/v1/messages": _Post(
        "createMessage",
        "A chat's next turn, as Anthropic's message.",
        anthropic.AssistantMessage,
        (anthropic.MessageEvent, anthropic.BlockEvent, anthropic.MessageError),
        anthropic.MessageError,
    ),
    "/v1/messages/count_tokens": _Post(
        "countTokens", "A chat's size.", anthropic.TokenCount, error=anthropic.MessageError
    ),
    "/tokenize": _Post("tokenize", "A prompt's or a chat's tokens.", completions.Tokens),
    "/detokenize": _Post("detokenize", "The text of tokens.", completions.Text),
}


@functools.cache
def document() -> Json:
    used: dict[_Schema, None] = {}

    def ref(model: _Schema) -> Json:
        used[model] = None
        return {"$ref": _SCHEMAS.format(model=model.__name__)}

    def as_json(model: _Schema) -> Json:
        return {"application/json": {"schema": ref(model)}}

    def operation(
        name: str, summary: str, reply: _Schema, *errors: int, error: _Schema = Error
    ) -> Json:
        answers = {"200": {"description": summary, "content": as_json(reply)}} | {
            str(status): {"description": _ERRORS[status], "content": as_json(error)}
            for status in errors
        }
        keyless: Json = {} if 401 in errors else {"security": []}
        return {"operationId": name, "summary": summary, "responses": answers} | keyless

    def post(body: _Schema, route: _Post) -> Json:
        described = operation(route.name, route.summary, route.reply, *_ERRORS, error=route.error)
        described["parameters"] = [_SIDE, _CLIENT_ID]
        described["requestBody"] = {"required": True, "content": as_json(body)}
        if route.events:
            success = described["responses"]["200"]
            success["content"]["text/event-stream"] = _events(list(map(ref, route.events)))
            success["headers"] = {
                header: {"description": text, "required": True, "schema": {"type": "string"}}
                for header, text in _HEADERS.items()
            }
        return {"post": described}

    one_model = operation("retrieveModel", "One model.", Model, 401, 404, 503)
    paths = {
        **{path: post(route.body, _POSTS[path]) for path, route in ROUTES.items()},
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
        "security": [{"apiKey": []}, {"apiKeyHeader": []}, {}],  # Keys may be off.
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "apiKey": {"type": "http", "scheme": "bearer"},
                "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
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
