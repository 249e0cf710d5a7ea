"""The OpenAPI document of the client port. Its bodies are the models that parse requests."""

import functools
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from lorakeet_router import sides
from lorakeet_router.openai_api import reply_schemas as replies
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody, TokenizeBody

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
    "name": sides.HEADER,
    "in": "header",
    "description": "Chooses the side of an adapter that has a canary.",
    "schema": {"type": "string", "enum": [sides.STABLE, sides.CANARY]},
}
_MODEL = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}


@functools.cache
def document() -> Json:
    used: dict[type[BaseModel], None] = {}

    def ref(model: type[BaseModel]) -> Json:
        used[model] = None
        return {"$ref": _SCHEMAS.format(model=model.__name__)}

    def as_json(model: type[BaseModel]) -> Json:
        return {"application/json": {"schema": ref(model)}}

    def operation(name: str, summary: str, reply: type[BaseModel], *errors: int) -> Json:
        responses = {"200": {"description": summary, "content": as_json(reply)}} | {
            str(status): {"description": _ERRORS[status], "content": as_json(replies.Error)}
            for status in errors
        }
        keyless: Json = {} if 401 in errors else {"security": []}
        return {"operationId": name, "summary": summary, "responses": responses} | keyless

    def post(
        name: str,
        summary: str,
        body: type[BaseModel],
        reply: type[BaseModel],
        chunk: type[BaseModel] | None = None,
    ) -> Json:
        described = operation(name, summary, reply, *_ERRORS)
        described["parameters"] = [_SIDE]
        described["requestBody"] = {"required": True, "content": as_json(body)}
        if chunk:
            success = described["responses"]["200"]
            success["content"]["text/event-stream"] = _events([ref(chunk), ref(replies.Error)])
            success["headers"] = {
                header: {"description": text, "required": True, "schema": {"type": "string"}}
                for header, text in _HEADERS.items()
            }
        return {"post": described}

    chat, text = (
        (replies.ChatCompletion, replies.ChatChunk),
        (replies.Completion, replies.CompletionChunk),
    )
    one_model = operation("retrieveModel", "One model.", replies.Model, 401, 404, 503)
    paths = {
        "/v1/chat/completions": post(
            "createChatCompletion", "A chat's next turn.", ChatBody, *chat
        ),
        "/v1/completions": post(
            "createCompletion", "What follows a prompt.", CompletionBody, *text
        ),
        "/tokenize": post(
            "tokenize", "A prompt's or a chat's tokens.", TokenizeBody, replies.Tokens
        ),
        "/v1/models": {
            "get": operation("listModels", "The caller's models.", replies.ModelList, 401)
        },
        "/v1/models/{model}": {"get": one_model | {"parameters": [_MODEL]}},
        "/healthz": {"get": operation("health", "The router runs.", replies.Status)},
        "/readyz": {"get": operation("readiness", "It is ready.", replies.Status, 503)},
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
    """OpenAPI 3.1 has no word for a stream's items, so this is the schema of each event."""
    chunk = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"anyOf": kinds},
    }
    data = {"anyOf": [{"const": "[DONE]"}, chunk]}
    return {"schema": {"type": "object", "required": ["data"], "properties": {"data": data}}}
