"""Turns the tokens of one choice into its text, tool calls and log-probabilities."""

from collections import deque
from collections.abc import Sequence

from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.options import TextOptions
from lorakeet_router.replies.parser import ToolCall, ToolCallParser
from lorakeet_router.replies.parts import ChoiceDelta, Part, TokenLogprobs
from lorakeet_router.text.detokenizer import Detokenizer, StopStrings
from lorakeet_router.text.tokenizer import Tokenizer


class ChoiceDecoder:
    """Decodes one choice. It holds back text that may begin a stop string or a tool call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        sampling: SamplingParams,
        options: TextOptions,
        form: ReplyForm | None,
    ) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0
        logits_params = sampling.logits_params
        self._stop_tokens = sampling.stop_tokens
        self._min_tokens = options.min_tokens
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stops = StopStrings(options.stops)
        self._parser = None
        if (tools := form and form.tools) and form and form.syntax:
            most = None if tools.allows_several else 1
            self._parser = ToolCallParser(form.syntax, tools.functions, most)
        has_markup = tools or (logits_params and logits_params.grammar)
        self._markup = tokenizer.vocabulary.markup if has_markup else {}
        wants_logprobs = logits_params and logits_params.logprobs is not None
        self._unsent: deque[TokenLogprobs] | None = deque() if wants_logprobs else None
        # These count all decoded characters, and those known to be part of no stop string.
        self._decoded = 0
        self._passed = 0

    def decode(self, output: Output) -> ChoiceDelta:
        delta = ChoiceDelta([], "stop" if output.finish == "abort" else output.finish)
        before = self.tokens
        for index, token in enumerate(output.tokens):
            self.tokens += 1
            if token not in self._stop_tokens:
                if self._unsent is not None:
                    self._unsent.append(TokenLogprobs(token, output.logprobs[index], self._decoded))
                if self._pass_on(self._detokenizer.add(token) + self._markup.get(token, ""), delta):
                    break
        else:
            if output.finish and not self._pass_on(self._detokenizer.finish(), delta):
                self._read(self._stops.finish(), delta)
        delta.tokens = output.tokens[: self.tokens - before]
        if self._parser and delta.finish:
            _add(self._parser.finish(), delta)
            if self._parser.is_done or (self._parser.calls and delta.finish == "stop"):
                delta.finish = "tool_calls"
        if self._unsent is not None:
            delta.logprobs = self._release(self._unsent, delta)
        return delta

    def _pass_on(self, text: str, delta: ChoiceDelta) -> bool:
        """Pass text through the stop strings and the tool parser. Return whether the reply ends."""
        self._decoded += len(text)
        self._read(self._stops.add(text) if self.tokens > self._min_tokens else text, delta)
        if has_ended := self._stops.stopped or bool(self._parser and self._parser.is_done):
            delta.finish = "stop"
        return has_ended

    def _read(self, text: str, delta: ChoiceDelta) -> None:
        self._passed += len(text)
        if self._parser:
            _add(self._parser.add(text), delta)
        elif text:
            delta.parts.append(Part("text", text))

    def _release(self, unsent: deque[TokenLogprobs], delta: ChoiceDelta) -> list[TokenLogprobs]:
        """Return the tokens whose text has been passed on, so a stop string's are never sent."""
        released = []
        is_whole = delta.finish and not self._stops.stopped
        while unsent and (is_whole or unsent[0].offset < self._passed):
            released.append(unsent.popleft())
        return released


def _add(found: Sequence[str | ToolCall], delta: ChoiceDelta) -> None:
    for each in found:
        if isinstance(each, str):
            delta.parts.append(Part("text", each))
        else:
            delta.parts += Part("call", each.name), Part("arguments", each.arguments)
