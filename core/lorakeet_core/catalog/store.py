"""The catalog's store for one process, and the catalog as the bytes that Redis holds."""

import asyncio
import functools
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Protocol

from lorakeet_core.protocol.catalog import Access, Catalog, CatalogEntry
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.runtime.tasks import Notifier

SHARDS = 256

Entries = dict[str, CatalogEntry]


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
class _Packed:
    rest: Catalog
    shards: list[bytes]
    access: bytes


def pack(catalog: Catalog) -> bytes:
    """Encode a catalog with its adapters in shards, so that a router decodes only what changed."""
    shards: list[Entries] = [{} for _ in range(SHARDS)]
    for name, entry in catalog.adapters.items():
        shards[zlib.crc32(name.encode()) % SHARDS][name] = entry
    rest = replace(catalog, adapters={}, access=Access())
    return encode(_Packed(rest, list(map(encode, filter(None, shards))), encode(catalog.access)))


class CatalogUnpacker:
    def __init__(self) -> None:
        self._decoded: dict[bytes, Entries] = {}
        self._decode_access = functools.lru_cache(maxsize=1)(functools.partial(decode, Access))

    async def unpack(self, data: bytes) -> Catalog:
        packed = decode(_Packed, data)
        decoded = {}
        adapters: Entries = {}
        for shard in packed.shards:
            if (entries := self._decoded.get(shard)) is None:
                entries = decode(Entries, shard)
                await asyncio.sleep(0)  # This lets the router stream tokens between shards.
            decoded[shard] = entries
            adapters |= entries
        self._decoded = decoded
        adapters = {name: adapters[name] for name in sorted(adapters)}
        return replace(packed.rest, adapters=adapters, access=self._decode_access(packed.access))
