"""What routers are told of a plan."""

from collections.abc import Sequence

from lorakeet_core.config.settings import Settings
from lorakeet_core.names import DEFAULT_NAMESPACE, DEFAULT_POOL
from lorakeet_core.protocol.adapter import AdapterStatus
from lorakeet_core.protocol.catalog import (
    Access,
    AgentAddress,
    CanaryEntry,
    Catalog,
    CatalogEntry,
    Problem,
    Routing,
)
from lorakeet_core.protocol.common import Stamp
from lorakeet_operator.planner.model import Record
from lorakeet_operator.planner.plan import Plan


def make_catalog(
    plan: Plan,
    settings: Settings,
    agents: tuple[AgentAddress, ...],
    problems: tuple[Problem, ...],
    access: Access,
    *,
    with_history: bool,
) -> Catalog:
    base_models = settings.base_models
    adapters = {
        name: _entry(record, plan.statuses[name], plan.aliases.get(name, ()), with_history)
        for name, record in plan.records.items()
    }
    shadowed = tuple(
        Problem(name, f"requests for the model {served!r} go to a base model, not to this")
        for served in base_models
        if (name := served if "/" in served else f"{DEFAULT_NAMESPACE}/{served}") in adapters
    )
    routing = Routing(**settings.routing.model_dump())
    return Catalog(Stamp(), base_models, agents, adapters, problems + shadowed, access, routing)


def _entry(
    record: Record, status: AdapterStatus, aliases: Sequence[str], with_history: bool
) -> CatalogEntry:
    names = tuple(aliases)
    shared_with = tuple(record.spec.shared_with) if record.spec else ()
    if (serving := record.serving) is None:
        pool = record.spec.pool if record.spec else DEFAULT_POOL
        return CatalogEntry(
            pool, status.priority, record.created, status, aliases=names, shared_with=shared_with
        )
    canary = None
    if status.canary_revision and (tried := record.canary.serving):
        canary = CanaryEntry(
            tried.origin.pool, tried.digest, record.canary_percent, tried.tokenizer
        )
    return CatalogEntry(
        serving.origin.pool,
        status.priority,
        record.created,
        status,
        serving.tokenizer,
        canary,
        record.history if with_history else (),
        names,
        shared_with,
    )
