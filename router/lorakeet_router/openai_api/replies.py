"""Errors, in OpenAI's shape."""

import math
from typing import Any

from lorakeet_core.errors import BadSettings, RateLimited, RequestError, SuspectRequest

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if isinstance(error, RateLimited) else kind
    body: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": body | {"fields": error.fields} if isinstance(error, BadSettings) else body}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, SuspectRequest):
        return {"x-should-retry": "false"}  # OpenAI's clients obey it.
    if error.status in (429, 503):
        return {"retry-after": str(max(math.ceil(error.retry_after), 1))}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}
