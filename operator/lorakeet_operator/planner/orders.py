"""What one adapter asks of the agents of one pool: its part of their desired states."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import LOWEST_PRIORITY
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision, ResolveRequest
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.source_uris import public_uri
from lorakeet_operator.planner.claims import rank_of
from lorakeet_operator.planner.model import Agents, Record, Revision, Rollout, Track
from lorakeet_operator.planner.placement import handover_pins
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.rollout import agents_to_warm, pins_to_take_over

_AWAITED = ("SourceNotFound", "SourceChanging")


class Pin(NamedTuple):
    rank: tuple[int, float, str]
    revision: RevisionId
    footprint: Footprint


@dataclass(slots=True)
class Orders:
    """What one agent is to do for one adapter, besides keeping its files."""

    pins: list[Pin] = field(default_factory=list)
    handovers: list[Pin] = field(default_factory=list)
    warm: list[RevisionId] = field(default_factory=list)
    trials: list[RevisionId] = field(default_factory=list)
    resolve: list[ResolveRequest] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    """This and `uris` are the credentials for the sources that it may be about to read."""
    uris: dict[str, str] = field(default_factory=dict, repr=False)
    is_needed: bool = False
    """Whether it is a former holder, with files or a pin that no other has taken over yet."""


@dataclass(slots=True)
class OrdersBuilder:
    """Builds on construction. The results are `known` and `orders`."""

    name: str
    record: Record
    pool: str
    engine: str
    agents: Agents
    policy: NamespacePolicy
    is_in_demand: bool
    saved_candidates: Container[str] | None
    known: list[KnownRevision] = field(default_factory=list)
    orders: dict[str, Orders] = field(default_factory=lambda: defaultdict(Orders))

    def __post_init__(self) -> None:
        if here := [r for r in self.record.revisions if r.origin.pool == self.pool]:
            self._add_known(here)
            self._pin_or_warm(here)
        if self.record.has_rollout:
            self._request_reads()

    def _add_known(self, here: list[Revision]) -> None:
        record = self.record
        placement = record.placement(here[0])
        # Agents evict by priority, so a suspended adapter would otherwise keep its slot and KV.
        priority = LOWEST_PRIORITY if record.is_suspended else self.policy.priority(record.spec)
        prefixes = self.policy.prefixes
        holders = placement.agents
        # The same files under two sources are one revision.
        distinct = {revision.digest: revision for revision in here}
        history = tuple([digest for digest in record.kept_digests if digest not in distinct])
        in_demand = len(holders) < len(self.agents) and self.is_in_demand
        for revision in distinct.values():
            key = revision.id(self.name)
            uri = revision.origin.uri
            secret = self._secret_key(revision.secret)
            self.known.append(
                KnownRevision(key, uri, priority, holders, prefixes, secret, history, in_demand)
            )
            history = ()  # Only an adapter's first revision carries its history.
            if secret or "?" in uri:
                for agent in holders:
                    if self.agents[agent].holding(key).level == "absent":
                        self._grant_credentials(agent, uri, secret)
        for agent in placement.leaving if placement.holders else ():
            self.orders[agent].is_needed = True

    def _pin_or_warm(self, here: list[Revision]) -> None:
        name = self.name
        record = self.record
        placement = record.placement(here[0])
        if not (placement.pins or record.has_rollout):
            return
        for revision in here:
            key = revision.id(name)
            if revision is record.serving:
                rank = rank_of(name, self.policy.priority(record.spec), record.created)
                pin = Pin(rank, key, revision.footprint or ONE_SLOT)
                for agent in placement.pins:
                    self.orders[agent].pins.append(pin)
                for agent in handover_pins(placement, key, self.agents):
                    self.orders[agent].handovers.append(pin)
            elif revision is record.candidate or revision is record.canary.candidate:
                for agent in agents_to_warm(name, record, revision, self.agents, self.engine):
                    self.orders[agent].warm.append(key)
                    if agent not in pins_to_take_over(record, revision):
                        self.orders[agent].trials.append(key)

    def _request_reads(self) -> None:
        record = self.record
        sources = record.spec.sources if record.spec else ()
        for track, source in zip((record.stable, record.canary), sources, strict=False):
            rollout = track.rollout
            if rollout is None or rollout.origin.pool != self.pool:
                continue
            if (candidate := track.candidate) is None:
                # A refused request stays, so that the agent keeps watching the source or its files.
                self._request_read(track, rollout)
                if fallback := rollout.fallback(source):
                    self._request_read(track, fallback)
            elif rollout.resolver and not self._is_saved(candidate):
                self.orders[rollout.resolver].unrecorded.append(rollout.order)

    def _is_saved(self, candidate: Revision) -> bool:
        return self.saved_candidates is None or candidate.digest in self.saved_candidates

    def _request_read(self, track: Track, rollout: Rollout) -> None:
        if not rollout.resolver or (rollout.is_final and not rollout.first_digest):
            return
        wanted = rollout.recall or rollout.origin
        secret = self._secret_key(rollout.secret)
        self.orders[rollout.resolver].resolve.append(
            ResolveRequest(
                rollout.order,
                wanted.uri,
                self.policy.prefixes,
                self.name,
                secret,
                wanted.digest,
                recall=bool(rollout.recall),
                once=bool(self.record.serving) and not wanted.digest,
                first_digest=rollout.first_digest,
                is_awaited=rollout.refusal is not None and rollout.refusal.code in _AWAITED,
                may_be_archived=bool(wanted.digest) and not track.serving,
            )
        )
        self._grant_credentials(rollout.resolver, wanted.uri, secret)

    def _grant_credentials(self, agent: str, uri: str, secret: str | None) -> None:
        if secret:
            self.orders[agent].secrets.append(secret)
        for source in self.record.spec.sources if self.record.spec else ():
            if source.uri != uri and public_uri(source.uri) == uri:
                self.orders[agent].uris[f"{self.name} {uri}"] = source.uri

    def _secret_key(self, secret: str | None) -> str | None:
        # An Adapter reaches only the Secrets of its own namespace.
        return f"{namespace_of(self.name)}/{secret}" if secret else None
