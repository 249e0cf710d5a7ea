"""Streams the same text that decoding all tokens at once would give, up to a stop string."""

from collections.abc import Sequence

from lorakeet_router.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
CONTEXT_TOKENS = 8
# Shortening the window takes another decoding, which costs more than a few extra tokens do.
_LONGEST_WINDOW = 4


class Detokenizer:
    """Decodes each token with the ones before it, since its text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is what the text continues, which decides whether it starts with a space."""
        self._tokenizer = tokenizer
        self._window = [t for t in context[-CONTEXT_TOKENS:] if t not in tokenizer.special_tokens]
        # With byte fallback, one stray byte spoils the whole run of bytes that it starts.
        while (text := self._text()).startswith(_UNFINISHED):
            del self._window[0]
        if text.endswith(_UNFINISHED):  # Half a character would swallow the reply's first bytes.
            self._window = []
            text = ""
        self._settled_tokens = len(self._window)
        self._sent = len(text)

    def add(self, token: int) -> str:
        if token in self._tokenizer.special_tokens:
            return ""
        self._window.append(token)
        text = self._text()
        fresh = text.rstrip(_UNFINISHED)[self._sent :]
        self._sent += len(fresh)
        if fresh and not text.endswith(_UNFINISHED):
            if len(self._window) > _LONGEST_WINDOW:
                del self._window[: self._settled_tokens]
                self._sent = len(self._text())
            self._settled_tokens = len(self._window)
        return fresh

    def finish(self) -> str:
        """Return any character that the last token left unfinished."""
        return self._text()[self._sent :]

    def _text(self) -> str:
        return self._tokenizer.decode(self._window) if self._window else ""


class StopStrings:
    """Cuts a stream of text at a stop string, without ever letting a part of one through."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        """Return the text that is now certain to be part of the reply."""
        if not self._stops:
            return text
        text = self._held + text
        self._held = ""
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        return text

    def finish(self) -> str:
        """Return what was held back for a stop string that never came."""
        return self._held
