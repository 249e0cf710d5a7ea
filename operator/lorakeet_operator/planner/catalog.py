"""Builds the catalog: what routers are told of adapters, agents, API keys and tenants' limits."""

from collections.abc import Mapping, Sequence

from lorakeet_core.catalog.api_keys import KeySecret, gather_keys
from lorakeet_core.config.settings import Settings, TenantSettings
from lorakeet_core.names import DEFAULT_NAMESPACE, DEFAULT_POOL
from lorakeet_core.protocol.catalog import (
    Access,
    AgentAddress,
    CanaryEntry,
    Catalog,
    CatalogEntry,
    Problem,
    Routing,
    TenantLimits,
)
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.generate import DEFAULT_MAX_WAIT_SECONDS
from lorakeet_operator.planner.changes import changed_keys, updated
from lorakeet_operator.planner.plan import Plan


class CatalogEntries:
    """Each adapter's entry in the catalog. One is built again only if its plan has changed."""

    def __init__(self, *, with_history: bool) -> None:
        self._with_history = with_history
        self._plan = Plan({}, {}, {})
        self._entries: dict[str, CatalogEntry] = {}

    def of(self, plan: Plan) -> dict[str, CatalogEntry]:
        names = plan.changed_since(self._plan) | changed_keys(self._plan.aliases, plan.aliases)
        changes = {
            name: _entry(plan, name, self._with_history) if name in plan.records else None
            for name in names
        }
        self._plan = plan
        self._entries = updated(self._entries, changes)
        return self._entries


def make_catalog(
    adapters: dict[str, CatalogEntry],
    settings: Settings,
    agents: tuple[AgentAddress, ...],
    problems: Sequence[Problem],
    access: Access,
) -> Catalog:
    base_models = settings.base_models
    shadowed = (
        Problem(name, f"requests for the model {served!r} go to a base model, not to this")
        for served in base_models
        if (name := served if "/" in served else f"{DEFAULT_NAMESPACE}/{served}") in adapters
    )
    routing = Routing(**settings.routing.model_dump())
    return Catalog(Stamp(), base_models, agents, adapters, (*problems, *shadowed), access, routing)


def _entry(plan: Plan, name: str, with_history: bool) -> CatalogEntry:
    record = plan.records[name]
    status = plan.statuses[name]
    serving = record.serving
    wanted_pool = record.spec.pool if record.spec else DEFAULT_POOL
    canary = None
    if status.canary_revision and (own := record.canary.serving):
        canary = CanaryEntry(own.origin.pool, own.digest, record.canary_percent, own.tokenizer)
    return CatalogEntry(
        serving.origin.pool if serving else wanted_pool,
        status.priority,
        record.created,
        status,
        serving.tokenizer if serving else "base",
        canary,
        record.history if serving and with_history else (),
        tuple(plan.aliases.get(name, ())),
        tuple(record.spec.shared_with) if record.spec else (),
    )


def make_access(
    settings: Settings, secrets: Mapping[str, KeySecret], before: Access
) -> tuple[Access, list[Problem]]:
    """Return who may call the routers and how much, and what is wrong with the API keys."""
    if (required := settings.auth.require_keys) is None:
        # Revoking the last key must not let everyone in.
        required = before.requires_keys or bool(secrets)
    keys, problems = gather_keys(secrets if required else {})
    if required and not keys and settings.auth.require_keys is None:
        message = (
            "they are required, since some were given or a file may hold some, and none works. "
            "Give one, or set auth.requireKeys=false to let everyone in"
        )
        problems.append(Problem("API keys", message))
    limits = {name: _limits(settings.tenant(name)) for name in settings.tenants}
    return Access(required, keys, limits), problems


def _limits(tenant: TenantSettings) -> TenantLimits:
    return TenantLimits(
        None if tenant.pools is None else tuple(tenant.pools),
        tenant.requests_per_minute,
        tenant.tokens_per_minute,
        tenant.max_requests,
        tenant.max_wait or DEFAULT_MAX_WAIT_SECONDS,
    )
