"""Tells a request that kills agents from those that were only there when an agent died.

A request that is the cause kills the next agent too, before it gets any further. So a death counts
against a request only if it had made next to no progress there, and such requests are tried again
one at a time.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lorakeet_core.errors import RequestError, SuspectRequest, Unavailable
from lorakeet_core.runtime.tasks import Signal
from lorakeet_router.routing.agent import AgentView

# With so many tokens, a request is past its prefill and its first steps of decoding.
PROOF_TOKENS = 4
TURN_WAIT_SECONDS = 5.0
REMEMBERED_SECONDS = 600.0
MOST_REMEMBERED = 4096
# Files are refused after two deaths, so this many excuse a bystander of two bad uploads.
MOST_EXCUSES = 4
# About as long as a dead agent takes to come back.
RECOVERY_SECONDS = 120.0
# The calls to a dead agent do not all break at the same instant.
_BREAK_SECONDS = 0.05
_SILENCE_SPREAD_SECONDS = 3.0


class _Past(NamedTuple):
    strikes: int
    excuses_used: int
    is_stopped: bool
    is_blamed: bool
    at: float


@dataclass(eq=False)
class Case:
    """One choice of a request."""

    request: object
    """The same for all its choices."""
    pool: str
    tenant: str
    identify: Callable[[], bytes]
    losses: int = 0
    """The agents that were lost with it, from the last one on which it made progress."""
    strikes: int = 0
    """Those of them on which it made none."""
    excused: int = 0
    """Further ones on which it made none, and whose loss has a likelier cause."""
    excuses_used: int = 0
    """The deaths put down to another tenant's files, counting those of its earlier sendings."""

    @cached_property
    def fingerprint(self) -> bytes:
        return self.identify()


class Suspects:
    def __init__(self, router: str) -> None:
        self._router = router
        self._unproven: dict[Case, AgentView] = {}
        self._lately_lost: list[tuple[float, object, AgentView]] = []
        self._past: dict[bytes, _Past] = {}
        self._settled = Signal()

    def recall(self, case: Case, agents_up: int) -> None:
        """Raises if the same request was stopped lately, and may not be tried again yet."""
        while self._past and (
            len(self._past) > MOST_REMEMBERED
            or next(iter(self._past.values())).at < time.monotonic() - REMEMBERED_SECONDS
        ):
            del self._past[next(iter(self._past))]
        if not self._past or (past := self._past.get(case.fingerprint)) is None:
            return
        if past.is_blamed:
            raise SuspectRequest(
                "agents were lost each time that they had this very request, so it is refused for "
                f"{REMEMBERED_SECONDS / 60:g} minutes"
            )
        if past.is_stopped and agents_up < 2 and past.at > time.monotonic() - RECOVERY_SECONDS:
            raise Unavailable(
                "the pool has lost agents, so send this request again when they are back"
            )
        case.losses = case.strikes = past.strikes
        case.excuses_used = past.excuses_used

    async def wait_turn(self, case: Case) -> None:
        """Until no other that has lost an agent is still to make progress."""
        await asyncio.sleep(_BREAK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(TURN_WAIT_SECONDS):
                while any(
                    other.losses and other.pool == case.pool and other.request is not case.request
                    for other in self._unproven
                ):
                    await self._settled.wait()

    def sent(self, case: Case, agent: AgentView) -> None:
        self._unproven[case] = agent

    def cleared(self, case: Case) -> None:
        """It has made progress."""
        if case in self._unproven:
            self.left(case)
            case.losses = 0
            case.strikes = 0
            case.excused = 0
            case.excuses_used = 0
            if self._past:
                self._past.pop(case.fingerprint, None)

    def left(self, case: Case) -> None:
        if self._unproven.pop(case, None) and case.losses:
            self._settled.notify()

    def lost(self, case: Case, agent: AgentView) -> RequestError | None:
        """Why it may go to no other agent, if so."""
        gauges = agent.state.gauges
        # Or a tenant could hide a request that kills agents behind a stream of new files.
        blames_files = (
            bool(gauges.checking_for)
            and case.tenant not in gauges.checking_for
            and case.excuses_used < MOST_EXCUSES
        )
        is_excused = blames_files or gauges.closed
        case.losses += not is_excused
        if case not in self._unproven:
            return None
        case.strikes += not is_excused
        case.excused += is_excused
        case.excuses_used += blames_files
        now = time.monotonic()
        self._lately_lost = [x for x in self._lately_lost if x[0] > now - _SILENCE_SPREAD_SECONDS]
        self._lately_lost.append((now, case.request, agent))
        is_blamed = not is_excused and (
            case.strikes > 2 or (case.losses > 1 and self._was_alone(case, agent))
        )
        is_stopped = is_blamed or case.strikes >= 2 or case.strikes + case.excused >= 3
        # A first strike is kept too: with no agent left to try, it is the client that tries again.
        if is_stopped or case.strikes or case.excuses_used:
            self._past.pop(case.fingerprint, None)
            self._past[case.fingerprint] = _Past(
                case.strikes, case.excuses_used, is_stopped, is_blamed, now
            )
        if not is_stopped:
            return None
        if is_blamed:
            return SuspectRequest(
                f"{case.losses} agents were lost while they had this request, "
                "so it is sent to no other"
            )
        return Unavailable("several agents were lost before they could answer")

    def _was_alone(self, case: Case, agent: AgentView) -> bool:
        """Whether every other request there had made progress."""
        loads = agent.state.gauges.load
        if any(load.prompts for router, load in loads.items() if router != self._router):
            return False
        there = [other.request for other, where in self._unproven.items() if where is agent]
        there += [request for _, request, where in self._lately_lost if where is agent]
        return all(request is case.request for request in there)
