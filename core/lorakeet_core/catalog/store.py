"""Carries the catalog from the operator to routers."""
# MERGED The catalog as bytes. Its adapters are in shards, so that a router decodes only what changed.

import asyncio
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Protocol

from lorakeet_core.protocol.catalog import Access, Catalog, CatalogEntry
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.runtime.tasks import Signal

SHARDS = 256

Entries = dict[str, CatalogEntry]


class CatalogFeed(Protocol):
    def watch(self) -> AsyncIterator[Catalog]:
        """The newest catalog, then each newer one. A slow reader skips those in between."""


class LocalCatalogStore:
    """The store for an operator and a router that share a process."""

    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._changed = Signal()

    async def publish(self, catalog: Catalog) -> bool:
        """False, and no change, if the store holds one as new already."""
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
    access: bytes = encode(Access())


def pack(catalog: Catalog) -> bytes:
    shards: list[Entries] = [{} for _ in range(SHARDS)]
    for name, entry in catalog.adapters.items():
        shards[zlib.crc32(name.encode()) % SHARDS][name] = entry
    rest = replace(catalog, adapters={}, access=Access())
    return encode(_Packed(rest, list(map(encode, filter(None, shards))), encode(catalog.access)))


class CatalogUnpacker:
    def __init__(self) -> None:
        self._decoded: dict[bytes, Entries] = {}
        self._access = b"", Access()

    async def unpack(self, data: bytes) -> Catalog:
        packed = decode(_Packed, data)
        decoded = {}
        adapters: Entries = {}
        for shard in packed.shards:
            if (entries := self._decoded.get(shard)) is None:
                entries = decode(Entries, shard)
                await asyncio.sleep(0)  # Tokens flow meanwhile.
            decoded[shard] = entries
            adapters |= entries
        self._decoded = decoded
        if packed.access != self._access[0]:
            self._access = packed.access, decode(Access, packed.access)
        adapters = {name: adapters[name] for name in sorted(adapters)}
        return replace(packed.rest, adapters=adapters, access=self._access[1])
