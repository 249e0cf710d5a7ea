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
from lorakeet_core.runtime.tasks import Notifier
from lorakeet_router.routing.agent import AgentView

# After this many tokens, a request is past its prefill and its first steps of decoding.
PROOF_TOKENS = 4
TURN_WAIT_SECONDS = 5.0
REMEMBERED_SECONDS = 600.0
MAX_REMEMBERED = 4096
# Files are refused after two deaths, so this many excuse a bystander of two bad uploads.
MAX_EXCUSES = 4
# A dead agent takes about this long to come back.
RECOVERY_SECONDS = 120.0
# The calls to a dead agent do not all break at the same instant.
_BREAK_SECONDS = 0.05
_SILENCE_SPREAD_SECONDS = 3.0


class _Past(NamedTuple):
    """What is remembered of a request, in case its client sends it again."""

    strikes: int
    excuses_used: int
    is_stopped: bool
    is_blamed: bool
    at: float


@dataclass(eq=False)
class Suspect:
    """One choice of a request, and the lost agents that count against it."""

    request: object
    """This identifies the request, and is the same for all its choices."""
    pool: str
    tenant: str
    identify: Callable[[], bytes]
    losses: int = 0
    """This counts the agents lost with it, from the last one on which it made progress."""
    strikes: int = 0
    """This counts those of the losses on which it made no progress."""
    excused: int = 0
    """This counts further agents on which it made none, but whose loss has a likelier cause."""
    excuses_used: int = 0
    """This counts the deaths put down to another tenant's files, over its client's retries too."""

    @cached_property
    def fingerprint(self) -> bytes:
        return self.identify()


class SuspectTracker:
    def __init__(self, router: str) -> None:
        self._router = router
        self._unproven: dict[Suspect, AgentView] = {}
        self._lately_lost: list[tuple[float, object, AgentView]] = []
        self._past: dict[bytes, _Past] = {}
        self._settled = Notifier()

    def admit(self, suspect: Suspect, agents_up: int) -> None:
        """Restore a retried request's strikes. Raise if it was stopped and may not run yet."""
        while self._past and (
            len(self._past) > MAX_REMEMBERED
            or next(iter(self._past.values())).at < time.monotonic() - REMEMBERED_SECONDS
        ):
            del self._past[next(iter(self._past))]
        if not self._past or (past := self._past.get(suspect.fingerprint)) is None:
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
        suspect.losses = past.strikes
        suspect.strikes = past.strikes
        suspect.excuses_used = past.excuses_used

    async def wait_turn(self, suspect: Suspect) -> None:
        """Wait until every other request that has lost an agent has made progress or ended."""
        await asyncio.sleep(_BREAK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(TURN_WAIT_SECONDS):
                while any(
                    other.losses
                    and other.pool == suspect.pool
                    and other.request is not suspect.request
                    for other in self._unproven
                ):
                    await self._settled.wait()

    def note_sent(self, suspect: Suspect, agent: AgentView) -> None:
        self._unproven[suspect] = agent

    def note_progress(self, suspect: Suspect) -> None:
        if suspect in self._unproven:
            self.note_ended(suspect)
            suspect.losses = 0
            suspect.strikes = 0
            suspect.excused = 0
            suspect.excuses_used = 0
            if self._past:
                self._past.pop(suspect.fingerprint, None)

    def note_ended(self, suspect: Suspect) -> None:
        if self._unproven.pop(suspect, None) and suspect.losses:
            self._settled.notify()

    def judge_loss(self, suspect: Suspect, agent: AgentView) -> RequestError | None:
        """Count a lost agent. Return the error to end the request with, or None to fail over."""
        gauges = agent.state.gauges
        # Its own files never excuse a tenant, or a stream of new ones could hide a fatal request.
        blames_files = (
            bool(gauges.checking_for)
            and suspect.tenant not in gauges.checking_for
            and suspect.excuses_used < MAX_EXCUSES
        )
        is_excused = blames_files or gauges.closed
        if not is_excused:
            suspect.losses += 1
        if suspect not in self._unproven:
            return None
        if is_excused:
            suspect.excused += 1
        else:
            suspect.strikes += 1
        if blames_files:
            suspect.excuses_used += 1
        now = time.monotonic()
        self._lately_lost = [x for x in self._lately_lost if x[0] > now - _SILENCE_SPREAD_SECONDS]
        self._lately_lost.append((now, suspect.request, agent))
        is_blamed = not is_excused and (
            suspect.strikes > 2 or (suspect.losses > 1 and self._was_alone(suspect, agent))
        )
        is_stopped = is_blamed or suspect.strikes >= 2 or suspect.strikes + suspect.excused >= 3
        # A first strike is kept too: with no agent left to try, it is the client that tries again.
        if is_stopped or suspect.strikes or suspect.excuses_used:
            self._past.pop(suspect.fingerprint, None)
            self._past[suspect.fingerprint] = _Past(
                suspect.strikes, suspect.excuses_used, is_stopped, is_blamed, now
            )
        if is_blamed:
            return SuspectRequest(
                f"{suspect.losses} agents were lost while they had this request, "
                "so it is sent to no other"
            )
        if is_stopped:
            return Unavailable("several agents were lost before they could answer")
        return None

    def _was_alone(self, suspect: Suspect, agent: AgentView) -> bool:
        """Return whether every other request on the agent had made progress."""
        loads = agent.state.gauges.load
        if any(load.prompts for router, load in loads.items() if router != self._router):
            return False
        there = [other.request for other, where in self._unproven.items() if where is agent]
        there += [request for _, request, where in self._lately_lost if where is agent]
        return all(request is suspect.request for request in there)
