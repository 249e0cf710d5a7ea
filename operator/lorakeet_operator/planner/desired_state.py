"""Turns records into each agent's desired state."""
# MERGED Which credentials each agent gets: only those for a source that it may be about to read.

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

from lorakeet_core.config.settings import Settings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import (
    Credentials,
    DesiredState,
    KnownRevision,
    ResolveRequest,
    SourcePolicy,
)
from lorakeet_core.source_uris import public_uri
from lorakeet_operator.planner.claims import rank_of
from lorakeet_operator.planner.model import Record, Revision, Rollout, Snapshot, Track, revision_id
from lorakeet_operator.planner.placement import stopgap_pins
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.rollout import warmers

_AWAITED = ("SourceNotFound", "SourceChanging")


def source_policy(settings: Settings, home: str, installation: str) -> SourcePolicy:
    sources = settings.sources
    archive_secret = sources.archive_secret_ref
    endpoints = sources.s3_endpoints
    return SourcePolicy(
        sources.max_size,
        None if endpoints is None else tuple(endpoints),
        sources.archive_uri,
        f"{home}/{archive_secret.name}" if archive_secret else None,
        installation,
        sources.adopt_archive_of,
    )


class Keyring:
    def __init__(self, snapshot: Snapshot) -> None:
        self.policy = source_policy(snapshot.settings, snapshot.home, snapshot.installation)
        self._secrets = snapshot.secrets
        self._given: dict[str, Credentials] = defaultdict(Credentials)

    @staticmethod
    def key(adapter: str, secret: str | None) -> str | None:
        """An Adapter reaches only the Secrets of its own namespace."""
        return secret and f"{namespace_of(adapter)}/{secret}"

    def give(self, agent: str, adapter: str, record: Record, uri: str, key: str | None) -> None:
        self._give_secret(agent, key)
        for source in record.spec.sources if record.spec else ():
            if source.uri != uri and public_uri(source.uri) == uri:
                self._given[agent].uris[f"{adapter} {uri}"] = source.uri

    def of(self, agent: str) -> Credentials:
        self._give_secret(agent, self.policy.archive_secret)
        return self._given[agent]

    def _give_secret(self, agent: str, key: str | None) -> None:
        if key and key in self._secrets:
            self._given[agent].secrets[key] = self._secrets[key]


