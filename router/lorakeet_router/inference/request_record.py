"""What became of one request. It is kept for a while, so it holds none of the request's text."""

from dataclasses import dataclass, field
from time import monotonic, time

from lorakeet_core.errors import BadRequest, RequestError
from lorakeet_core.names import BASE_MODEL_PREFIX
from lorakeet_core.protocol.generate import Output, Timings
from lorakeet_router.fleet.directory import Target
from lorakeet_router.routing.cost import Candidate
from lorakeet_router.routing.policies import RoutingContext
from lorakeet_router.tenants.auth import Caller


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(slots=True)
class Attempt:
    """One call to an agent."""

    question: RoutingContext
    chosen: Candidate
    sent: float
    ended: float | None = None
    failure: str | None = None

    @property
    def predicted_seconds(self) -> float:
        return self.question.terms(self.chosen).first_token


@dataclass(slots=True)
class RequestRecord:
    id: str
    route: str = ""
    caller: Caller | None = None
    target: Target | None = None
    outcome: str = "aborted"
    status: int = 0
    """Its error's."""
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    time: float = field(default_factory=time)
    """By the wall clock. The other times are monotonic."""
    started: float = field(default_factory=monotonic)
    ended: float | None = None
    first_token_seconds: float | None = None
    attempts: list[Attempt] = field(default_factory=list)
    timings: Timings | None = None
    trace_id: str | None = None
    answered: Attempt | None = None

    @property
    def model(self) -> str | None:
        if (target := self.target) is None:
            return None
        return target.revision.name if target.revision else BASE_MODEL_PREFIX + target.pool

    @property
    def seconds(self) -> float:
        return (self.ended or monotonic()) - self.started

    @property
    def waited_seconds(self) -> float:
        return self.first_token_seconds or self.seconds

    @property
    def deciding_attempt(self) -> Attempt | None:
        """The one that gave the first token, or else the last."""
        return self.answered or (self.attempts[-1] if self.attempts else None)

    @property
    def predicted_seconds(self) -> float | None:
        return attempt.predicted_seconds if (attempt := self.deciding_attempt) else None

    def note_first_token(self, output: Output) -> None:
        self.first_token_seconds = monotonic() - self.started
        self.usage.cached_tokens = output.cached_tokens
        self.timings = output.timings
        self.answered = self.deciding_attempt

    def note_error(self, error: RequestError) -> None:
        self.outcome = error.code
        self.status = error.status
        self.error = str(error)
        if error.code == BadRequest.code:  # The message may quote the body.
            self.error = "the request was not valid, and only its client was told why"
