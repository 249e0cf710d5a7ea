"""The one request that every dialect makes of its body."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.errors import BadRequest
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.fields import Body
from lorakeet_router.api.bodies.sampling import SamplingFields
from lorakeet_router.api.encoding.encoder import Encoder, ReplyContext
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.replies.options import Constraint, ToolSet
from lorakeet_router.templates.conversation import Conversation


@dataclass(slots=True)
class GenerationRequest:
    prompts: Conversation | Sequence[str | list[int]]
    sampling: SamplingFields
    max_tokens: int | None
    stops: Sequence[str]
    constraint: Constraint | None
    prompt_param: str
    """This and the next field have the dialect's own names, for errors."""
    max_tokens_param: str = "max_tokens"
    may_lower_max_tokens: bool = False
    """Whether a `max_tokens` that the context cannot hold is lowered, and not refused."""
    tools: ToolSet | None = None
    n: int = 1
    logprobs: int | None = None
    """This and the next field say how many of the likeliest tokens to report at each place."""
    prompt_logprobs: int | None = None
    scores_every_token: bool = False
    """Whether end tokens and stop strings have log-probabilities too."""
    prompt_copies: int = 0
    """How many times the reply repeats each prompt, or its scores."""
    truncate_to: int | None = None
    add_special_tokens: bool = False


class GenerationBody(SamplingFields):
    """A dialect's body, which knows how to be read and how to be answered."""

    @abstractmethod
    def request(self) -> GenerationRequest: ...

    @abstractmethod
    def encoder(self, context: ReplyContext) -> Encoder:
        """Return the reply's encoder. It must not keep the body, which may be large."""

    def _constraint(self, own: Constraint | None) -> Constraint | None:
        """Return the constraint from the dialect's `own` field, or else from vLLM's."""
        if self.structured_outputs is None:
            return own
        if own:
            param = "structured_outputs"
            raise BadRequest(f"{param}: give either it or {own.param}", param=param)
        return self.structured_outputs.constraint()


class TokensBody(Body):
    """A body that the model's tokenizer answers, with no agent."""

    @abstractmethod
    async def answer(self, prompts: PromptEncoder) -> Json: ...
