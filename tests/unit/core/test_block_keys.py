import hashlib
import itertools
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.protocol.block_keys import (
    Activation,
    RevisionId,
    block_keys,
    find_activation,
    pack_tokens,
    root_key,
)
from lorakeet_core.protocol.digests import revision_digest

MODEL = "sha256:" + "11" * 32
SQL = RevisionId("team-a/sql", "sha256:" + "22" * 32)
TOKENS = [*range(31), 2**32 - 1, 7]

# Stored KV is filed under these. If they change, KEY_VERSION must too.
GOLDEN = {
    (SQL, "team-a", None): [
        "f549bb94fb8268525a377a7d8d5a7a4ad41795a3e14c44ee2229bbcf435429f6",
        "d0cc0164b222092a594e3f20d9c365aa74653c1244690dfc97b7055d050066f2",
    ],
    (None, "default", "sél"): [
        "1bceb973e67afe9d805df240f8246c9e57508ef40a45a7452cd564e5701e62a9",
        "e8da5466e8121d6a726d6ac8de269d5c05f1efbb4876986c3e3bdbf635fe84bd",
    ],
}
GOLDEN_REVISION = "sha256:a97e5b2de4258d4ffdd7cf10e69dbd7b89a51c85d91dbe3fc1623f4b07e51cf1"


@pytest.mark.parametrize(("identity", "expected"), GOLDEN.items())
def test_golden_vectors(identity, expected):
    assert [key.hex() for key in block_keys(root_key(MODEL, *identity), TOKENS)] == expected


def test_an_activated_adapters_vectors_are_the_base_models_up_to_a_fork():
    shared, _ = map(bytes.fromhex, GOLDEN[None, "default", "sél"])
    parts = [b"parent", shared, b"adapter", SQL.name.encode(), b"revision", SQL.digest.encode()]
    parts += [b"activated-at", b"19"]
    fork = hashlib.sha256(b"".join(len(p).to_bytes(8, "little") + p for p in parts)).digest()
    own = hashlib.sha256(fork + pack_tokens(TOKENS[16:32])).digest()
    root = root_key(MODEL, None, "default", "sél")
    assert block_keys(root, TOKENS, Activation(SQL, 19)) == [shared, own]


@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 4))
def test_keys_cover_the_activation_from_its_block_on(position, other, cut):
    tokens = list(range(70))
    activation = Activation(SQL, position)
    keys = block_keys(b"root", tokens, activation)
    shared = position // 16
    rivals = [None, Activation(RevisionId("team-a/other", SQL.digest), position)]
    for rival in rivals:
        same = [a == b for a, b in zip(keys, block_keys(b"root", tokens, rival), strict=True)]
        assert same == [block < shared for block in range(4)]
    if other != position:
        assert not {*keys[shared:]} & {*block_keys(b"root", tokens, Activation(SQL, other))}
    parent = [b"root", *keys][cut]
    assert block_keys(parent, tokens[cut * 16 :], activation, cut) == keys[cut:]


# The bytes of these ids also match when they are shifted by part of a token.
SHIFTING_IDS = st.sampled_from([0, 1, 256, 65536])


@given(st.lists(SHIFTING_IDS, min_size=1, max_size=3), st.lists(SHIFTING_IDS, max_size=12))
def test_the_activation_is_where_peft_has_it(invocation, prompt):
    import torch
    from peft import LoraConfig
    from peft.tuners.lora.variants import calculate_alora_offsets

    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation)
    (offset,) = calculate_alora_offsets({"a": config}, "a", torch.tensor([prompt]))
    expected = offset and Activation(SQL, len(prompt) - offset)
    assert find_activation(SQL, invocation, pack_tokens(prompt)) == expected


def test_the_vectors_follow_from_the_documented_definition():
    parts = ["lorakeet-block-key", "1", "model", MODEL, "adapter", SQL.name]
    parts += ["revision", SQL.digest, "tenant", "team-a", "no-salt", ""]
    key = hashlib.sha256(b"".join(len(p).to_bytes(8, "little") + p.encode() for p in parts))
    for start, expected in zip((0, 16), GOLDEN[SQL, "team-a", None], strict=True):
        ids = b"".join(token.to_bytes(4, "little") for token in TOKENS[start : start + 16])
        key = hashlib.sha256(key.digest() + ids)
        assert key.hexdigest() == expected


def test_processes_that_load_adapters_in_opposite_orders_make_the_same_keys(
    tiny_model, tiny_adapters
):
    script = """
import sys
from pathlib import Path
from lorakeet_core.protocol.block_keys import RevisionId, root_key
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.engine import NativeEngine
import asyncio, queue

engine = NativeEngine(Path(sys.argv[1]), NativeOptions(2**20, slots=4, max_rank=16))
reports = queue.SimpleQueue()
engine.start(reports.put, reports.put)
for slot, folder in enumerate(map(Path, sys.argv[2:])):
    asyncio.run(engine.load_adapter(slot, asyncio.run(engine.read_adapter(folder))))
    revision = RevisionId("default/" + folder.name, revision_digest(folder))
    root = root_key(engine.info.model_identity, revision, "default")
    engine.submit(EngineRequest(folder.name, list(range(40)), SamplingParams(1), root, slot))
    while not (report := reports.get()).outputs:
        pass
    for key in report.blocks["device"]:
        print(folder.name, key.hex())
engine.stop()
"""

    def keys(hash_seed, folders):
        command = [sys.executable, "-c", script, tiny_model, *folders]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, env=env, text=True).splitlines()

    folders = list(tiny_adapters.values())
    forwards = keys("1", folders)
    backwards = keys("2", folders[::-1])
    assert forwards != backwards and sorted(forwards) == sorted(backwards)
    assert len({line.split()[1] for line in forwards}) == 2 * len(folders)


def test_no_two_identities_share_a_key():
    texts = ["a", "ab", "b", "no-adapter", "no-salt"]
    revisions = [None, *itertools.starmap(RevisionId, itertools.product(texts, texts))]
    identities = list(itertools.product(texts, revisions, texts, [None, "", *texts]))
    keys = {key for identity in identities for key in block_keys(root_key(*identity), TOKENS)}
    assert len(keys) == 2 * len(identities)


def test_an_empty_adapter_name_is_refused():
    with pytest.raises(ValueError, match="name"):
        RevisionId("", SQL.digest)


@given(st.lists(st.integers(0, 2**32 - 2), min_size=16, max_size=100), st.data())
def test_a_key_covers_its_block_and_all_before_it(tokens, data):
    index = data.draw(st.integers(0, len(tokens) - 1))
    changed = [token + (at == index) for at, token in enumerate(tokens)]
    keys = block_keys(b"root", tokens)
    others = block_keys(b"root", changed)
    assert [a == b for a, b in zip(keys, others, strict=True)] == [
        block < index // 16 for block in range(len(tokens) // 16)
    ]
    assert block_keys(keys[0], tokens[16:]) == keys[1:]


def test_a_revision_digest_covers_what_affects_inference_and_nothing_else(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    assert revision_digest(tmp_path) == GOLDEN_REVISION
    (tmp_path / "README.md").write_text("a model card")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("never chosen")
    os.utime(tmp_path / "adapter_config.json", (0, 0))
    seen = {revision_digest(tmp_path)}
    assert seen == {GOLDEN_REVISION}
    templates = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
    for name in ("adapter_config.json", "adapter_model.safetensors", *templates):
        (tmp_path / name).write_text("changed")
        seen.add(revision_digest(tmp_path))
    assert len(seen) == 5
