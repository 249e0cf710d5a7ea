"""The routes that take a body, and the dialect of each."""

from dataclasses import dataclass
from functools import cached_property

from lorakeet_core.errors import RequestError
from lorakeet_core.types import Json
from lorakeet_router.api.anthropic import errors as anthropic_errors
from lorakeet_router.api.anthropic.requests import CountTokensBody, MessageBody
from lorakeet_router.api.bodies.request import GenerationBody, TokensBody
from lorakeet_router.api.completions.requests import ChatBody, CompletionBody
from lorakeet_router.api.completions.tokens import DetokenizeBody, TokenizeBody
from lorakeet_router.api.responses.requests import ResponseBody
from lorakeet_router.http import errors as openai_errors


@dataclass(frozen=True)
class Route:
    body: type[GenerationBody] | type[TokensBody]
    id_headers: tuple[str, ...] = ("x-request-id",)

    @cached_property
    def generates(self) -> bool:
        return issubclass(self.body, GenerationBody)


_ANTHROPIC_IDS = "x-request-id", "request-id"
ROUTES = {
    "/v1/chat/completions": Route(ChatBody),
    "/v1/completions": Route(CompletionBody),
    "/v1/responses": Route(ResponseBody),
    "/v1/messages": Route(MessageBody, _ANTHROPIC_IDS),
    "/v1/messages/count_tokens": Route(CountTokensBody, _ANTHROPIC_IDS),
    "/tokenize": Route(TokenizeBody),
    "/detokenize": Route(DetokenizeBody),
}


def error_body_at(path: str, error: RequestError) -> Json:
    """Return an error in the shape of the dialect whose path this is or begins like."""
    is_anthropic = path.startswith("/v1/messages")
    return anthropic_errors.error_body(error) if is_anthropic else openai_errors.error_body(error)
