"""What the admin port derives from one catalog's adapters, which may be many thousands."""

import asyncio
import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import sha256

from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE, namespace_of
from lorakeet_core.protocol.catalog import Catalog, CatalogEntry
from lorakeet_core.runtime.batches import batches
from lorakeet_core.types import Json
from lorakeet_router.admin import tenant_view
from lorakeet_router.admin.views import adapter_row, describe_adapter
from lorakeet_router.fleet.directory import ADAPTERS_AT_A_TIME, Directory
from lorakeet_router.http.large_json import EncodedArray, encode_each

# Comparing a misspelt name with more adapters than this would take too long.
MAX_COMPARED = 200
_COMPARED_AT_A_TIME = 4


class AdapterIndex:
    """Each listing is made by one task, when first asked for, and shared by all who poll it."""

    def __init__(self, directory: Directory, tenant: str | None = None) -> None:
        self.catalog = directory.catalog
        self._aliases = directory.aliases
        self._namespace = tenant or DEFAULT_NAMESPACE
        self._fields = tenant_view.ADAPTER if tenant else None
        self._of_tenants: dict[str, AdapterIndex] = {}

    async def of_tenant(self, tenant: str) -> "AdapterIndex":
        """Return an index that knows only a tenant's adapters, so that it can tell of no other."""
        owned = await self._by_namespace
        if tenant not in self._of_tenants:
            directory = Directory(Catalog(adapters=owned.get(tenant, {})))
            self._of_tenants[tenant] = AdapterIndex(directory, tenant)
        return self._of_tenants[tenant]

    @cached_property
    def etag(self) -> asyncio.Task[str]:
        """A digest of the rows. The catalog's stamp would tell a tenant of the others' changes."""
        return asyncio.create_task(self._digest())

    @cached_property
    def rows(self) -> asyncio.Task[EncodedArray]:
        return self._encode(adapter_row)

    @cached_property
    def descriptions(self) -> asyncio.Task[EncodedArray]:
        return self._encode(describe_adapter)

    @cached_property
    def counts(self) -> asyncio.Task[Json]:
        return asyncio.create_task(self._count())

    @cached_property
    def _by_namespace(self) -> asyncio.Task[dict[str, dict[str, CatalogEntry]]]:
        return asyncio.create_task(self._group())

    def resolve(self, name: str) -> str | None:
        """Return the adapter for a name, a `namespace/alias`, or an alias in the viewer's own."""
        namespace, _, short = name.partition("/")
        meanings = (
            name,
            self._aliases.get((namespace, short)),
            self._aliases.get((self._namespace, name)),
            f"{self._namespace}/{name}",
        )
        return next((each for each in meanings if each in self.catalog.adapters), None)

    async def require(self, name: str) -> str:
        if found := self.resolve(name):
            return found
        hint = f" (did you mean {near!r}?)" if (near := await self._nearest(name)) else ""
        raise NotFound(f"there is no adapter {quoted(name)}{hint}")

    def _encode(self, describe: Callable[[str, CatalogEntry], Json]) -> asyncio.Task[EncodedArray]:
        def shown(adapter: tuple[str, CatalogEntry]) -> object:
            return tenant_view.keep(describe(*adapter), self._fields)

        adapters = batches(self.catalog.adapters.items(), ADAPTERS_AT_A_TIME)
        return asyncio.create_task(encode_each(adapters, shown))

    async def _digest(self) -> str:
        digest = sha256()
        async for (piece,) in batches((await self.rows).pieces, 1):
            digest.update(piece)
        return f'"{digest.hexdigest()[:32]}"'

    async def _group(self) -> dict[str, dict[str, CatalogEntry]]:
        owned: dict[str, dict[str, CatalogEntry]] = defaultdict(dict)
        async for adapters in batches(self.catalog.adapters.items(), ADAPTERS_AT_A_TIME):
            for name, entry in adapters:
                owned[namespace_of(name)][name] = tenant_view.without_rivals(entry)
        return owned

    async def _count(self) -> Json:
        counts = dict.fromkeys(("total", "ready", "suspended", "pinsUnmet", "canaries"), 0)
        async for entries in batches(self.catalog.adapters.values(), ADAPTERS_AT_A_TIME):
            counts["total"] += len(entries)
            counts["ready"] += sum(entry.status.ready.holds for entry in entries)
            counts["suspended"] += sum(entry.status.readiness == "suspended" for entry in entries)
            counts["pinsUnmet"] += sum(entry.status.pin_state == "unmet" for entry in entries)
            counts["canaries"] += sum(entry.canary is not None for entry in entries)
        return counts

    async def _nearest(self, name: str) -> str | None:
        """Find a similar name, ignoring the namespace, which makes all short names look alike."""
        namespace, _, short = name.partition("/")
        are_few = len(self.catalog.adapters) <= MAX_COMPARED
        # This maps each short name or alias, and then each namespace, to an adapter's full name.
        meanings: dict[str, dict[str, str]] = defaultdict(dict)
        async for adapters in batches(self.catalog.adapters.items(), ADAPTERS_AT_A_TIME):
            for full_name, entry in adapters:
                owner, _, bare = full_name.partition("/")
                for each in (bare, *entry.aliases):
                    if are_few or each in (short, name):
                        meanings[each][owner] = full_name
        same = [each for each in (short, name) if each in meanings]
        if not (close := same or await _closest((short or name)[:100], meanings)):
            return None
        return meanings[close[0]].get(namespace) or min(meanings[close[0]].values())


async def _closest(name: str, others: Iterable[str]) -> list[str]:
    best: list[str] = []
    async for some in batches(others, _COMPARED_AT_A_TIME):
        best = difflib.get_close_matches(name, best + some, 1, 0.65)
    return best
