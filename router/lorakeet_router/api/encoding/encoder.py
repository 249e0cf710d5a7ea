"""How a dialect writes the parts of a reply, whole or as server-sent events."""

import random
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic_core import to_json

from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.generate import Logprobs, SamplingParams
from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.replies.parts import ChoiceDelta
from lorakeet_router.text.prompt_cache import Prompt
from lorakeet_router.text.tokenizer import Tokenizer

# No client ever sees this, so nothing that one sends can be mistaken for it.
BLANK = secrets.token_hex(16)
_WRITTEN_BLANK = to_json(BLANK)


@dataclass(slots=True)
class ReplyContext:
    """What an encoder may tell of beside the parts. Usage and scores grow as the reply runs."""

    record: RequestRecord
    tokenizer: Tokenizer
    sampling: SamplingParams
    prompts: Sequence[Prompt]
    prompt_scores: dict[int, Sequence[Logprobs]] = field(default_factory=dict)
    """A prompt's are here, under its number, before the first delta of any of its choices."""


class Encoder(ABC):
    @abstractmethod
    def whole(self, choices: Sequence[Sequence[ChoiceDelta]]) -> Json:
        """Return the reply that is not streamed, from each choice's deltas."""

    @abstractmethod
    def events(self, index: int, delta: ChoiceDelta) -> bytes:
        """Return the events for a delta of choice `index`. The very first delta has some."""

    @abstractmethod
    def last_events(self) -> bytes:
        """Return what ends the stream, once every choice is finished."""

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes:
        """Return what ends a stream that has failed."""


def named_event(content: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (content["type"].encode(), to_json(content))


def stencil_of(event: bytes) -> list[bytes]:
    """Cut an event at each value that is `BLANK`.

    A run of tokens has events that differ only there. So an encoder builds the event once, and
    for each token joins these pieces with the JSON of its text.
    """
    return event.split(_WRITTEN_BLANK)


def new_id(prefix: str) -> str:
    return f"{prefix}_{random.getrandbits(96):024x}"
