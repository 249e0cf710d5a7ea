"""A router learns each model's sampling defaults from real agents, before its first request."""

import asyncio
import contextlib
import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.protocol.catalog import AgentAddress, Catalog
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.fleet.directory import Target
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.inference.models import Models
from support.waiting import until

OF_BASE = SamplingDefaults(temperature=0.6, top_p=0.9)
OWN = replace(OF_BASE, top_p=0.5, repetition_penalty=1.1)


@pytest.fixture
def model(tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "generation_config.json"
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
    return config.parent


@pytest.fixture
def tuned(known, tmp_path):
    folder = tmp_path / "sources/a"
    own = {"top_p": 0.5, "repetition_penalty": 1.1, "top_k": "many"}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return replace(known["a"], id=replace(known["a"].id, digest=revision_digest(folder)))


@contextlib.asynccontextmanager
async def router_of(*agents):
    catalogs = LocalCatalogStore()
    addresses = tuple(AgentAddress(a.agent.info.name, "default", a.url) for a in agents)
    await catalogs.publish(Catalog(agents=addresses))
    fleet = Fleet(agents[0].client, catalogs)
    models = Models(fleet, agents[0].client)
    running = asyncio.create_task(fleet.run())
    try:
        await until(lambda: len(fleet.live) == len(agents))
        yield fleet, models
    finally:
        running.cancel()
        await asyncio.wait([running])


@pytest.mark.parametrize("own_tokenizer", [True, False])
async def test_the_first_request_gets_them_and_later_ones_ask_no_agent(
    start, model, tiny_model, known, tuned, caplog, own_tokenizer
):
    async with start(model=model) as one, router_of(one) as (fleet, models):
        assert one.agent.info.tokenizer == bundle_digest(read_base_tokenizer(tiny_model).bundle)
        await one.desire(tuned, known["b"])
        base = await models.get(Target("default", None))
        assert base.sampling_defaults == OF_BASE
        for revision, expected in ((tuned.id, OWN), (known["b"].id, OF_BASE)):
            target = Target("default", revision, own_tokenizer)
            assert revision.digest not in one.agent.store
            served = await models.get(target)
            assert served.sampling_defaults == expected and served.tokenizer is base.tokenizer
            await until(lambda r=revision: fleet.pools["default"].holders(r))
            with mock.patch.object(one.client, "sampling_defaults", side_effect=AssertionError):
                assert (await models.get(target)).sampling_defaults == expected
    assert caplog.text.count("top_k in generation_config.json is not applied") == 1


async def test_an_agent_that_reports_no_defaults_is_not_believed_or_asked(start, model, tuned):
    target = Target("default", tuned.id)
    async with start("old", model=model) as old, start("new", model=model) as new:
        await old.desire(replace(tuned, holders=("old",)))
        await new.desire(tuned)
        await until(lambda: old.state.holding(tuned.id).vocab_size)
        for agents, expected in (((old,), SamplingDefaults()), ((old, new), OWN)):
            async with router_of(*agents) as (fleet, models):
                state = fleet.pools["default"].agents["old"].state
                state.info = replace(state.info, sampling_defaults=None)
                assert (await models.get(target)).sampling_defaults == expected
        assert tuned.id.digest in new.agent.store
