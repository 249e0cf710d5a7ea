"""Turns the tokens of one choice into its reasoning, text, tool calls and log-probabilities."""

from collections import deque
from collections.abc import Sequence

from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.options import TextOptions
from lorakeet_router.replies.parts import ChoiceDelta, TokenLogprobs
from lorakeet_router.replies.reader import ReplyReader
from lorakeet_router.text.detokenizer import Detokenizer, StopStrings
from lorakeet_router.text.tokenizer import Tokenizer


class ChoiceDecoder:
    """Decodes one choice. Special tokens are dropped last, after all else has seen them."""

    __slots__ = (
        "_decoded",
        "_detokenizer",
        "_hidden",
        "_options",
        "_passed",
        "_reader",
        "_stop_tokens",
        "_stops",
        "_tokenizer",
        "_unsent",
        "reasoning_tokens",
        "tokens",
    )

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
        """These are the tokens from the one that opened a thought to the one that closed it."""
        logits_params = sampling.logits_params
        grammar = logits_params and logits_params.grammar
        self._tokenizer = tokenizer
        self._stop_tokens = sampling.stop_tokens
        self._options = options
        self._detokenizer = Detokenizer(tokenizer, context, options.skip_special_tokens)
        self._stops = StopStrings(options.stops, options.includes_stop) if options.stops else None
        self._reader = ReplyReader(form, grammar.lark if grammar else None)
        wants_logprobs = logits_params and logits_params.logprobs is not None
        # Each token is kept with the number of characters that had been decoded before it.
        self._unsent: deque[tuple[int, TokenLogprobs]] | None = deque() if wants_logprobs else None
        # These count the characters that are decoded, of special tokens, and past the stop strings.
        self._decoded = 0
        self._hidden = 0
        self._passed = 0

    def decode(self, output: Output) -> ChoiceDelta:
        delta = ChoiceDelta(
            [], "stop" if output.finish == "abort" else output.finish, output.tokens
        )
        reader = self._reader
        index = 0
        for token in output.tokens:
            self.tokens += 1
            is_text = token not in self._stop_tokens or self._note_stop_token(token, delta)
            if self._unsent is not None and (is_text or self._options.scores_every_token):
                scored = TokenLogprobs(token, output.logprobs[index], self._decoded - self._hidden)
                self._unsent.append((self._decoded, scored))
            index += 1
            if not is_text:
                continue
            was_thinking = reader.is_thinking
            if token in self._detokenizer.skipped:
                has_ended = self._add_special(token, delta)
            else:
                has_ended = self._add_text(self._detokenizer.add(token), False, delta)
            if was_thinking or reader.is_thinking:
                self.reasoning_tokens += 1
            if has_ended:
                delta.tokens = output.tokens[:index]
                break
        else:
            if output.finish and not self._add_text(self._detokenizer.finish(), False, delta):
                reader.add(self._stops.finish() if self._stops else "", delta.parts)
        if delta.finish:
            reader.finish(delta.parts)
            if delta.finish == "stop" and reader.has_only_whole_calls:
                delta.finish = "tool_calls"
        if self._unsent is not None:
            delta.logprobs = self._release(self._unsent, delta)
        return delta

    def _note_stop_token(self, token: int, delta: ChoiceDelta) -> bool:
        """Return whether the token is part of the text too."""
        if token not in self._tokenizer.stop_tokens:
            delta.stop_reason = token
        return self._options.includes_stop

    def _add_special(self, token: int, delta: ChoiceDelta) -> bool:
        text = self._tokenizer.vocabulary.piece_of(token)
        self._reader.scanner.hide(self._decoded, self._decoded + len(text))
        self._hidden += len(text)
        return self._add_text(text, True, delta)

    def _add_text(self, text: str, is_special: bool, delta: ChoiceDelta) -> bool:
        """Pass text through the stop strings and the reader. Return whether the reply ends."""
        self._decoded += len(text)
        found = None
        if self._stops and self.tokens > self._options.min_tokens:
            text = self._stops.add(text, is_special)
            found = self._stops.found
        self._passed += len(text)
        self._reader.add(text, delta.parts)
        if self._reader.is_done or found is not None:
            delta.finish = "stop"
            delta.stop_reason = None if self._reader.is_done else found
            return True
        return False

    def _release(
        self, unsent: deque[tuple[int, TokenLogprobs]], delta: ChoiceDelta
    ) -> list[TokenLogprobs]:
        """Return the tokens whose text has been passed on, so a stop string's are never sent."""
        released = []
        is_cut = self._stops is not None and self._stops.found is not None
        is_whole = delta.finish and (not is_cut or self._options.scores_every_token)
        while unsent and (is_whole or unsent[0][0] < self._passed):
            released.append(unsent.popleft()[1])
        return released
