"""One agent's room for pins, while a pass of the planner grants them from the highest rank down."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_operator.planner.claims import Claim


class AgentPins:
    def __init__(self, room: Footprint, incumbents: list[Claim]) -> None:
        """The incumbents are the claims that have a pin here now, best first."""
        self.room = room
        self.granted: dict[str, Claim] = {}
        self.left = room
        """The room that is not granted. Incumbents whose turn has not come may have it now."""
        self._incumbents = incumbents
        self._next = 0
        self._harms: dict[Footprint, tuple[float, ...]] = {}
        self._weakest_first: list[Claim] = []
        """The granted claims, or empty if they have changed since they were last sorted."""
        self._plan(Footprint.total(claim.footprint for claim in incumbents))

    def settle_incumbent(self, *, may_stay: bool) -> bool:
        """Give the best of the incumbents its turn, and return whether it keeps its pin."""
        claim = self._incumbents[self._next]
        self._next += 1
        self._weakest_first = []
        self._harms.clear()
        if may_stay and claim.footprint.fits_in(self.left):
            self.granted[claim.name] = claim
            self.left = self.left.minus(claim.footprint)
            return True
        self._plan(self.planned.minus(claim.footprint))
        return False

    def add(self, claim: Claim) -> None:
        self.granted[claim.name] = claim
        self.left = self.left.minus(claim.footprint)
        self._plan(self.planned.plus(claim.footprint))

    def remove(self, claim: Claim) -> None:
        del self.granted[claim.name]
        self.left = self.left.plus(claim.footprint)
        self._plan(self.planned.minus(claim.footprint))

    def has_free(self, need: Footprint) -> bool:
        """Say whether a new pin would displace none."""
        return need.fits_in(self._free)

    def rival(self, need: Footprint) -> Claim | None:
        """Return the granted claim that a new pin must outrank, if the agent could ever hold it."""
        if not self._weakest_first:
            self._weakest_first = sorted(self.granted.values(), key=lambda c: c.rank, reverse=True)
        left = self.left
        for claim in self._weakest_first:
            left = left.plus(claim.footprint)
            if need.fits_in(left):
                return claim
        return None

    def harm(self, need: Footprint) -> tuple[float, ...]:
        """Score a new pin by the best incumbent that it displaces. Empty is none, or no fit."""
        if need not in self._harms:
            self._harms[need] = self._harm(need) if need.fits_in(self.left) else ()
        return self._harms[need]

    def _harm(self, need: Footprint) -> tuple[float, ...]:
        staying = min(
            bisect_right(totals, totals[self._next] + left) - 1
            for totals, left in zip(self._running_totals, self.left.minus(need), strict=True)
        )
        if not (count := len(self._incumbents) - staying):
            return ()
        victim = self._incumbents[staying]
        return victim.priority, -victim.created, count

    @cached_property
    def _running_totals(self) -> list[list[int]]:
        """For each resource, what the first 0, 1, 2 and so on of the incumbents take."""
        footprints = (Footprint(), *(claim.footprint for claim in self._incumbents))
        return [list(accumulate(amounts)) for amounts in zip(*footprints, strict=True)]

    def _plan(self, planned: Footprint) -> None:
        """Note what the granted claims and the incumbents take, which may exceed the room."""
        self.planned = planned
        self.load = planned.share_of(self.room)
        self._free = self.room.minus(planned)
        self._weakest_first = []
        self._harms.clear()
