"""The request that a router sends an agent, in token ids, and the outputs that stream back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import AdapterLocation

DEFAULT_MAX_WAIT_SECONDS = 600.0
# As in vLLM, this stands for anything lower in a prompt's scores, since JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Grammar:
    """The grammar that a reply's text must match, for structured output and tool calls."""

    lark: str
    """The grammar's text, in llguidance's dialect of Lark."""
    end_tokens: tuple[int, ...]
    own_tokenizer: bool = False
    """Whether the reply is decoded with the adapter's tokenizer, if it has one."""


@dataclass(frozen=True)
class LogitsParams:
    """What changes the logits before a token is drawn, and what is reported of them."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report, beside the chosen one."""
    grammar: Grammar | None = None
    continued: int = 0
    """How many of the prompt's last tokens belong to the reply, which was interrupted."""
    allowed_tokens: tuple[int, ...] = ()
    """If there are any, no other token may be drawn."""
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    """The reply may complete none of these runs of tokens."""
    bad_words: tuple[str, ...] = ()
    """The words that `bad_sequences` spell, if the base model's tokenizer spells them so too."""
    prompt_logprobs: int | None = None
    """How many of the likeliest tokens to report at each place of the prompt, beside its own."""

    @property
    def has_bans(self) -> bool:
        return bool(self.allowed_tokens or self.bad_sequences)


class SamplingParams(msgspec.Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_tokens: tuple[int, ...] = ()
    logits_params: LogitsParams | None = None
    seed_is_given: bool = True
    """Whether the client chose the seed. If not, an engine may skip seeding to save time."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def prompt_logprobs(self) -> int | None:
        return self.logits_params.prompt_logprobs if self.logits_params else None

    def after(self, tokens: int) -> "SamplingParams":
        """Return the settings for the rest of a reply, once `tokens` of it are in the prompt."""
        logits_params = self.logits_params
        if logits_params:
            continued = logits_params.continued + tokens
            # The prompt's scores came with the first token.
            scores = None if tokens else logits_params.prompt_logprobs
            logits_params = replace(logits_params, continued=continued, prompt_logprobs=scores)
        return msgspec.structs.replace(
            self, max_tokens=self.max_tokens - tokens, logits_params=logits_params
        )


@dataclass(frozen=True)
class GenerateRequest:
    id: str
    router: str
    model_identity: str
    revision: RevisionId | None
    tenant: str
    salt: str | None
    prompt: Sequence[int]
    sampling: SamplingParams
    expected_hit_tokens: int = 0
    max_wait: float = DEFAULT_MAX_WAIT_SECONDS
    """The seconds that the request may wait for its adapter and a place in the batch."""
    packed_prompt: bytes = b""
    """The prompt as routers send it, from `pack_tokens`. The agent unpacks it into `prompt`."""
    traceparent: str = ""
    """The W3C context of the router's span for this call, if it has one."""
    reply_tokens: int = 0
    """How many of the prompt's last tokens are a reply that another agent began."""
    priority: int = 0
    """Among one tenant's requests, a lower one runs sooner, as in vLLM."""
    purge: str = ""
    """The id of the tenant's last purge, as the router knew it when the request came."""


@dataclass(frozen=True)
class Timings:
    """What a request waited for on an agent. The seconds add up to its time to first token."""

    queue: float = 0.0
    """The wait for a place in the batch, and then for the request's turn in the engine."""
    slot_wait: float = 0.0
    adapter_load: float = 0.0
    restore: float = 0.0
    prefill: float = 0.0
    adapter_level: AdapterLocation = "slot"
    """Where the adapter was when the request arrived."""
    hit_tokens: dict[str, int] = field(default_factory=dict)
    """The cached prompt tokens, by the tier that they came from."""


@dataclass(frozen=True)
class Logprobs:
    """One token's log-probabilities from the model, before penalties, biases and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()
    rank: int = 0
    """For a token of the prompt, this is its place among all tokens. The likeliest has 1."""


@dataclass(slots=True)
class Output:
    """A piece of a reply. Each token makes one, and a frozen one would take five times as long."""

    tokens: tuple[int, ...] = ()
    cached_tokens: int = 0
    """The prompt tokens that a cache served. It may be an estimate until the last output."""
    finish: Literal["stop", "length", "abort"] | None = None
    failure: Failure | None = None
    timings: Timings | None = None
    """The timings come with the first token only."""
    logprobs: tuple[Logprobs, ...] = ()
    """There is an entry for each of `tokens`, if the request asked for them."""
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """If asked for, these come with the first token: one for each prompt token but the first."""
    device_seconds: float = field(default=0.0, compare=False)
    """The call's share of the device's time so far. The first, the last and some others have it."""

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None
