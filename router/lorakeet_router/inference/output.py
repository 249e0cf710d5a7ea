"""Turns the tokens of one choice into its text, tool calls and log-probabilities."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.protocol.generate import Logprobs, Output, SamplingParams
from lorakeet_router.text.detokenizer import Detokenizer, StopStrings
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.tools.parser import Call, Offer


@dataclass(slots=True)
class Scored:
    token: int
    logprobs: Logprobs
    offset: int
    """Where its text starts in the reply."""


@dataclass(slots=True)
class Piece:
    """What has become certain of a choice."""

    text: str
    finish: str | None
    calls: Sequence[Call] = ()
    scored: Sequence[Scored] | None = None


class Choice:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        sampling: SamplingParams,
        stops: Sequence[str],
        offer: Offer | None,
        min_tokens: int = 0,
    ) -> None:
        self.tokens = 0
        logits_params = sampling.logits_params
        self._stop_tokens = sampling.stop_tokens
        self._min_tokens = min_tokens
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stops = StopStrings(stops)
        self._reader = offer.new_reader() if offer else None
        self._markup = (
            tokenizer.vocabulary.markup
            if offer or (logits_params and logits_params.grammar)
            else {}
        )
        wants_scores = logits_params and logits_params.logprobs is not None
        self._unsent: deque[Scored] | None = deque() if wants_scores else None
        self._decoded = 0
        self._passed = 0
        """Characters: all of them, and those that are known to be of no stop string."""

    def take(self, output: Output) -> Piece:
        piece = Piece("", output.finish)
        for index, token in enumerate(output.tokens):
            self.tokens += 1
            if token not in self._stop_tokens:
                if self._unsent is not None:
                    self._unsent.append(Scored(token, output.logprobs[index], self._decoded))
                if self._pass_on(self._detokenizer.add(token) + self._markup.get(token, ""), piece):
                    break
        else:
            if output.finish and not self._pass_on(self._detokenizer.finish(), piece):
                self._read(self._stops.finish(), piece)
        if self._reader and piece.finish:
            _add(self._reader.finish(), piece)
            if self._reader.is_done or (self._reader.calls and piece.finish == "stop"):
                piece.finish = "tool_calls"
        if self._unsent is not None:
            piece.scored = self._release(self._unsent, piece)
        return piece

    def _pass_on(self, text: str, piece: Piece) -> bool:
        """Whether that ends the reply."""
        self._decoded += len(text)
        self._read(self._stops.add(text) if self.tokens > self._min_tokens else text, piece)
        if has_ended := self._stops.stopped or bool(self._reader and self._reader.is_done):
            piece.finish = "stop"
        return has_ended

    def _read(self, text: str, piece: Piece) -> None:
        self._passed += len(text)
        if self._reader:
            _add(self._reader.add(text), piece)
        else:
            piece.text += text

    def _release(self, unsent: deque[Scored], piece: Piece) -> list[Scored]:
        """A token waits with its text, so that those of a stop string are never sent."""
        released = []
        is_whole = piece.finish and not self._stops.stopped
        while unsent and (is_whole or unsent[0].offset < self._passed):
            released.append(unsent.popleft())
        return released


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    calls = [call for piece in pieces for call in piece.calls]
    whole = Piece("".join([piece.text for piece in pieces]), pieces[-1].finish, calls)
    if pieces[-1].scored is not None:
        whole.scored = [each for piece in pieces for each in piece.scored or ()]
    return whole


def _add(found: Sequence[str | Call], piece: Piece) -> None:
    piece.text += "".join(each for each in found if isinstance(each, str))
    piece.calls = [*piece.calls, *(each for each in found if isinstance(each, Call))]
