"""The catalog's store for one process, and the catalog as the fields of a Redis hash."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Protocol, TypeVar

from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol.catalog import Access, Catalog, CatalogEntry
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.runtime.batches import batches
from lorakeet_core.runtime.tasks import Notifier

SHARDS = 256
BODY = b"body"
_ENTRIES_AT_A_TIME = 500

Entries = dict[str, CatalogEntry]
Fields = dict[bytes, bytes]

T = TypeVar("T")


class CatalogFeed(Protocol):
    def watch(self) -> AsyncIterator[Catalog]:
        """Yield the newest catalog, then each newer one. A slow reader skips those in between."""


class LocalCatalogStore:
    """The store for an operator and a router that share a process."""

    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._changed = Notifier()

    async def publish(self, catalog: Catalog) -> bool:
        """Store the catalog, or return False if the store already holds one that is as new."""
        if self._catalog is not None and catalog.stamp <= self._catalog.stamp:
            return False
        self._catalog = catalog
        self._changed.notify()
        return True

    async def watch(self) -> AsyncIterator[Catalog]:
        seen = None
        while True:
            while self._catalog is None or self._catalog is seen:
                await self._changed.wait()
            seen = self._catalog
            yield seen


@dataclass(frozen=True)
class _Body:
    """A catalog without its adapters and access, and the names of the fields that hold those."""

    rest: Catalog
    shards: list[bytes]
    access: bytes


def pack(catalog: Catalog) -> Fields:
    """Encode a catalog in parts named by their hash, so that a router reads only what changed."""
    fields: Fields = {}

    def store(part: object) -> bytes:
        data = encode(part)
        name = sha256(data).hexdigest().encode()
        fields[name] = data
        return name

    shards: list[Entries] = [{} for _ in range(SHARDS)]
    for name, entry in catalog.adapters.items():
        shards[zlib.crc32(name.encode()) % SHARDS][name] = entry
    rest = replace(catalog, adapters={}, access=Access())
    body = _Body(rest, [store(shard) for shard in shards if shard], store(catalog.access))
    return fields | {BODY: encode(body)}


class CatalogUnpacker:
    """Decodes each catalog as a change to the last one, in short turns of the event loop."""

    def __init__(self) -> None:
        self._shards: dict[bytes, Entries] = {}
        self._adapters: Entries = {}
        self._access: dict[bytes, Access] = {}

    @property
    def known_fields(self) -> list[bytes]:
        """The next call of `unpack` does not need these."""
        return [*self._shards, *self._access]

    async def unpack(self, fields: Fields) -> Catalog:
        body = _read(_Body, fields, BODY)
        access = self._access.get(body.access) or _read(Access, fields, body.access)
        shards = {}
        changed: Entries = {}
        async for (name,) in batches(body.shards, 1):
            if (entries := self._shards.get(name)) is None:
                entries = _read(Entries, fields, name)
                changed |= entries
            shards[name] = entries
        outdated = [entries for name, entries in self._shards.items() if name not in shards]
        self._adapters = await _updated(self._adapters, outdated, changed)
        self._shards = shards
        self._access = {body.access: access}
        return replace(body.rest, adapters=self._adapters, access=access)


def _read(kind: type[T], fields: Fields, name: bytes) -> T:
    if name not in fields:
        raise ProtocolError("a part of the catalog is missing")
    return decode(kind, fields[name])


async def _updated(old: Entries, outdated: list[Entries], changed: Entries) -> Entries:
    """Return `old` with the entries of its outdated shards replaced, in the order of names."""
    adapters = old.copy()
    await asyncio.sleep(0)
    async for (shard,) in batches(outdated, 1):
        for name in shard:
            if name not in changed:
                del adapters[name]
    kept = len(adapters)
    async for entries in batches(changed.items(), _ENTRIES_AT_A_TIME):
        adapters.update(entries)
    await asyncio.sleep(0)
    if len(adapters) == kept:
        return adapters
    ordered: Entries = {}
    # Sorting is quick, since only the new names are out of order.
    async for names in batches(sorted(adapters), _ENTRIES_AT_A_TIME):
        ordered |= {name: adapters[name] for name in names}
    return ordered
