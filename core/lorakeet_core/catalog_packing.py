"""The catalog as bytes. Its adapters are in shards, so that a router decodes only what changed."""

import asyncio
import zlib
from dataclasses import dataclass, replace

from lorakeet_core.catalog import Access, Catalog, CatalogEntry
from lorakeet_core.codec import decode, encode

SHARDS = 256

Entries = dict[str, CatalogEntry]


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


class Unpacker:
    def __init__(self) -> None:
        self._decoded: dict[bytes, Entries] = {}
        self._access = b"", Access()

    async def unpack(self, data: bytes) -> Catalog:
        packed, decoded = decode(_Packed, data), {}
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
