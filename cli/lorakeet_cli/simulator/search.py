"""Finds where P90 time to first token crosses a bound, taking it to cross only once."""

from collections.abc import Callable

from lorakeet_cli.simulator.outcome import Outcome

_FIRST_STRIDE = 1.15


class Bound:
    """For one simulation, which it ends as soon as too many requests have been slow."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._slow = seconds, 0

    def may_hold(self, outcome: Outcome) -> bool:
        self._slow += outcome.first_tokens[-1] > self._seconds
        return self.holds(outcome)

    def holds(self, outcome: Outcome) -> bool:
        return self._slow + outcome.too_long <= outcome.requests // 10


def least(
    holds: Callable[[int], bool], start: int, low: int, high: int, within: float
) -> int | None:
    """The least that is enough, or up to a fraction `within` more. None if `high` is not."""
    failing, enough, guess, stride = low - 1, high + 1, min(max(start, low), high), _FIRST_STRIDE
    while enough - failing > 1 and (failing < low or enough > high):
        if holds(guess):
            enough, guess = guess, max(min(int(guess / stride), guess - 1), low)
        else:
            failing, guess = guess, min(max(int(guess * stride), guess + 1), high)
        stride = min(stride**2, 4)
    if enough > high:
        return None
    while enough - failing > max(within * enough, 1):
        middle = (failing + enough) // 2
        failing, enough = (failing, middle) if holds(middle) else (middle, enough)
    return enough
