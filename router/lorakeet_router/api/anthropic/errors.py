"""Errors in Anthropic's shape."""

from lorakeet_core.errors import BadRequest, RequestError
from lorakeet_core.types import Json

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ThreadUnsupported(BadRequest):
    """On this code, Anthropic's tool runner sends the whole conversation instead."""

    code = "thread_unsupported_request"


def error_body(error: RequestError) -> Json:
    kind = _TYPES.get(error.status, "api_error")
    cause = {"type": kind, "message": str(error), "details": {"error_code": error.code}}
    return {"type": "error", "error": cause}
