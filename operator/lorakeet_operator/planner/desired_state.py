"""Turns records into each agent's desired state."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lorakeet_core.config.settings import Settings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import (
    Credentials,
    DesiredState,
    KnownRevision,
    ResolveRequest,
    SourcePolicy,
)
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint, fitting
from lorakeet_core.source_uris import public_uri
from lorakeet_operator.planner.claims import rank_of
from lorakeet_operator.planner.model import Agents, Record, Revision, Rollout, Snapshot, Track
from lorakeet_operator.planner.placement import handover_pins
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.rollout import agents_to_warm, pins_to_take_over

_AWAITED = ("SourceNotFound", "SourceChanging")


def source_policy(settings: Settings, namespace: str, installation: str) -> SourcePolicy:
    sources = settings.sources
    archive_secret = sources.archive_secret_ref
    endpoints = sources.s3_endpoints
    return SourcePolicy(
        sources.max_size,
        None if endpoints is None else tuple(endpoints),
        sources.archive_uri,
        f"{namespace}/{archive_secret.name}" if archive_secret else None,
        installation,
        sources.adopt_archive_of,
    )


def _secret_key(adapter: str, secret: str | None) -> str | None:
    # An Adapter reaches only the Secrets of its own namespace.
    return f"{namespace_of(adapter)}/{secret}" if secret else None


class _Pin(NamedTuple):
    rank: tuple[int, float, str]
    revision: RevisionId
    footprint: Footprint


class _CredentialGrants:
    """Gives each agent only the credentials for the sources that it may be about to read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.policy = source_policy(snapshot.settings, snapshot.namespace, snapshot.installation)
        self._secrets = snapshot.secrets
        self._grants: dict[str, Credentials] = defaultdict(Credentials)

    def grant(self, agent: str, adapter: str, record: Record, uri: str, key: str | None) -> None:
        self._grant_secret(agent, key)
        for source in record.spec.sources if record.spec else ():
            if source.uri != uri and public_uri(source.uri) == uri:
                self._grants[agent].uris[f"{adapter} {uri}"] = source.uri

    def for_agent(self, agent: str) -> Credentials:
        self._grant_secret(agent, self.policy.archive_secret)
        return self._grants[agent]

    def _grant_secret(self, agent: str, key: str | None) -> None:
        if key and key in self._secrets:
            self._grants[agent].secrets[key] = self._secrets[key]


