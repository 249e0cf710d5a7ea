"""Every error that Lorakeet raises on purpose. The message is written for the user.

LorakeetError
├── SetupError          bad settings, a busy port, a model that cannot be served
├── AdapterRefused      an adapter that cannot be served as it is
│   └── SourceFault     for a cause that may pass
├── OverLimit           a tenant's template or tokenizer that used up its time or memory
├── Unreachable         Redis, the API server or vLLM failed a call
├── EngineLost          vLLM has died or restarted, and its agent must start again
├── ProtocolError       a peer's message that cannot be read
└── RequestError        ends one request, with an HTTP status
    ├── BadRequest
    │   ├── BadSchema
    │   ├── BadSettings
    │   └── ContextTooLong
    ├── Unauthorized
    ├── Forbidden
    ├── NotFound
    │   └── ModelNotFound
    ├── StaleOrder
    ├── BodyTooLarge
    ├── Overloaded
    │   ├── RateLimited
    │   └── WaitedTooLong
    └── Unavailable
        ├── AgentLost
        ├── ModelNotReady
        ├── SuspectRequest
        └── UnknownRevision
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """An error as it crosses the wire."""

    code: str
    message: str


class LorakeetError(Exception):
    pass


class SetupError(LorakeetError):
    pass


class AdapterRefused(LorakeetError):
    def __init__(self, reason: str, message: str) -> None:
        """`reason` is a stable CamelCase word, as in a Kubernetes condition."""
        super().__init__(message)
        self.reason = reason

    @property
    def failure(self) -> Failure:
        return Failure(self.reason, str(self))


class SourceFault(AdapterRefused):
    def __init__(self, reason: str, message: str, retry_after: float = 0.0) -> None:
        super().__init__(reason, message)
        self.retry_after = retry_after


class OverLimit(LorakeetError):
    pass


class Unreachable(LorakeetError):
    pass


class EngineLost(LorakeetError):
    pass


class ProtocolError(LorakeetError):
    pass


class ProtocolMismatch(ProtocolError):
    """A peer speaks another version of the protocol."""


class RequestError(LorakeetError):
    status = 500
    code = "internal_error"
    # Whether to try another agent.
    retryable = False

    def __init__(self, message: str, *, param: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message)
        self.param = param
        self.retry_after = retry_after

    @property
    def failure(self) -> Failure:
        return Failure(self.code, str(self))


class BadRequest(RequestError):
    status = 400
    code = "invalid_request"


class BadSchema(BadRequest):
    code = "invalid_schema"


class BadSettings(BadRequest):
    def __init__(self, fields: dict[str, str]) -> None:
        """What is wrong, by each setting's key."""
        message = "; ".join(f"{key[:80]}: {cause}" for key, cause in fields.items())
        super().__init__(message, param=next(iter(fields)))
        self.fields = fields


class ContextTooLong(BadRequest):
    code = "context_length_exceeded"


class Unauthorized(RequestError):
    status = 401
    code = "unauthorized"


class Forbidden(RequestError):
    status = 403
    code = "forbidden"


class NotFound(RequestError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class StaleOrder(RequestError):
    status = 409
    code = "stale_order"


class BodyTooLarge(RequestError):
    status = 413
    code = "body_too_large"


class Overloaded(RequestError):
    status = 429
    code = "overloaded"
    retryable = True


class RateLimited(Overloaded):
    code = "rate_limit_exceeded"


class WaitedTooLong(Overloaded):
    code = "waited_too_long"
    retryable = False


class Unavailable(RequestError):
    status = 503
    code = "unavailable"
    retryable = True


class ModelNotReady(Unavailable):
    code = "model_not_ready"


class UnknownRevision(Unavailable):
    code = "unknown_revision"


class AgentLost(Unavailable):
    """The call broke or fell silent, with no word from the agent."""

    code = "agent_lost"


class SuspectRequest(Unavailable):
    code = "suspect_request"
    retryable = False


def error_from(failure: Failure) -> RequestError:
    """A newer peer's unknown code becomes a plain RequestError."""
    kinds = [RequestError]
    for kind in kinds:
        if kind.code == failure.code:
            return kind(failure.message)
        kinds.extend(kind.__subclasses__())
    return RequestError(failure.message)


def quoted(text: object, limit: int = 120) -> str:
    """A user's value, fit for a message: quoted, on one line, and short."""
    shown = repr(text)
    return shown if len(shown) <= limit else shown[:limit] + "…"
