"""The record of one request, from which its metrics, logs, spans and explanation are made."""

from time import monotonic, time

from msgspec import Struct, field

from lorakeet_core.errors import BadRequest, RequestError
from lorakeet_core.names import BASE_MODEL_PREFIX
from lorakeet_core.protocol.generate import Output, Timings
from lorakeet_core.text.chat_template import TemplateRefusal
from lorakeet_router.fleet.directory import Target
from lorakeet_router.routing.cost import Candidate
from lorakeet_router.routing.policies import RoutingContext
from lorakeet_router.tenants.auth import Caller

TEMPLATE_REFUSAL = "template_refusal"


class Usage(Struct, gc=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """These are among the completion's."""
    device_seconds: float = 0.0


class DeviceReports(Struct, gc=False):
    """What an agent has said of one call's device time."""

    seconds: float = 0.0
    tokens: int = 0
    token_seconds: float = 0.0
    """This is what a token took between the last two reports."""

    def note(self, seconds: float, tokens: int) -> None:
        if 0 < self.tokens < tokens:
            self.token_seconds = (seconds - self.seconds) / (tokens - self.tokens)
        self.seconds = seconds
        self.tokens = tokens

    def seconds_at(self, tokens: int) -> float:
        """Return the time of a call that ended after `tokens`, perhaps with no last report."""
        return self.seconds + (tokens - self.tokens) * self.token_seconds


class Attempt(Struct):
    """One call to an agent. The dispatcher fills in how it ended."""

    context: RoutingContext
    chosen: Candidate
    sent: float
    ended: float | None = None
    failure: str | None = None

    @property
    def predicted_seconds(self) -> float:
        return self.context.terms(self.chosen).first_token


class RequestRecord(Struct):
    """What became of one request. It is kept for a while, so it holds none of the request's text.

    Only the `note_` methods change it. The handler notes the caller, the target, the prompt and
    how it ended. The dispatcher notes each attempt, the reply its tokens, and tracing the trace id.
    """

    id: str
    route: str = ""
    client_id: str | None = None
    """The caller's own `x-request-id`. Unlike `id`, it need not be unique."""
    caller: Caller | None = None
    target: Target | None = None
    refusing_adapter: str | None = None
    """An adapter that cannot be served now gives the request no target."""
    outcome: str = "aborted"
    status: int = 0
    """This is the HTTP status of the error, or 0 if there was none."""
    error: str | None = None
    cause: str = ""
    """This is a failed request's outcome, or `TEMPLATE_REFUSAL`, which has no code of its own."""
    usage: Usage = field(default_factory=Usage)
    time: float = field(default_factory=time)
    """This is the arrival by the wall clock. The other times are monotonic."""
    started: float = field(default_factory=monotonic)
    ended: float | None = None
    first_token_seconds: float | None = None
    attempts: list[Attempt] = field(default_factory=list)
    timings: Timings | None = None
    trace_id: str | None = None
    answered: Attempt | None = None

    @property
    def tenant(self) -> str | None:
        return self.caller.tenant if self.caller else None

    @property
    def key_tenant(self) -> str | None:
        """Return the tenant whose API key made the request, if a key did."""
        return self.caller.tenant if self.caller and self.caller.key_id else None

    @property
    def pool(self) -> str | None:
        return self.target.pool if self.target else None

    @property
    def digest(self) -> str | None:
        return self.target.revision.digest if self.target and self.target.revision else None

    @property
    def adapter(self) -> str | None:
        target = self.target
        return target.revision.name if target and target.revision else self.refusing_adapter

    @property
    def model(self) -> str | None:
        return self.adapter or (BASE_MODEL_PREFIX + self.target.pool if self.target else None)

    @property
    def seconds(self) -> float:
        return (self.ended or monotonic()) - self.started

    @property
    def waited_seconds(self) -> float:
        return self.first_token_seconds or self.seconds

    @property
    def deciding_attempt(self) -> Attempt | None:
        """Return the attempt that gave the first token, or else the last one."""
        if self.answered or not self.attempts:
            return self.answered
        return self.attempts[-1]

    @property
    def agent(self) -> str | None:
        return attempt.chosen.agent if (attempt := self.deciding_attempt) else None

    @property
    def predicted_seconds(self) -> float | None:
        return attempt.predicted_seconds if (attempt := self.deciding_attempt) else None

    def note_trace(self, trace_id: str) -> None:
        self.trace_id = trace_id

    def note_client_id(self, client_id: str) -> None:
        self.client_id = client_id

    def note_caller(self, caller: Caller) -> None:
        self.caller = caller

    def note_target(self, target: Target) -> None:
        self.target = target

    def note_refusing_adapter(self, name: str) -> None:
        self.refusing_adapter = name

    def note_attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)

    def note_first_token(self, output: Output) -> None:
        self.first_token_seconds = monotonic() - self.started
        self.timings = output.timings
        self.answered = self.deciding_attempt

    def note_tokens(
        self, *, prompt: int = 0, cached: int = 0, completion: int = 0, reasoning: int = 0
    ) -> None:
        self.usage.prompt_tokens += prompt
        self.usage.cached_tokens += cached
        self.usage.completion_tokens += completion
        self.usage.reasoning_tokens += reasoning

    def note_device_time(self, seconds: float) -> None:
        self.usage.device_seconds += seconds

    def note_error(self, error: RequestError, shown: RequestError) -> None:
        """Note the true error, with the outcome of the one that the client is `shown`."""
        self.outcome = shown.code
        self.cause = shown.code
        self.status = error.status
        self.error = str(error)
        # The messages of these two may quote the body.
        if isinstance(error, TemplateRefusal):
            self.cause = TEMPLATE_REFUSAL
            self.error = "the chat template refused its messages, and only its client was told why"
        elif error.code == BadRequest.code:
            self.error = "the request was not valid, and only its client was told why"

    def note_end(self, *, is_complete: bool) -> None:
        self.ended = monotonic()
        if is_complete:
            self.outcome = "ok"
