"""Gathers the adapters' orders into each agent's desired state."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from lorakeet_core.config.secrets import Secret
from lorakeet_core.config.settings import Settings
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import (
    Credentials,
    DesiredState,
    KnownRevision,
    SourcePolicy,
)
from lorakeet_core.protocol.footprint import Footprint, fitting
from lorakeet_operator.planner.model import Agents, Snapshot
from lorakeet_operator.planner.orders import Orders, OrdersBuilder

_name_of = attrgetter("id.name")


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


class DesiredStates:
    """The desired states of one pool's agents. One that has not changed stays the same object."""

    def __init__(self, pool: str, snapshot: Snapshot) -> None:
        self._pool = pool
        self._policy = source_policy(snapshot.settings, snapshot.namespace, snapshot.installation)
        self._everyone = sorted(snapshot.agents, key=lambda a: (a.pool != pool, a.name))
        self._known: list[KnownRevision] = []
        """The pool's revisions, in the order of their adapters' names."""
        self._revisions: tuple[KnownRevision, ...] = ()
        self._orders: dict[str, dict[str, Orders]] = defaultdict(dict)
        """Each agent's orders, by adapter."""
        self._ordered: dict[str, tuple[str, ...]] = {}
        """The agents that each adapter has orders for."""
        self._secrets: dict[str, Secret] = {}
        self._shared: dict[str, Any] = {}
        self._own: dict[AgentAddress, DesiredState] = {}
        self._states: dict[AgentAddress, DesiredState] = {}

    def update(
        self,
        snapshot: Snapshot,
        agents: Agents,
        adapters: Mapping[str, OrdersBuilder | None],
        deleted_digests: tuple[str, ...],
    ) -> dict[AgentAddress, DesiredState]:
        """Take these adapters' orders, where None withdraws them, and return every state."""
        self._list_revisions(adapters)
        stale = self._take_orders(adapters)
        if self._secrets != snapshot.secrets:
            self._secrets = dict(snapshot.secrets)
            stale = set(agents)
        before = self._shared
        self._shared = self._shared_fields(snapshot, agents, deleted_digests)
        is_shared_new = self._shared != before
        for address in self._everyone[: len(agents)]:
            if is_own_new := address.name in stale or not before:
                self._own[address] = self._own_state(address, agents)
            if is_own_new or is_shared_new:
                self._states[address] = replace(self._own[address], **self._shared)
        return self._states

    def _list_revisions(self, adapters: Mapping[str, OrdersBuilder | None]) -> None:
        known = self._known
        has_changed = False
        for name in sorted(adapters):
            start = bisect_left(known, name, key=_name_of)
            own = slice(start, bisect_right(known, name, start, key=_name_of))
            revisions = built.known if (built := adapters[name]) else []
            if known[own] != revisions:
                known[own] = revisions
                has_changed = True
        if has_changed:
            self._revisions = tuple(known)

    def _take_orders(self, adapters: Mapping[str, OrdersBuilder | None]) -> set[str]:
        """Return the agents whose own orders have changed."""
        stale = set()
        for name, built in adapters.items():
            orders = built.orders if built else {}
            for agent in {*self._ordered.pop(name, ()), *orders}:
                before = self._orders[agent].pop(name, None)
                # Requests that compare as equal may still differ in what they pass on.
                if before != orders.get(agent) or (before and before.resolve):
                    stale.add(agent)
                if agent in orders:
                    self._orders[agent][name] = orders[agent]
            if orders:
                self._ordered[name] = tuple(orders)
        return stale

    def _shared_fields(
        self, snapshot: Snapshot, agents: Agents, deleted_digests: tuple[str, ...]
    ) -> dict[str, Any]:
        in_use = {r for state in agents.values() for r in state.gauges.retired_in_use}
        fatal_files = {each for state in agents.values() for each in state.info.fatal_files}
        return {
            "revisions": self._revisions,
            "keep_retired": snapshot.routers_behind,
            "overrides": dict((snapshot.overrides or {}).get(self._pool, {})),
            "overrides_unknown": snapshot.overrides is None,
            "lingering": tuple(sorted(in_use)),
            "shelved": deleted_digests,
            "fatal_files": tuple(sorted(fatal_files)),
        }

    def _own_state(self, address: AgentAddress, agents: Agents) -> DesiredState:
        state = agents[address.name]
        by_adapter = self._orders[address.name]
        orders = [by_adapter[name] for name in sorted(by_adapter)]
        # An agent gets only the credentials that it needs just now.
        keys = [*(key for each in orders for key in each.secrets), self._policy.archive_secret]
        credentials = Credentials(
            {key: self._secrets[key] for key in keys if key and key in self._secrets},
            {key: uri for each in orders for key, uri in each.uris.items()},
        )
        return DesiredState(
            pin=_pins_of(orders, state.info.room_for_pins),
            warm=tuple([revision for each in orders for revision in each.warm]),
            resolve=tuple([request for each in orders for request in each.resolve]),
            peers={peer.name: peer.url for peer in self._everyone if peer is not address},
            released=state.gauges.leaving and not any(each.is_needed for each in orders),
            sources=self._policy,
            credentials=credentials,
            trials=tuple([revision for each in orders for revision in each.trials]),
            unrecorded=tuple([order for each in orders for order in each.unrecorded]),
        )


def _pins_of(orders: list[Orders], room: Footprint) -> tuple[RevisionId, ...]:
    """List the pins by rank, so that an agent that finds them too large leaves out the weakest.

    One that is being handed over keeps its room against a new one of lower rank.
    """
    outgoing = [pin for each in orders for pin in each.handovers]
    pins = [pin for each in orders for pin in each.pins]
    pins = sorted(pins + outgoing, key=lambda pin: pin.rank)
    if outgoing:
        pins = fitting(pins, room, lambda pin: pin.footprint)
    return tuple([pin.revision for pin in pins])
