"""Takes one choice's outputs to its client, or keeps them for a reply that is not streamed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lorakeet_core.client.generate import Wait
from lorakeet_core.protocol.generate import Output
from lorakeet_router.api.encoding.encoder import Encoder
from lorakeet_router.http.exchange import Exchange
from lorakeet_router.inference.dispatcher import Dispatcher, InferenceJob
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.replies.decoder import ChoiceDecoder
from lorakeet_router.replies.parts import ChoiceDelta
from lorakeet_router.text.vocabulary import off_loop

# A tenant is charged for a choice's first token at once, then for this many at a time.
CHARGED_TOKENS = 16


class _Cut(Exception):
    """The router has ended a choice before its agent did, so the call is to be aborted."""


@dataclass(slots=True, eq=False)
class Choice:
    index: int
    job: InferenceJob
    record: RequestRecord
    decoder: ChoiceDecoder
    encoder: Encoder
    stream: Exchange | None
    """If there is none, the choice is kept in `deltas`."""
    charge: Callable[[int], None]
    begin_prompt: Callable[[Output], None] | None
    """A prompt's first choice has this, to be called with its first output."""
    hold_logprobs: Callable[[Output], None]
    prefilled: asyncio.Event | None
    """This is set once the first token has been passed on."""
    fixed: ChoiceDelta | None
    """If there is one, this is the whole choice, whatever the agent sends."""
    starts_large: bool
    """Whether the first events are to be written on a thread."""
    deltas: list[ChoiceDelta] = field(default_factory=list)
    _first_agent: str = ""
    _first_cached: int = 0
    _uncharged: int = 0

    async def run(self, dispatcher: Dispatcher) -> None:
        try:
            await dispatcher.run(self.job, self._receive)
        except _Cut:
            pass
        finally:
            self._charge_rest()

    def _receive(self, output: Output) -> Wait | None:
        is_opening = not self._first_agent
        if is_opening or output.finish:
            self._note_prompt(output, is_opening)
        if (delta := self.fixed) is None:
            self._uncharged += len(output.tokens)
            if is_opening or self._uncharged >= CHARGED_TOKENS:
                self._charge_rest()
            delta = self.decoder.decode(output)
            self.record.note_tokens(completion=len(delta.tokens))
        is_cut = False
        if delta.finish:
            self.record.note_tokens(reasoning=self.decoder.reasoning_tokens)
            is_cut = not output.finish
        if self.stream is None:
            self.deltas.append(delta)
            if output.logprobs:
                self.hold_logprobs(output)
            self._note_passed_on(is_cut)
        elif is_opening or is_cut:
            return partial(self._send_in_task, self.stream, delta, is_opening, is_cut)
        elif events := self.encoder.events(self.index, delta):
            return self.stream.write_events(events)
        return None

    async def _send_in_task(
        self, stream: Exchange, delta: ChoiceDelta, is_opening: bool, is_cut: bool
    ) -> None:
        if is_opening and self.starts_large:
            events = await off_loop(self.job.caller.tenant, self.encoder.events, self.index, delta)
        else:
            events = self.encoder.events(self.index, delta)
        if events:
            await stream.send_events(events)
        self._note_passed_on(is_cut)

    def _note_passed_on(self, is_cut: bool) -> None:
        if self.prefilled:
            self.prefilled.set()
        if is_cut:
            raise _Cut

    def _note_prompt(self, output: Output, is_opening: bool) -> None:
        """Count a prompt's cached tokens once: for its first choice, on that one's first agent."""
        if is_opening:
            self._first_agent = self.job.agent
            self._first_cached = output.cached_tokens
            if self.begin_prompt:
                self.begin_prompt(output)
        elif self.begin_prompt and self.job.agent == self._first_agent:
            self.record.note_tokens(cached=output.cached_tokens - self._first_cached)

    def _charge_rest(self) -> None:
        if self._uncharged:
            self.charge(self._uncharged)
            self._uncharged = 0
