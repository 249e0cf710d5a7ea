"""Divides the device's time among the requests that use it. It reads no clock."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class DeviceTime:
    """One request's share so far. Only its engine adds to it, perhaps on another thread."""

    seconds: float = 0.0


def share_step(seconds: float, tokens: Collection[tuple[DeviceTime, int]]) -> None:
    """Divide a step's time among its requests, by the tokens that each had in it."""
    if tokens:
        token_seconds = seconds / sum([count for _, count in tokens])
        for share, count in tokens:
            share.seconds += count * token_seconds


class UnseenSteps:
    """Estimates the shares of an engine that shows no steps, from when requests come and go.

    All the time for which it has a request is shared out, as if each step ran every prompt whole
    and one token of every reply.
    """

    def __init__(self) -> None:
        self._tokens: dict[DeviceTime, int] = {}
        # This has each prompt's share from before it came, since a paused request comes again.
        self._prompts: dict[DeviceTime, float] = {}
        self._shared_until = 0.0

    def share_until(self, now: float) -> None:
        share_step(now - self._shared_until, self._tokens.items())
        self._shared_until = now

    def begin(self, share: DeviceTime, prompt_tokens: int, now: float) -> None:
        self.share_until(now)
        self._tokens[share] = prompt_tokens
        self._prompts[share] = share.seconds

    def note_first_token(self, share: DeviceTime, prefill: float, now: float) -> None:
        """`prefill` is how long the tokens that no cache gave should take, or 0 if unknown."""
        self.share_until(now)
        # Beyond that, the prompt was waiting or being restored, and the others had the device.
        excess = share.seconds - self._prompts.pop(share) - prefill
        del self._tokens[share]
        if prefill and excess > 0 and self._tokens:
            share.seconds -= excess
            share_step(excess, self._tokens.items())
        self._tokens[share] = 1

    def end(self, share: DeviceTime, now: float) -> None:
        self.share_until(now)
        del self._tokens[share]
        self._prompts.pop(share, None)
