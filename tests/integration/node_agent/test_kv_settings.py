"""What an agent's desired state means for its KV tiers, and what its stream says of them."""

import logging
import os
from dataclasses import replace

import pytest

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import block_keys, landmarks, root_key
from lorakeet_core.protocol.state_stream import OverrideStatus
from lorakeet_node_agent.reconcile import kv_settings
from lorakeet_node_agent.reconcile.kv_settings import tier_options
from support.models import BLOCK_BYTES, random_prompt
from support.tiers import files_in
from support.waiting import until

PROMPT = random_prompt(600)


@pytest.fixture(autouse=True)
def quick_updates(monkeypatch):
    monkeypatch.setattr(kv_settings, "UPDATE_SECONDS", 0.02)


@pytest.fixture
def disk(tmp_path):
    return {"kv": {"fast": {"path": str(tmp_path / "kv")}, "restore": "always"}}


async def test_the_stream_carries_landmarks_and_rates(start, known, disk):
    async with start(kv_bytes=40 * BLOCK_BYTES, **disk) as running:
        await running.desire(known["a"])
        await running.generate(known["a"], prompt=PROMPT)
        await running.agent.flush(30)
        await running.generate(None, prompt=PROMPT)
        keys = block_keys(root_key(running.agent.info.model_identity, known["a"].id, "t"), PROMPT)
        expected = {keys[position] for position in landmarks(len(keys))}
        assert len(expected) == 6
        await until(lambda: running.landmarks.get("fast") == expected)
        assert expected <= running.landmarks["ram"]
        assert (await running.generate(known["a"], prompt=PROMPT))[1] == 592
        await until(lambda: running.state.gauges.tiers["ram"].restore_token)


async def test_a_deleted_adapters_files_go_but_not_on_an_operators_first_word(
    start, known, disk, tmp_path, monkeypatch
):
    async with start(**disk) as running:
        await running.desire(known["a"], known["b"])
        await running.generate(known["a"], prompt=PROMPT)
        await running.agent.flush(30)
        kept = files_in(tmp_path)
        await running.generate(known["b"], prompt=PROMPT)
        await running.agent.flush(30)
        everything = files_in(tmp_path)
    (tmp_path / "one/desired.json").unlink()
    async with start(**disk) as running:
        await running.desire()
        await running.agent.flush(30)
        assert files_in(tmp_path) == everything != kept
    monkeypatch.setattr(kv_settings, "SETTLING_SECONDS", 0)
    async with start(**disk) as running:
        await running.desire(known["a"])
        await until(lambda: files_in(tmp_path) == kept)


async def test_a_stop_saves_nothing_of_an_adapter_that_was_just_deleted(
    start, known, disk, tmp_path
):
    async with start(**disk) as running:
        await running.desire(known["a"])
        await running.generate(known["a"], prompt=PROMPT)
        await running.desire()
        await running.agent.flush(30)
    assert files_in(tmp_path) == []


async def test_a_pin_outranks_any_priority(start, known):
    async with start() as running:
        revisions = [replace(known["a"], priority=-1000), replace(known["b"], priority=1000)]
        await running.desire(*revisions, known["c"], pin=(known["a"].id,))
        policy = running.engine.kv_cache.store.policy
        await until(lambda: policy.ranks)
        assert sorted("abc", key=lambda name: policy.rank(known[name].id)) == ["c", "b", "a"]


async def override(running, overrides):
    await running.desire(overrides=overrides)
    await until(lambda: running.state.tuning.applied == overrides)


async def test_overrides_are_applied_or_refused_and_can_be_reset(start, disk, caplog):
    caplog.set_level(logging.INFO, "lorakeet_node_agent.reconcile.kv_settings")
    usable = {"kv.ram.size": "1Mi", "kv.ram.slots": 4096, "kv.fast.dailyWriteBudget": "1Gi"}
    bad = {"kv.device.size": "17Mi", "kv.cold.enabled": True, "kv.fast.ttl": "soon", "kv.x": 1}
    async with start(**disk) as running:

        def sizes():
            return {name: tier.size for name, tier in running.state.gauges.tiers.items()}

        await running.desire(overrides=usable | bad)
        await until(lambda: running.state.tuning.applied)
        tuning = running.state.tuning
        assert (tuning.applied, tuning.needless) == (usable, ("kv.ram.slots",))
        assert tuning.refusals.keys() == bad.keys() and "16Mi" in tuning.refusals["kv.device.size"]
        assert running.state.info.device_bytes == 2**24
        await until(lambda: sizes() == {"device": 2**24, "ram": 2**20, "fast": 20 * 2**30})
        assert running.state.gauges.tiers["fast"].budget_left == 2**30
        await override(running, {"kv.device.size": "1Mi", "kv.fast.enabled": False})
        await until(lambda: sizes() == {"device": 2**20, "ram": 2**32, "fast": 0})
        await override(running, {})
        await until(lambda: sizes() == {"device": 2**24, "ram": 2**32, "fast": 20 * 2**30})
        assert running.state.tuning == OverrideStatus()
    assert "kv.ram.size goes from 4Gi to 1Mi, overridden" in caplog.messages
    assert "kv.ram.size goes from 1Mi to 4Gi, as configured" in caplog.messages


