"""A catalog that is read as a change to the last one equals the catalog that was published."""

import random

import pytest

from lorakeet_core.catalog import store
from lorakeet_core.catalog.store import BODY, CatalogUnpacker, pack
from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.catalog import Access, ApiKey, Catalog, CatalogEntry
from lorakeet_core.protocol.common import Stamp

STATUS = AdapterStatus(*[Condition(True, "Yes")] * 3)


def entry(priority):
    return CatalogEntry("default", priority, 1.0, STATUS)


@pytest.mark.parametrize("seed", range(5))
async def test_any_run_of_changes_gives_each_catalog_whole_and_in_order(seed, monkeypatch):
    monkeypatch.setattr(store, "SHARDS", 8)
    rng = random.Random(seed)
    unpacker = CatalogUnpacker()
    adapters = {}
    for sequence in range(100):
        for number in rng.sample(range(40), rng.choice([0, 1, 2, 30])):
            adapters[f"team/{number}"] = entry(rng.randrange(2))
            if rng.random() < 0.4:
                del adapters[f"team/{number}"]
        access = Access(True, {rng.choice("aab"): ApiKey("team", "keys/a")})
        catalog = Catalog(Stamp(1, sequence), adapters=dict(adapters), access=access)
        if rng.random() < 0.2:
            continue  # A slow router skips some.
        fields = {k: v for k, v in pack(catalog).items() if k not in unpacker.known_fields}
        if len(fields) > 1 and rng.random() < 0.2:
            lost = rng.choice([name for name in fields if name != BODY])
            with pytest.raises(ProtocolError, match="missing"):
                await unpacker.unpack({k: v for k, v in fields.items() if k != lost})
        found = await unpacker.unpack(fields)
        assert found == catalog and list(found.adapters) == sorted(adapters)
