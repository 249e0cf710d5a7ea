"""Grants one pool's pins by size, from the highest rank down, spread over zones and nodes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.quantities import format_size
from lorakeet_operator.planner.agent_pins import AgentPins
from lorakeet_operator.planner.claims import Claim, Topology
from lorakeet_operator.planner.sizes import why_too_large

# No pin moves to an agent that is nearly as full, or every change would move some small ones.
_NEARLY = 0.95


class PinScheduler:
    """Schedules on construction. The results are `agents_of`, `shortfalls` and `outranked_by`."""

    def __init__(
        self, ranked: list[Claim], rooms: Mapping[str, Footprint], topology: Topology
    ) -> None:
        self.agents_of: dict[str, list[str]] = {}
        self.shortfalls: dict[str, Failure] = {}
        self.outranked_by: dict[str, str] = {}
        self._topology = topology
        self._rooms = Counter(room for room in rooms.values() if room.slots)
        self._held = {claim.name: self._held_by(claim, rooms) for claim in ranked}
        incumbents: dict[str, list[Claim]] = {agent: [] for agent in rooms}
        for claim in ranked:
            for agent in self._held[claim.name]:
                incumbents[agent].append(claim)
        self._agents = {agent: AgentPins(room, incumbents[agent]) for agent, room in rooms.items()}
        self._smallest = Footprint.least(claim.footprint for claim in ranked)
        # The agents that have room left for some claim are here, with their loads.
        self._open: dict[str, float] = {}
        # No room could be made for these sizes, so none is sought for larger ones of lower rank.
        self._hopeless: list[Footprint] = []
        self._winners: dict[str, Claim] = {}
        # For a size, this has the priority to beat on each agent, lowest first, until a pin moves.
        self._rivals: dict[Footprint, list[tuple[int, str]]] = {}
        self._namespace_pins: Counter[str] = Counter()
        for agent in rooms:
            self._rescore(agent)
        for claim in ranked:
            self._schedule(claim)
        self._rebalance()

    def _held_by(self, claim: Claim, rooms: Mapping[str, Footprint]) -> list[str]:
        held = [a for a in claim.previous.pins if a in rooms and a not in claim.failed_on]
        while len(held) > claim.replicas:
            held.remove(self._topology.most_crowded(held[::-1]))
        return held

    def _schedule(self, claim: Claim) -> None:
        agents = self.agents_of.setdefault(claim.name, [])
        allowed = claim.replicas
        if claim.max_pins is not None:
            allowed = min(allowed, claim.max_pins - self._namespace_pins[claim.namespace])
        for agent in self._held[claim.name]:
            if self._agents[agent].settle_incumbent(may_stay=len(agents) < allowed):
                agents.append(agent)
            self._rescore(agent)
        if not claim.awaits_size:
            self._add_pins(claim, allowed)
            self._spread(claim)
            if len(agents) < claim.replicas:
                shortfall = self._shortfall(claim, is_capped=len(agents) == allowed)
                self.shortfalls[claim.name] = shortfall
        self._namespace_pins[claim.namespace] += len(agents)
        if agents:
            self._winners[claim.name] = claim

    def _add_pins(self, claim: Claim, allowed: int) -> None:
        agents = self.agents_of[claim.name]
        need = claim.footprint
        while len(agents) < allowed and self._open:
            if any(size.fits_in(need) for size in self._hopeless):
                return
            chosen = self._topology.least_overlapping(self._open_to(claim), agents)
            if chosen is None and (chosen := self._make_room(claim)) is None:
                if not agents and not claim.failed_on:
                    self._hopeless.append(need)
                return
            self._grant(claim, chosen)

    def _rescore(self, agent: str) -> None:
        self._rivals.clear()
        pins = self._agents[agent]
        if self._smallest.fits_in(pins.left):
            self._open[agent] = pins.load
        else:
            self._open.pop(agent, None)

    def _open_to(self, claim: Claim) -> Iterator[str]:
        """Yield the agents that could pin a claim, best first."""
        return chain(self._with_free_room(claim), self._with_weaker_pins(claim))

    def _with_free_room(self, claim: Claim) -> Iterator[str]:
        """Yield the emptiest first. One with the claim's files wins a tie."""
        with_files = [agent for agent in claim.previous.holders if agent in self._open]
        for agent in sorted([*with_files, *self._open], key=self._open.__getitem__):
            if self._agents[agent].has_free(claim.footprint) and agent not in claim.failed_on:
                yield agent

    def _with_weaker_pins(self, claim: Claim) -> Iterator[str]:
        """Yield first the agent where the claim would displace the weakest, and then the fewest."""
        need = claim.footprint
        harms = {
            agent: harm
            for agent in (*claim.previous.holders, *self._open)
            if agent in self._open and agent not in claim.failed_on
            if (harm := self._agents[agent].harm(need))
        }
        yield from sorted(harms, key=harms.__getitem__)

    def _spread(self, claim: Claim) -> None:
        """Move apart the replicas that had to share a zone or a node, if there is free room now."""
        agents = self.agents_of[claim.name]
        while len(agents) > 1:
            crowded = self._topology.most_crowded(agents)
            others = [agent for agent in agents if agent != crowded]
            overlap = self._topology.overlap(crowded, others)
            if overlap == (0, 0):
                return
            better = self._topology.least_overlapping(self._with_free_room(claim), others)
            if better is None or self._topology.overlap(better, others) >= overlap:
                return
            self._move(claim, crowded, better)

    def _make_room(self, claim: Claim) -> str | None:
        """Move pins off one agent until the claim fits there, and return that agent.

        The pool's room may be in pieces that are too small, or on agents that have the claim.
        """
        need = claim.footprint
        if not need.fits_in(Footprint.total(self._agents[agent].left for agent in self._open)):
            return None
        agents = self.agents_of[claim.name]

        def preference(agent: str) -> tuple[object, ...]:
            lacking = need.minus(self._agents[agent].left).bytes
            has_files = agent in claim.previous.holders
            return self._topology.overlap(agent, agents), lacking, not has_files

        barred = {*agents, *claim.failed_on}
        able = [
            a for a, pins in self._agents.items() if a not in barred and need.fits_in(pins.room)
        ]
        return next((a for a in sorted(able, key=preference) if self._vacate(a, need)), None)

    def _vacate(self, agent: str, need: Footprint) -> bool:
        """Move enough of an agent's pins to leave this much room, or else move none."""
        pins = self._agents[agent]
        elsewhere = Footprint.most(self._agents[a].left for a in self._open if a != agent)
        movable = [claim for claim in pins.granted.values() if claim.footprint.fits_in(elsewhere)]
        if not need.fits_in(Footprint.total([pins.left, *(each.footprint for each in movable)])):
            return False
        movable.sort(key=lambda claim: claim.rank, reverse=True)
        moved = []
        # A move that crowds a pin's replicas into a zone or a node is the last resort.
        for may_crowd in (False, True):
            for claim in movable:
                frees_some = claim.footprint.overlaps(need.minus(pins.left))
                if claim.name not in pins.granted or claim.awaits_size or not frees_some:
                    continue
                if target := self._new_home(claim, agent, may_crowd=may_crowd):
                    self._move(claim, agent, target)
                    moved.append((claim, target))
                    if need.fits_in(pins.left):
                        return True
        for claim, target in moved:
            self._move(claim, target, agent)
        return False

    def _new_home(self, claim: Claim, source: str, *, may_crowd: bool) -> str | None:
        overlap = self._topology.overlap
        rest = [agent for agent in self.agents_of[claim.name] if agent != source]
        targets = (agent for agent in self._open_to(claim) if agent != source)
        target = self._topology.least_overlapping(targets, rest)
        if target and (may_crowd or overlap(target, rest) <= overlap(source, rest)):
            return target
        return None

    def _rebalance(self) -> None:
        """Even out the pins, or a rolling upgrade would leave its last agent with none."""
        # For a zone and a donor, this is the least load of an agent that could take no pin of it.
        # Unequal zones have many such pairs.
        stuck: dict[tuple[str, str], float] = {}
        while sum(
            self._move_one_pin_to(agent, stuck) for agent in sorted(self._open, key=self._load)
        ):
            pass

    def _move_one_pin_to(self, agent: str, stuck: dict[tuple[str, str], float]) -> bool:
        zone = self._topology.zone[agent]
        pins = self._agents[agent]
        threshold = max(pins.load / _NEARLY, pins.planned.plus(self._smallest).share_of(pins.room))
        for donor in sorted(self._agents, key=self._load, reverse=True):
            if self._load(donor) <= threshold:
                break
            if pins.load >= stuck.get((zone, donor), math.inf):
                continue
            granted = self._agents[donor].granted.values()
            sizes = {claim.footprint for claim in granted}
            sizes = {size for size in sizes if self._evens_out(size, donor, agent)}
            movable = (c for c in granted if c.footprint in sizes and not c.awaits_size)
            for claim in sorted(movable, key=lambda c: c.rank, reverse=True):
                others = self.agents_of[claim.name].copy()
                others.remove(donor)
                there, here = (self._topology.overlap(place, others) for place in (agent, donor))
                if there <= here and agent not in others and agent not in claim.failed_on:
                    self._move(claim, donor, agent)
                    return True
            stuck[zone, donor] = pins.load
        return False

    def _evens_out(self, size: Footprint, donor: str, taker: str) -> bool:
        """Say whether moving this much would lighten the donor, and leave the taker no fuller."""
        giving = self._agents[donor]
        taking = self._agents[taker]
        if not taking.has_free(size):
            return False
        lighter = giving.planned.minus(size).share_of(giving.room)
        return taking.planned.plus(size).share_of(taking.room) <= lighter < giving.load

    def _load(self, agent: str) -> float:
        return self._agents[agent].load

    def _move(self, claim: Claim, source: str, target: str) -> None:
        self._agents[source].remove(claim)
        self.agents_of[claim.name].remove(source)
        self._rescore(source)
        self._grant(claim, target)

    def _grant(self, claim: Claim, agent: str) -> None:
        self._agents[agent].add(claim)
        self.agents_of[claim.name].append(agent)
        self._rescore(agent)

    def _shortfall(self, claim: Claim, *, is_capped: bool) -> Failure:
        count = len(self.agents_of[claim.name])
        need = claim.footprint
        granted = f"{count} of {claim.replicas} replicas are pinned"
        if is_capped:
            return Failure(
                "NamespaceCap",
                f"{granted}: namespace {claim.namespace} may hold {claim.max_pins} pin(s) in this "
                "pool, which go to its highest priorities",
            )
        if not self._agents:
            return Failure("NoAgents", f"{granted}: no agent of the pool is up to take one")
        if not self._rooms:
            return Failure("PinsDisabled", f"{granted}: the pool's maxPinned is 0")
        if failed_on := sorted(
            agent
            for agent in claim.failed_on
            if agent in self._open and need.fits_in(self._agents[agent].left)
        ):
            cause = claim.failed_on[failed_on[0]].message
            return Failure("PinFailed", f"{granted}: on {failed_on[0]}, {cause}")
        too_small = [room for room in self._rooms if not need.fits_in(room)]
        capable = self._rooms.total() - sum(self._rooms[room] for room in too_small)
        if count == capable and too_small:
            return Failure("TooLargeToPin", f"{granted}: {why_too_large(need, max(too_small))}")
        if count == capable or not self._winners:
            return Failure("TooFewAgents", f"{granted}: the pool has {capable} agent(s) up")
        winner = self._winner_over(claim)
        self.outranked_by[claim.name] = winner.name
        cause = "hold all the pin slots"
        if self._has_slot_for(claim):
            cause = (
                f"leave less than the {format_size(need.bytes)} that it needs of the pins' memory"
            )
        message = (
            f"{granted}: it lost to {winner.name}. Adapters of higher priority than "
            f"{claim.priority}, or equal and older, {cause}"
        )
        if (to_beat := self._priority_to_beat(claim)) is not None:
            message += f". A priority above {to_beat} would win {'another' if count else 'a'} pin"
        return Failure("Outranked", message)

    def _priority_to_beat(self, claim: Claim) -> int | None:
        """Return the lowest that stands in its way on some agent. The winner's may be higher."""
        need = claim.footprint
        if need not in self._rivals:
            rivals = ((pins.rival(need), agent) for agent, pins in self._agents.items())
            self._rivals[need] = sorted((rival.priority, agent) for rival, agent in rivals if rival)
        barred = {*self.agents_of[claim.name], *claim.failed_on}
        return next((each for each, agent in self._rivals[need] if agent not in barred), None)

    def _has_slot_for(self, claim: Claim) -> bool:
        """Say whether it is memory that the claim lacks, and not a slot."""
        return claim.footprint.bytes > 0 and any(
            pins.left.slots and claim.name not in pins.granted for pins in self._agents.values()
        )

    def _winner_over(self, claim: Claim) -> Claim:
        """Return the claim that took its pin, or the one named before, or the weakest winner."""
        for agent in self._held[claim.name]:
            if agent not in self.agents_of[claim.name]:
                for other in reversed(self._agents[agent].granted.values()):
                    if agent not in other.previous.pins:
                        return other
        named = self._winners.get(claim.previous.outranked_by or "")
        return named or next(reversed(self._winners.values()))
