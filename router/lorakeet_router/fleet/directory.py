"""Resolves a model name for a caller: to a pool, and to an adapter's stable or canary revision."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from lorakeet_core import errors
from lorakeet_core.errors import RequestError, quoted
from lorakeet_core.names import EVERY_TENANT, namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Catalog, CatalogEntry
from lorakeet_core.protocol.digests import hash_fields
from lorakeet_core.runtime.batches import batches
from lorakeet_router.tenants.auth import Caller

SIDE_HEADER = "x-lorakeet-side"
STABLE = "stable"
CANARY = "canary"
ADAPTERS_AT_A_TIME = 50


class ModelCard(NamedTuple):
    name: str
    root: str
    """An adapter's full name, which tells its other names from other adapters."""
    created: float = 0
    owner: str = "lorakeet"


class Target(Struct, frozen=True, gc=False):
    """What a model name means at one moment. A request keeps it to its last token."""

    pool: str
    revision: RevisionId | None
    own_tokenizer: bool = False
    """If True, the adapter's own tokenizer is used, where it has one."""
    side: str = STABLE

    @property
    def owner(self) -> str:
        return namespace_of(self.revision.name) if self.revision else ""


class Directory:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.aliases = {
            (namespace_of(name), alias): name
            for name, entry in catalog.adapters.items()
            if entry.aliases
            for alias in entry.aliases
        }

    @cached_property
    def first_unsettled(self) -> str | None:
        """The first adapter that is neither ready nor refused, if there is any."""
        adapters = self.catalog.adapters
        return next((name for name, entry in adapters.items() if not entry.status.settled), None)

    def resolve(
        self, model: str, caller: Caller, opening: Iterable[tuple[str, str]], side: str | None
    ) -> Target:
        """Return a model's target. `side` is the client's choice, which needs a canary to count."""
        if (pool := self.catalog.base_models.get(model)) and _may_use(caller, pool):
            return Target(pool, None)
        tenant = caller.tenant
        name = self.full_name(model, tenant)
        # Another tenant's adapter looks just like one that does not exist.
        if (entry := self.catalog.adapters.get(name)) is None or not _may_call(caller, name, entry):
            raise errors.ModelNotFound(
                f"there is no model {quoted(model)}; /v1/models lists them", param="model"
            )
        if entry.status.is_suspended:
            remedy = ": remove spec.suspend to resume it" if _owns(caller, name) else ""
            raise errors.ModelSuspended(f"{name} is suspended{remedy}", param="model")
        if entry.status.revision is None:
            cause = f": {entry.status.ready.message}" if _owns(caller, name) else ""
            raise errors.ModelNotReady(f"{name} is not ready{cause}", param="model")
        canary = entry.canary
        is_canary = canary and (side or side_of(name, tenant, opening, canary.percent)) == CANARY
        if canary and is_canary and _may_use(caller, canary.pool):
            revision = RevisionId(name, canary.revision)
            return Target(canary.pool, revision, canary.tokenizer == "adapter", CANARY)
        revision = RevisionId(name, entry.status.revision)
        return Target(entry.pool, revision, entry.tokenizer == "adapter")

    def full_name(self, model: str, tenant: str) -> str:
        return self.aliases.get((tenant, model), model if "/" in model else f"{tenant}/{model}")

    def is_unplaced(self, target: Target) -> bool:
        """Return whether no agent has the target's adapter, as when its pool has just started."""
        entry = self.catalog.adapters.get(target.revision.name) if target.revision else None
        return bool(entry and entry.status.revision and not entry.status.serving.holds)

    def describe(self, model: str, caller: Caller) -> ModelCard:
        """Describe a model, or raise what a call to it would."""
        if revision := self.resolve(model, caller, (), STABLE).revision:
            name = revision.name
            return ModelCard(model, name, self.catalog.adapters[name].created, namespace_of(name))
        return ModelCard(model, model)

    async def models(self, caller: Caller) -> AsyncIterator[Iterable[ModelCard]]:
        """Describe each model that the caller may call, under each of its names, in batches."""
        bases = self.catalog.base_models
        yield [ModelCard(name, name) for name, pool in bases.items() if _may_use(caller, pool)]
        async for adapters in batches(self.catalog.adapters.items(), ADAPTERS_AT_A_TIME):
            yield self._cards(adapters, caller)

    def _cards(
        self, adapters: Iterable[tuple[str, CatalogEntry]], caller: Caller
    ) -> Iterator[ModelCard]:
        for name, entry in adapters:
            status = entry.status
            if status.revision and not status.is_suspended and _may_call(caller, name, entry):
                owner = namespace_of(name)
                short_names = self._short_names(name, entry) if owner == caller.tenant else ()
                for each in dict.fromkeys((name, *short_names)):
                    yield ModelCard(each, name, entry.created, owner)

    def _short_names(self, name: str, entry: CatalogEntry) -> Sequence[str]:
        """Return an adapter's aliases, and its bare name unless that means another model."""
        owner, _, bare = name.partition("/")
        is_taken = bare in self.catalog.base_models or (owner, bare) in self.aliases
        return entry.aliases if is_taken else (bare, *entry.aliases)


def parse_side(value: bytes | None) -> str | None:
    header = (value or b"").decode("latin-1")
    if (side := header.strip().lower()) not in ("", STABLE, CANARY):
        message = f"the header {SIDE_HEADER} is {CANARY} or {STABLE}, not {quoted(header)}"
        raise errors.BadRequest(message)
    return side or None


def side_of(adapter: str, tenant: str, opening: Iterable[tuple[str, str]], percent: int) -> str:
    """Pick a chat's side by a hash. All routers agree, and a higher percent only adds canaries."""
    fields = (("adapter", adapter), ("tenant", tenant), *opening)
    digest = hash_fields((label, text.encode()) for label, text in fields)
    return CANARY if int.from_bytes(digest[:8]) % 100 < percent else STABLE


def as_shown_to(caller: Caller | None, target: Target | None, error: RequestError) -> RequestError:
    """Hide an agent's error about an adapter from all but its owner: it may name the source."""
    name = target.revision.name if target and target.revision else None
    if caller and name and not _owns(caller, name) and error.status >= 500 and name in str(error):
        return errors.Unavailable(f"{name} cannot be served now; its owner can see why")
    return error


def _owns(caller: Caller, name: str) -> bool:
    return caller.key_id is None or namespace_of(name) == caller.tenant


def _may_use(caller: Caller, pool: str) -> bool:
    return caller.key_id is None or caller.limits.pools is None or pool in caller.limits.pools


def _may_call(caller: Caller, name: str, entry: CatalogEntry) -> bool:
    if _owns(caller, name):
        return True  # The operator holds an owner to its pools, and says so in the status.
    is_shared = caller.tenant in entry.shared_with or EVERY_TENANT in entry.shared_with
    return is_shared and _may_use(caller, entry.pool)
