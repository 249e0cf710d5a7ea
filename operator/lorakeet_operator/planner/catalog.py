"""What routers are told of a plan."""

from lorakeet_core.adapter import AdapterStatus
from lorakeet_core.catalog import AgentAddress, CanaryEntry, Catalog, CatalogEntry, Problem
from lorakeet_core.names import BASE_MODEL_PREFIX, DEFAULT_NAMESPACE, DEFAULT_POOL
from lorakeet_core.settings import Settings
from lorakeet_core.wire import Stamp
from lorakeet_operator.planner.model import Record, Revision
from lorakeet_operator.planner.plan import Plan


def make_catalog(
    plan: Plan,
    settings: Settings,
    agents: tuple[AgentAddress, ...],
    problems: tuple[Problem, ...],
    *,
    with_history: bool,
) -> Catalog:
    base_models = {
        name: pool
        for pool, own in settings.pools.items()
        for name in (*own.base_names, BASE_MODEL_PREFIX + pool)
    }
    adapters = {
        name: _entry(record, plan.statuses[name], with_history)
        for name, record in plan.records.items()
    }
    shadowed = tuple(
        Problem(name, f"requests for the model {served!r} go to a base model, not to this")
        for served in base_models
        if (name := served if "/" in served else f"{DEFAULT_NAMESPACE}/{served}") in adapters
    )
    return Catalog(Stamp(), base_models, agents, adapters, problems + shadowed)


def _entry(record: Record, status: AdapterStatus, with_history: bool) -> CatalogEntry:
    if (serving := record.serving) is None:
        pool = record.spec.pool if record.spec else DEFAULT_POOL
        return CatalogEntry(pool, status.priority, record.created, status)
    canary = None
    if status.canary_revision and (tried := record.canary.serving):
        canary = CanaryEntry(
            tried.origin.pool,
            tried.digest,
            record.canary_percent,
            tried.tokenizer,
            _needs_own(tried),
        )
    return CatalogEntry(
        serving.origin.pool,
        status.priority,
        record.created,
        status,
        serving.tokenizer,
        _needs_own(serving),
        canary,
        record.history if with_history else (),
    )


def _needs_own(revision: Revision) -> bool:
    return revision.tokenizer == "adapter" and bool(revision.own_tokenizer)
