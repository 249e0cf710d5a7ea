"""What each model name means, and to whom."""
# MERGED Whether a request goes to an adapter's canary or to its stable revision.

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lorakeet_core.errors import (
    BadRequest,
    ModelNotFound,
    ModelNotReady,
    RequestError,
    Unavailable,
    quoted,
)
from lorakeet_core.names import EVERY_TENANT, namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Catalog, CatalogEntry
from lorakeet_core.protocol.digests import hash_fields
from lorakeet_router.tenants.auth import Caller

HEADER = "x-lorakeet-side"
STABLE = "stable"
CANARY = "canary"

_BASE_MODEL = 0, "lorakeet"


def parse_side(value: bytes | None) -> str | None:
    header = (value or b"").decode("latin-1")
    if (side := header.strip().lower()) not in ("", STABLE, CANARY):
        raise BadRequest(f"the header {HEADER} is {CANARY} or {STABLE}, not {quoted(header)}")
    return side or None


def side_of(adapter: str, tenant: str, opening: Iterable[tuple[str, str]], percent: int) -> str:
    """Every router agrees, and a higher percent takes no conversation from the canary."""
    fields = (("adapter", adapter), ("tenant", tenant), *opening)
    mark = hash_fields((label, text.encode()) for label, text in fields)
    return CANARY if int.from_bytes(mark[:8]) % 100 < percent else STABLE


@dataclass(frozen=True)
class Target:
    """What a model name means at one moment. A request keeps it to its last token."""

    pool: str
    revision: RevisionId | None
    own_tokenizer: bool = False
    """Whether to use the adapter's, if it has one."""
    side: str = STABLE

    @property
    def owner(self) -> str:
        return namespace_of(self.revision.name) if self.revision else ""


class Directory:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._aliases = {
            (namespace_of(name), alias): name
            for name, entry in catalog.adapters.items()
            for alias in entry.aliases
        }

    def resolve(
        self, model: str, caller: Caller, opening: Iterable[tuple[str, str]], side: str | None
    ) -> Target:
        """`side` is the one asked for, if any. With no canary, the stable revision answers."""
        if (pool := self.catalog.base_models.get(model)) and _may_use(caller, pool):
            return Target(pool, None)
        tenant = caller.tenant
        name = self._aliases.get((tenant, model), model if "/" in model else f"{tenant}/{model}")
        # Another tenant's looks just like one that does not exist.
        if (entry := self.catalog.adapters.get(name)) is None or not _may_call(caller, name, entry):
            raise ModelNotFound(
                f"there is no model {quoted(model)}; /v1/models lists them", param="model"
            )
        if entry.status.revision is None:
            cause = f": {entry.status.ready.message}" if _owns(caller, name) else ""
            raise ModelNotReady(f"{name} is not ready{cause}", param="model")
        canary = entry.canary
        if canary and (side or side_of(name, tenant, opening, canary.percent)) == CANARY:
            revision = RevisionId(name, canary.revision)
            own = canary.tokenizer == "adapter"
            target = Target(canary.pool, revision, own, CANARY)
            if _may_use(caller, canary.pool):
                return target
        revision = RevisionId(name, entry.status.revision)
        return Target(entry.pool, revision, entry.tokenizer == "adapter")

    def describe(self, model: str, caller: Caller) -> tuple[float, str]:
        """Its time of creation and its owner. It raises what a call would."""
        if revision := self.resolve(model, caller, (), STABLE).revision:
            return self.catalog.adapters[revision.name].created, namespace_of(revision.name)
        return _BASE_MODEL

    def models(self, caller: Caller) -> Iterator[tuple[str, float, str]]:
        """The name, time of creation and owner of each that it may call."""
        for name, pool in self.catalog.base_models.items():
            if _may_use(caller, pool):
                yield name, *_BASE_MODEL
        for name, entry in self.catalog.adapters.items():
            if entry.status.revision and _may_call(caller, name, entry):
                owner = namespace_of(name)
                for each in dict.fromkeys((name, *(entry.aliases * (owner == caller.tenant)))):
                    yield each, entry.created, owner


def as_shown_to(caller: Caller, target: Target | None, error: RequestError) -> RequestError:
    """An agent's word on an adapter may tell of its source, which is for its owner alone."""
    name = target.revision.name if target and target.revision else None
    if name and not _owns(caller, name) and error.status >= 500 and name in str(error):
        return Unavailable(f"{name} cannot be served now; its owner can see why")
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