@dataclass
class DesiredStateBuilder:
    """Builds the desired states of one pool's agents."""

    pool: str
    agents: Agents
    snapshot: Snapshot
    policy_of: Callable[[str], NamespacePolicy]
    in_demand: Container[str]

    def __post_init__(self) -> None:
        self._engine = self.snapshot.settings.pools[self.pool].engine
        self._credentials = _CredentialGrants(self.snapshot)
        self._known: list[KnownRevision] = []
        self._pin: dict[str, list[_Pin]] = defaultdict(list)
        self._handovers: dict[str, list[_Pin]] = defaultdict(list)
        self._warm: dict[str, list[RevisionId]] = defaultdict(list)
        self._trials: dict[str, list[RevisionId]] = defaultdict(list)
        self._resolve: dict[str, list[ResolveRequest]] = defaultdict(list)
        # These former holders have files or pins that no other agent has taken over yet.
        self._needed: set[str] = set()

    def build(
        self, records: Mapping[str, Record], deleted_digests: tuple[str, ...]
    ) -> dict[AgentAddress, DesiredState]:
        for name, record in records.items():
            if here := [r for r in record.revisions if r.origin.pool == self.pool]:
                self._add_known(name, record, here)
                self._pin_or_warm(name, record, here)
            if record.has_rollout:
                self._request_reads(name, record)
        revisions = tuple(self._known)
        in_use = {r for state in self.agents.values() for r in state.gauges.retired_in_use}
        lingering = tuple(sorted(in_use, key=lambda revision: (revision.name, revision.digest)))
        fatal_files = {each for state in self.agents.values() for each in state.info.fatal_files}
        leaving = {name for name, state in self.agents.items() if state.gauges.leaving}
        everyone = sorted(self.snapshot.agents, key=lambda a: (a.pool != self.pool, a.name))
        return {
            address: DesiredState(
                revisions=revisions,
                pin=self._pins_of(address.name),
                warm=tuple(self._warm[address.name]),
                resolve=tuple(self._resolve[address.name]),
                peers={peer.name: peer.url for peer in everyone if peer != address},
                released=address.name in leaving and address.name not in self._needed,
                sources=self._credentials.policy,
                credentials=self._credentials.for_agent(address.name),
                lingering=lingering,
                shelved=deleted_digests,
                fatal_files=tuple(sorted(fatal_files)),
                trials=tuple(self._trials[address.name]),
            )
            for address in everyone
            if address.pool == self.pool
        }

    def _add_known(self, name: str, record: Record, here: list[Revision]) -> None:
        policy = self.policy_of(name)
        placement = record.placement(here[0])
        priority = policy.priority(record.spec)
        holders = placement.agents
        # The same files under two sources are one revision.
        distinct = {revision.digest: revision for revision in here}
        history = tuple([digest for digest in record.kept_digests if digest not in distinct])
        in_demand = len(holders) < len(self.agents) and name in self.in_demand
        for revision in distinct.values():
            key = revision.id(name)
            uri = revision.origin.uri
            secret = _secret_key(name, revision.secret)
            self._known.append(
                KnownRevision(
                    key, uri, priority, holders, policy.prefixes, secret, history, in_demand
                )
            )
            history = ()  # Only an adapter's first revision carries its history.
            if secret or "?" in uri:
                for agent in holders:
                    if self.agents[agent].holding(key).level == "absent":
                        self._credentials.grant(agent, name, record, uri, secret)
        if placement.holders:
            self._needed.update(placement.leaving)

    def _pin_or_warm(self, name: str, record: Record, here: list[Revision]) -> None:
        placement = record.placement(here[0])
        if not (placement.pins or record.has_rollout):
            return
        for revision in here:
            key = revision.id(name)
            if revision is record.serving:
                rank = rank_of(name, self.policy_of(name).priority(record.spec), record.created)
                pin = _Pin(rank, key, revision.footprint or ONE_SLOT)
                for agent in placement.pins:
                    self._pin[agent].append(pin)
                for agent in handover_pins(placement, key, self.agents):
                    self._handovers[agent].append(pin)
            elif revision is record.candidate or revision is record.canary.candidate:
                for agent in agents_to_warm(name, record, revision, self.agents, self._engine):
                    self._warm[agent].append(key)
                    if agent not in pins_to_take_over(record, revision):
                        self._trials[agent].append(key)

    def _request_reads(self, name: str, record: Record) -> None:
        sources = record.spec.sources if record.spec else ()
        for track, source in zip((record.stable, record.canary), sources, strict=False):
            # A refused request stays, so that the agent keeps watching the source or its files.
            rollout = track.rollout
            if rollout and rollout.origin.pool == self.pool and not track.candidate:
                self._request_read(name, record, track, rollout)
                if fallback := rollout.fallback(source):
                    self._request_read(name, record, track, fallback)

    def _request_read(self, name: str, record: Record, track: Track, rollout: Rollout) -> None:
        if not rollout.resolver or (rollout.is_final and not rollout.first_digest):
            return
        wanted = rollout.recall or rollout.origin
        secret = _secret_key(name, rollout.secret)
        self._resolve[rollout.resolver].append(
            ResolveRequest(
                rollout.order,
                wanted.uri,
                self.policy_of(name).prefixes,
                name,
                secret,
                wanted.digest,
                recall=bool(rollout.recall),
                once=bool(record.serving) and not wanted.digest,
                first_digest=rollout.first_digest,
                is_awaited=rollout.refusal is not None and rollout.refusal.code in _AWAITED,
                may_be_archived=bool(wanted.digest) and not track.serving,
            )
        )
        self._credentials.grant(rollout.resolver, name, record, wanted.uri, secret)

    def _pins_of(self, agent: str) -> tuple[RevisionId, ...]:
        """List the pins by rank, so that an agent that finds them too large leaves out the weakest.

        One that is being handed over keeps its room against a new one of lower rank.
        """
        outgoing = self._handovers[agent]
        pins = sorted(self._pin[agent] + outgoing, key=lambda pin: pin.rank)
        if outgoing:
            pins = fitting(pins, self.agents[agent].info.room_for_pins, lambda pin: pin.footprint)
        return tuple([pin.revision for pin in pins])
