"""Cuts a stream of text at a stop string, without ever letting a piece of one through."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        """The text that is now certain to be part of the reply."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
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
        """What was held back for a stop string that never came."""
        return self._held
