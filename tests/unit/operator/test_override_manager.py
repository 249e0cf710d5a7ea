import json
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.desired_state import OverrideRequest
from lorakeet_core.protocol.state_stream import Gauges, OverrideStatus, TierStats
from lorakeet_operator.local.operator import StateFile
from lorakeet_operator.overrides import OverrideManager, SavedOverrides
from lorakeet_operator.reconciler import Reconciler
from support.fleets import INFO
from support.planning import World

# As this format's first version wrote it.
SAVED = '{"version": 1, "state": {"pools":{"a":{"kv.ram.size":"1Gi","kv.fast.enabled":true}}}}'


@pytest.fixture
def start(tmp_path):
    async def start(**kv):
        pools = {"a": {"model": "a", "kv": kv}, "b": {"model": "b"}}
        store = StateFile(tmp_path / "overrides.json", SavedOverrides)
        manager = OverrideManager(Settings.model_validate({"pools": pools}), store, lambda: None)
        assert await manager.refresh()
        return manager

    return start


async def change(manager, changes, agents=()):
    return await manager.change(OverrideRequest("a", changes), agents)


def agent(*needless, device_bytes=0):
    """A context takes 63 blocks of 1 KiB."""
    info = replace(INFO, device_bytes=device_bytes, max_model_len=1000)
    gauges = Gauges(tiers={"ram": TierStats(block_bytes=1024)})
    return AgentState(info, gauges=gauges, tuning=OverrideStatus(needless=needless))


async def test_overrides_add_up_outlive_the_operator_and_are_reset(start):
    manager = await start()
    await change(manager, {"kv.ram.size": "1024Mi", "kv.ram.slots": "9"})
    await change(manager, {"kv.ram.minTokens": "0"})
    manager = await start()
    wanted = {"kv.ram.size": "1Gi", "kv.ram.slots": 9, "kv.ram.minTokens": 0}
    assert manager.for_agents == {"a": wanted, "b": {}} and manager.tiers["a"].overrides == wanted
    await change(manager, {"kv.ram.slots": None, "kv.ram.size": "4096Mi", "kv.cold.ttl": None})
    assert (await start()).for_agents["a"] == {"kv.ram.minTokens": 0}


async def test_one_bad_setting_stops_them_all(start, tmp_path):
    manager = await start()
    changes = {"kv.ram.size": "1Gi", "kv.ram.slots": "x", "kv.device.size": "3Gi", "typo": None}
    refusals = await change(manager, changes, [None, agent(device_bytes=2 * 1024**3)])
    assert refusals.keys() == changes.keys() - {"kv.ram.size"}
    assert "allocated 2 GiB" in refusals["kv.device.size"]
    assert manager.for_agents["a"] == {} and not list(tmp_path.iterdir())


async def test_a_device_size_is_taken_only_if_agents_could_start_with_it(start):
    manager = await start(device={"size": "1Mi"})
    key = "kv.device.size"
    agents = [agent(device_bytes=2**20), agent(device_bytes=2**19)]
    for size, up, cause in (
        ("62Ki", agents, "at least 63Ki, to hold one context of 1,000 tokens"),
        ("0", agents, "at least 63Ki"),
        ("513Ki", agents, "allocated 512 KiB"),
        ("63Ki", [None], "no agent is up"),
    ):
        assert cause in (await change(manager, {key: size}, up))[key]
    for no_cap in ("auto", "1Mi"):
        assert not await change(manager, {key: "63Ki"}, agents) and manager.for_agents["a"]
        assert not await change(manager, {key: no_cap}) and not manager.for_agents["a"]


async def test_agents_keep_theirs_until_a_new_leader_has_read_them():
    world = World()
    store = AsyncMock()
    sent = []
    reconciler = Reconciler(world.settings, None, 1, AsyncMock(), store)
    reconciler.agent_watch.live.update(world.agents)
    reconciler.agent_sync.send = lambda desired, _: sent.extend(desired.values())
    saved = SavedOverrides({"default": {"kv.ram.slots": 2}})
    broken = SetupError("damaged")
    for read, is_unknown in ((broken, True), (saved, False), (broken, False)):
        store.read.side_effect = [read]
        assert await reconciler.overrides.refresh()
        await reconciler.reconcile()
        assert sent[-1].overrides_unknown == is_unknown
        assert is_unknown or sent[-1].overrides == saved.pools["default"]
        assert reconciler.failing["keep_overrides"]() == (read is broken)


async def test_what_cannot_be_saved_does_not_take_effect(start, tmp_path):
    manager = await start()
    (tmp_path / "overrides.draft").mkdir()
    with pytest.raises(Unreachable, match=r"overrides\.json"):
        await change(manager, {"kv.ram.size": "1Gi"})
    assert manager.for_agents["a"] == {}


async def test_one_made_permanent_goes_once_no_agent_needs_it(start):
    await change(await start(), {"kv.ram.size": "9Gi", "kv.ram.slots": 2})
    manager = await start(ram={"size": "9Gi"})
    new = agent("kv.ram.size", "kv.ram.slots")
    assert manager.tiers["a"].overrides == {"kv.ram.slots": 2}
    for agents in ([], [new, None], [new, agent()]):
        await manager.drop_needless({"a": agents})
        assert "kv.ram.size" in manager.for_agents["a"]
    await manager.drop_needless({"a": [new, new]})
    assert (await start()).for_agents["a"] == {"kv.ram.slots": 2}


async def test_one_that_no_longer_fits_is_named_and_the_rest_hold(start, tmp_path):
    (tmp_path / "overrides.json").write_text(SAVED)
    assert len((await start(fast={"path": "/kv", "enabled": False})).tiers["a"].overrides) == 2
    manager = await start()
    (problem,) = manager.problems
    assert "'kv.fast.enabled' is ignored: this disk has no folder" in problem.message
    assert manager.for_agents["a"] == {"kv.ram.size": "1Gi"}
    assert manager.tiers["a"].ignored == {"kv.fast.enabled": True}


async def test_one_that_cannot_apply_is_kept_until_it_is_reset(start, tmp_path):
    (tmp_path / "overrides.json").write_text(SAVED.replace('"a":{', '"a":{"kv.later":1,'))
    manager = await start(ram={"size": "1Gi"})
    await change(manager, {"kv.ram.slots": 2})
    await manager.drop_needless({"a": [agent("kv.ram.size")]})
    with_folder = await start(fast={"path": "/kv", "enabled": False})
    assert with_folder.for_agents["a"] == {"kv.fast.enabled": True, "kv.ram.slots": 2}
    assert not await change(manager, {"kv.fast.enabled": None, "kv.later": None})
    assert not manager.problems and not (await start()).problems


async def test_the_log_has_the_overrides_of_a_pool_that_is_gone(start, tmp_path, caplog):
    (tmp_path / "overrides.json").write_text(SAVED.replace('"a"', '"old"'))
    await change(await start(), {"kv.ram.slots": 2})
    assert "pool old is gone, and so are its overrides: {'kv.ram.size': '1Gi'" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [(SAVED[:40], "damaged"), (json.dumps({"version": 2}), "newer")]
)
async def test_a_file_that_cannot_be_read_is_not_taken_for_none(start, tmp_path, text, cause):
    (tmp_path / "overrides.json").write_text(text)
    with pytest.raises(SetupError, match=cause):
        await start()