class PoolOrders:
    def __init__(
        self,
        pool: str,
        members: Mapping[AgentAddress, AgentState],
        snapshot: Snapshot,
        rules_of: Callable[[str], NamespacePolicy],
        in_demand: Container[str],
    ) -> None:
        self._pool = pool
        self._members = members
        self._rules_of = rules_of
        self._agents = {address.name: state for address, state in members.items()}
        self._engine = snapshot.settings.pools[pool].engine
        self._in_demand = in_demand
        self._keyring = Keyring(snapshot)
        self._everyone = sorted(snapshot.agents, key=lambda a: (a.pool != pool, a.name))
        self._known: list[KnownRevision] = []
        self._pin: dict[str, list[RevisionId]] = defaultdict(list)
        self._stopgaps: dict[str, list[RevisionId]] = defaultdict(list)
        self._warm: dict[str, list[RevisionId]] = defaultdict(list)
        self._resolve: dict[str, list[ResolveRequest]] = defaultdict(list)
        self._needed: set[str] = set()

    def write(
        self, records: Mapping[str, Record], shelved: tuple[str, ...]
    ) -> dict[AgentAddress, DesiredState]:
        for name, record in records.items():
            if here := [r for r in record.revisions if r.origin.pool == self._pool]:
                self._list(name, record, here)
                self._pin_or_warm(name, record, here)
            if record.rollout or record.canary.rollout:
                self._order_reads(name, record)
        self._keep_stopgaps(records)
        revisions = tuple(self._known)
        lingering = self._lingering()
        fatal_files = {each for state in self._agents.values() for each in state.info.fatal_files}
        return {
            address: DesiredState(
                revisions=revisions,
                pin=tuple(self._pin[address.name]),
                warm=tuple(self._warm[address.name]),
                resolve=tuple(self._resolve[address.name]),
                peers={peer.name: peer.url for peer in self._everyone if peer != address},
                released=state.gauges.leaving and address.name not in self._needed,
                sources=self._keyring.policy,
                credentials=self._keyring.of(address.name),
                lingering=lingering,
                shelved=shelved,
                fatal_files=tuple(sorted(fatal_files)),
            )
            for address, state in self._members.items()
        }

    def _lingering(self) -> tuple[RevisionId, ...]:
        in_use = {r for state in self._agents.values() for r in state.gauges.retired_in_use}
        return tuple(sorted(in_use, key=lambda revision: (revision.name, revision.digest)))

    def _list(self, name: str, record: Record, here: list[Revision]) -> None:
        rules = self._rules_of(name)
        placement = record.placement(here[0])
        priority = rules.priority(record.spec)
        holders = placement.agents
        # The same files under two sources are one revision.
        distinct = {revision.digest: revision for revision in here}
        history = tuple([digest for digest in record.kept_digests if digest not in distinct])
        in_demand = len(holders) < len(self._agents) and name in self._in_demand
        for revision in distinct.values():
            key = revision_id(name, revision)
            uri = revision.origin.uri
            secret = self._keyring.key(name, revision.secret)
            self._known.append(
                KnownRevision(
                    key, uri, priority, holders, rules.prefixes, secret, history, in_demand
                )
            )
            history = ()
            if secret or "?" in uri:
                for agent in self._lacking(key, holders):
                    self._keyring.give(agent, name, record, uri, secret)
        if placement.holders:
            self._needed.update(placement.leaving)

    def _lacking(self, revision: RevisionId, holders: Iterable[str]) -> list[str]:
        return [a for a in holders if self._agents[a].holding(revision).level == "absent"]

    def _pin_or_warm(self, name: str, record: Record, here: list[Revision]) -> None:
        placement = record.placement(here[0])
        if not (placement.pins or record.rollout or record.canary.rollout):
            return
        for revision in here:
            key = revision_id(name, revision)
            if revision is record.serving:
                for agent in placement.pins:
                    self._pin[agent].append(key)
                for agent in stopgap_pins(placement, key, self._agents):
                    self._stopgaps[agent].append(key)
            elif revision is record.candidate or revision is record.canary.candidate:
                for agent in warmers(name, record, revision, self._agents, self._engine):
                    self._warm[agent].append(key)

    def _order_reads(self, name: str, record: Record) -> None:
        sources = record.spec.sources if record.spec else ()
        for track, source in zip((record.stable, record.canary), sources, strict=False):
            # A refused order stays, so that the agent keeps watching the source, or its files.
            rollout = track.rollout
            if rollout and rollout.origin.pool == self._pool and not track.candidate:
                self._order(name, record, track, rollout)
                if fallback := rollout.fallback(source):
                    self._order(name, record, track, fallback)

    def _order(self, name: str, record: Record, track: Track, rollout: Rollout) -> None:
        if not rollout.resolver or (rollout.is_final and not rollout.first_digest):
            return
        wanted = rollout.recall or rollout.origin
        secret = self._keyring.key(name, rollout.secret)
        self._resolve[rollout.resolver].append(
            ResolveRequest(
                rollout.order,
                wanted.uri,
                self._rules_of(name).prefixes,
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
        self._keyring.give(rollout.resolver, name, record, wanted.uri, secret)

    def _keep_stopgaps(self, records: Mapping[str, Record]) -> None:
        """A pin that is on its way out keeps its slot from a lower one on its way in."""

        def rank(key: RevisionId) -> tuple[int, float, str]:
            record = records[key.name]
            return rank_of(key.name, self._rules_of(key.name).priority(record.spec), record.created)

        for agent, lingering in self._stopgaps.items():
            limit = self._agents[agent].info.max_pinned
            self._pin[agent] = sorted(self._pin[agent] + lingering, key=rank)[:limit]
