"""The tree of errors that Lorakeet raises on purpose. Each message is written for the user."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """An error as it crosses the wire."""

    code: str
    message: str


class LorakeetError(Exception):
    """The root of the tree. Any other exception that escapes is a bug."""


class SetupError(LorakeetError):
    """A process cannot start: bad settings, a busy port, a model that cannot be served."""


class AdapterRefused(LorakeetError):
    """An adapter cannot be served as it is. `reason` is a Kubernetes condition's reason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def failure(self) -> Failure:
        return Failure(self.reason, str(self))


class SourceFault(AdapterRefused):
    """A source could not be read, for a cause that may pass."""

    def __init__(self, reason: str, message: str, retry_after: float = 0.0) -> None:
        super().__init__(reason, message)
        self.retry_after = retry_after


class OverLimit(LorakeetError):
    """A tenant's input, such as a template or a tokenizer, used up a worker's time or memory."""


class Unreachable(LorakeetError):
    """Redis, the API server or vLLM failed a call."""


class HandshakeFailed(Unreachable):
    """No TLS connection to Redis could be made, as when its certificate is refused."""


class EngineLost(LorakeetError):
    """vLLM has died or restarted, and its agent must start again."""


class EngineHung(EngineLost):
    """vLLM answers /health and does no work, so it must start again too."""


class ProtocolError(LorakeetError):
    """A peer's message cannot be read."""


class ProtocolMismatch(ProtocolError):
    """A peer speaks another version of the protocol."""


class RequestError(LorakeetError):
    """Ends one request with an HTTP status. If `retryable`, a router tries another agent."""

    status = 500
    code = "internal_error"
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
        """`fields` says what is wrong with each setting, by its key."""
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


class ModelSuspended(Forbidden):
    code = "model_suspended"


class NotFound(RequestError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class StaleDesiredState(RequestError):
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
    """The call to an agent broke or fell silent, and the agent gave no cause."""

    code = "agent_lost"


class TlsRefused(AgentLost):
    """A pod's certificate was refused, or only one end of a call has TLS on."""

    code = "tls_refused"


class SuspectRequest(Unavailable):
    code = "suspect_request"
    retryable = False


def error_from(failure: Failure) -> RequestError:
    """Rebuild the error that a peer sent. An unknown code becomes a plain RequestError."""
    kinds = [RequestError]
    for kind in kinds:
        if kind.code == failure.code:
            return kind(failure.message)
        kinds.extend(kind.__subclasses__())
    return RequestError(failure.message)


def quoted(text: object, limit: int = 120) -> str:
    """Return a user's value as a message may show it: quoted, on one line, and short."""
    shown = repr(text)
    return shown if len(shown) <= limit else shown[:limit] + "…"
