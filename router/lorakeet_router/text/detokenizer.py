"""Streams the same text that decoding all tokens at once would give, up to a stop string."""

from collections.abc import Iterator, Sequence

from lorakeet_router.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
CONTEXT_TOKENS = 8
# Shortening the window takes another decoding, which costs more than a few extra tokens do.
_LONGEST_WINDOW = 4


class Detokenizer:
    """Decodes each token with the ones before it, since its text depends on its neighbours."""

    __slots__ = ("_decode", "_needs_context", "_sent", "_settled_tokens", "_window", "skipped")

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        """`context` is what the text continues, which decides whether it starts with a space."""
        self.skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._decode = tokenizer.vocabulary.decode
        self._needs_context = not tokenizer.vocabulary.is_byte_level
        self._window = [token for token in context[-CONTEXT_TOKENS:] if token not in self.skipped]
        # With byte fallback, one stray byte spoils the whole run of bytes that it starts.
        while (text := self._text()).startswith(_UNFINISHED):
            del self._window[0]
        if text.endswith(_UNFINISHED):  # Half a character would swallow the reply's first bytes.
            self._window = []
            text = ""
        self._settled_tokens = len(self._window)
        self._sent = len(text)

    def add(self, token: int) -> str:
        if token in self.skipped:
            return ""
        window = self._window
        window.append(token)
        text = self._decode(window, False)
        finished = text.rstrip(_UNFINISHED)
        fresh = finished[self._sent :]
        self._sent += len(fresh)
        if fresh and finished == text:
            if not self._needs_context:
                window.clear()
                self._sent = 0
            elif len(window) > _LONGEST_WINDOW:
                del window[: self._settled_tokens]
                self._sent = len(self._decode(window, False))
            self._settled_tokens = len(window)
        return fresh

    def finish(self) -> str:
        """Return any character that the last token left unfinished."""
        return self._text()[self._sent :]

    def _text(self) -> str:
        return self._decode(self._window, False) if self._window else ""


class StopStrings:
    """Cuts a stream of text at the stop string that ends first, and lets no part of one through."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._includes_stop = includes_stop
        self._held = ""
        self._passed = 0
        self._within_specials: set[int] = set()

    def add(self, text: str, is_special: bool = False) -> str:
        """Return the text that is now certain to be part of the reply.

        A stop string takes in a special token whole or not at all, so "end" misses "<|end|>".
        """
        if not self._held and self._initials.isdisjoint(text):
            self._passed += len(text)
            return text
        if is_special:
            start = self._passed + len(self._held)
            self._within_specials.update(range(start + 1, start + len(text)))
        text = self._held + text
        self._held = ""
        if matches := [
            match for stop in self._stops if stop in text for match in self._find(stop, text)
        ]:
            end, start = min(matches)
            self.found = text[start:end]
            return text[: end if self._includes_stop else start]
        for start, character in enumerate(text):
            if character in self._initials and self._may_begin_with(text[start:]):
                self._held = text[start:]
                text = text[:start]
                break
        self._passed += len(text)
        return text

    def finish(self) -> str:
        """Return what was held back for a stop string that never came."""
        return self._held

    def _may_begin_with(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _find(self, stop: str, text: str) -> Iterator[tuple[int, int]]:
        """Yield the end and the start of each match."""
        start = -1
        while (start := text.find(stop, start + 1)) >= 0:
            end = start + len(stop)
            if self._within_specials.isdisjoint((self._passed + start, self._passed + end)):
                yield end, start
