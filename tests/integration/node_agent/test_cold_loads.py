"""A revision is checked whole once, and damage after that is still found."""

from unittest import mock

from lorakeet_node_agent.adapters import store
from support.agents import PROMPT


async def test_a_checked_revision_is_loaded_again_without_the_checks(start, known, references):
    async with start(adapters={"ramSize": 0}) as one:
        await one.desire(*known.values())
        for name in "abc":
            await one.generate(known[name])
        with (
            mock.patch.object(one.engine, "read_adapter", side_effect=AssertionError),
            mock.patch.object(store, "revision_digest", side_effect=AssertionError),
        ):
            reply, _ = await one.generate(known["a"], salt="cold")
        assert reply == references["a"].greedy(PROMPT, 8)
        assert one.agent.pool.loads_by_origin["disk"] == 1


async def test_the_store_finds_damage_after_it_has_found_a_copy_sound(start, known):
    async with start() as one:
        await one.desire(known["a"])
        await one.generate(known["a"])
        files = one.agent.store
        digest = known["a"].id.digest
        assert await files.verify(digest)
        with mock.patch.object(store, "revision_digest", side_effect=AssertionError):
            assert await files.verify(digest)
        config = files.path(digest) / "adapter_config.json"
        config.write_bytes(config.read_bytes().replace(b'"r"', b'"s"'))
        assert not await files.verify(digest)
        assert digest not in files
