"""What an agent's orders mean for its KV tiers, and what its stream says of them."""

from dataclasses import replace

import pytest

from lorakeet_core.block_keys import block_keys, landmarks, root_key
from lorakeet_core.errors import SetupError
from lorakeet_core.settings import PoolSettings
from lorakeet_node_agent import cache_policy
from lorakeet_node_agent.tier_settings import tier_options
from support.models import BLOCK_BYTES, random_prompt
from support.tiers import files_in
from support.waiting import until

PROMPT = random_prompt(600)


@pytest.fixture(autouse=True)
def quick_updates(monkeypatch):
    monkeypatch.setattr(cache_policy, "UPDATE_SECONDS", 0.02)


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
    monkeypatch.setattr(cache_policy, "SETTLING_SECONDS", 0)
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
        standing = running.engine.cascade.standing
        await until(lambda: standing.ranks)
        assert sorted("abc", key=lambda name: standing.rank(known[name].id)) == ["c", "b", "a"]


@pytest.mark.parametrize("name", ["../other", "/etc", "..", "."])
def test_an_agents_name_cannot_lead_out_of_the_path(disk, name):
    with pytest.raises(SetupError, match="cannot name a folder"):
        tier_options(PoolSettings.model_validate({"model": "m"} | disk), name)


def test_a_size_of_0_is_off_and_a_disk_without_a_path_is_pointed_out(caplog):
    kv = {"ram": {"size": 0}, "fast": {"path": "/a", "size": 0}, "cold": {"size": "5Gi"}}
    options = tier_options(PoolSettings.model_validate({"model": "m", "kv": kv}), "one")
    assert (options.ram, options.disks) == (None, ())
    assert caplog.messages == ["kv.cold has settings but no path, so it is off"]