async def test_an_engine_without_lower_tiers_refuses_overrides_with_the_cause(start):
    async with start() as running:
        running.engine.info = replace(running.engine.info, no_tiers_because="it has no connector")
        await running.desire(overrides={"kv.ram.size": "1Mi"})
        await until(lambda: running.state.tuning.refusals)
        assert running.state.tuning.applied == {}
        assert "it has no connector" in running.state.tuning.refusals["kv.ram.size"]


async def test_routers_learn_where_a_demoted_prefix_went(start, disk):
    async with start(kv_bytes=40 * BLOCK_BYTES, **disk) as running:
        tokens, _ = await running.generate(None, prompt=PROMPT)
        await override(running, {"kv.device.size": "0"})
        await until(lambda: running.landmarks["ram"] and not running.blocks)
        expected = set(running.landmarks["ram"])
        await override(running, {"kv.device.size": "0", "kv.ram.enabled": False})
        await until(lambda: running.landmarks == {"ram": set(), "fast": expected})
        assert await running.generate(None, prompt=PROMPT) == (tokens, 592)


async def test_a_restart_loses_nothing_that_an_override_made_room_for(start, tmp_path):
    small = {"kv": {"fast": {"path": str(tmp_path / "kv"), "size": "16Ki", "ttl": "1m"}}}
    larger = {"kv.fast.size": "1Gi", "kv.fast.ttl": "24h"}
    async with start(**small) as running:
        await override(running, larger)
        await running.generate(None, prompt=PROMPT)
        await running.agent.flush(30)
    files = files_in(tmp_path)
    assert files
    for file in files:
        os.utime(file, (0, file.stat().st_mtime - 3600))
    async with start(**small) as running:
        await until(lambda: running.state.tuning.applied == larger)
        await running.desire(overrides_unknown=True)
        assert running.agent.reconciler.overrides == larger
        await running.agent.flush(30)
    (tmp_path / "one/desired.json").unlink()
    async with start(**small) as running:
        await running.desire(overrides_unknown=True)
        assert running.agent.reconciler.overrides is None
        await running.agent.flush(30)
        await override(running, larger)
        await running.agent.flush(30)
        assert files_in(tmp_path) == files
        assert (tmp_path / "kv/one/fast/lorakeet.lock").read_text() == "86400.0\n"
        await running.desire()
        await until(lambda: not files_in(tmp_path))


async def test_a_bad_folder_that_is_switched_on_is_failing_and_stops_no_start(start, tmp_path):
    (tmp_path / "file").touch()
    off = {"kv": {"fast": {"path": str(tmp_path / "file"), "enabled": False}}}
    async with start(**off) as running:
        await override(running, {"kv.fast.enabled": True})
    async with start(**off) as running:
        await until(lambda: (fast := running.state.gauges.tiers.get("fast")) and fast.failing)
        assert (await running.generate(None))[0]
        await override(running, {})
        await until(lambda: not running.state.gauges.tiers["fast"].failing)


@pytest.mark.parametrize("name", ["../other", "/etc", "..", "."])
def test_an_agents_name_cannot_lead_out_of_the_path(disk, name):
    with pytest.raises(SetupError, match="cannot name a folder"):
        tier_options(PoolSettings.model_validate({"model": "m"} | disk), name)


def test_a_size_of_0_is_off_and_a_disk_without_a_path_is_pointed_out(caplog):
    kv = {"ram": {"size": 0}, "fast": {"path": "/a", "size": 0}, "cold": {"size": "5Gi"}}
    options = tier_options(PoolSettings.model_validate({"model": "m", "kv": kv}), "one")
    assert (options.ram.size, [(d.name, d.size) for d in options.disks]) == (0, [("fast", 0)])
    assert caplog.messages == ["kv.cold has settings but no path, so it is off"]
