import random

import pytest

from lorakeet_core.protocol.block_keys import block_keys
from lorakeet_node_agent.engines.vllm.kv_events import BlockKeyMap

ROOT = bytes(32)
SIZE = 64


def stored(index, tokens, start=0, root=ROOT, **more):
    """As on the tapes. A hash is opaque, so any will do."""
    salt = index.salt(root)
    hashes = [hash((salt, *tokens[:end])) for end in range(SIZE, len(tokens) + 1, SIZE)]
    extras = [["adapter", salt], *[["adapter"]] * (len(hashes) - 1)]
    return {
        "type": "BlockStored",
        "block_hashes": hashes[start:],
        "parent_block_hash": hashes[start - 1] if start else None,
        "token_ids": tokens[start * SIZE : len(hashes) * SIZE],
        "block_size": SIZE,
        "medium": "GPU",
        "extra_keys": extras[start:],
    } | more


def removed(block_hash):
    return {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": "GPU"}


@pytest.mark.parametrize("seed", range(10))
def test_the_announced_keys_are_those_of_the_copies_that_are_left(seed):
    rng = random.Random(seed)
    index = BlockKeyMap(SIZE)
    copies = []
    announced = set()
    for _ in range(150):
        if copies and rng.random() < 0.7:
            index.apply([removed(copies.pop(rng.randrange(len(copies)))[0])])
        else:
            # From two halves of a block, so that blocks begin alike and come twice.
            tokens = [t for _ in range(rng.randint(2, 7)) for t in [rng.randrange(2)] * 32]
            index.apply([event := stored(index, tokens)])
            keys = block_keys(ROOT, tokens)
            copies += [(h, keys[4 * at :][:4]) for at, h in enumerate(event["block_hashes"])]
        for key, is_held in index.take_changes().get("device", {}).items():
            (announced.add if is_held else announced.discard)(key)
        assert announced == {key for _, keys in copies for key in keys}
        assert index.held == len(copies)


def test_hits_are_whole_blocks_and_leave_a_token_to_run():
    index = BlockKeyMap(SIZE)
    tokens = list(range(192))
    index.apply([stored(index, tokens[:64]), stored(index, tokens, start=1)])
    prompts = [*tokens, 0], tokens, [*tokens[:120], 0, *tokens[121:]], tokens[:64]
    assert [index.hit_tokens(ROOT, p) for p in prompts] == [192, 128, 64, 0]
    assert not index.hit_tokens(b"\1" * 32, tokens)


def test_blocks_that_are_not_ours_are_passed_over():
    index = BlockKeyMap(SIZE, group=0)
    tokens = list(range(128))
    foreign = [
        stored(BlockKeyMap(SIZE), tokens),
        stored(index, tokens, extra_keys=None),
        stored(index, tokens, start=1),
        stored(index, tokens, group_idx=1),
        stored(index, tokens, medium="CPU"),
        stored(index, tokens, token_ids=tokens * 2),
        removed(5),
        {"type": "SomethingNew"},
    ]
    index.apply(foreign)
    assert not index.take_changes()


def in_window(index, tokens, blocks, start=0, **more):
    """As when every layer has a sliding window: all the tokens, and the hashes of only `blocks`."""
    whole = stored(index, tokens)
    event = stored(index, tokens, start, **more)
    event |= {key: whole[key][blocks] for key in ("block_hashes", "extra_keys")}
    return event | {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 128}


def test_a_prompt_longer_than_the_window_is_held_as_long_as_its_last_block():
    index = BlockKeyMap(SIZE)
    tokens = list(range(512))
    assert not index.tag(ROOT, tokens)
    index.apply([in_window(index, [7] * 128, slice(1))])
    assert index.hit_tokens(ROOT, [7] * 129) == 64 and not index.tag(ROOT, [7] * 128)
    tag = index.tag(ROOT, tokens)
    last = in_window(index, tokens, slice(5, 7), start=4, **tag)
    index.apply([in_window(index, tokens[:256], slice(0), **tag), last])
    assert index.hit_tokens(ROOT, [*tokens, 0]) == 448 and index.held == 3
    assert not index.hit_tokens(b"\1" * 32, tokens)
    # The next turn's window stands for the first turn's tokens too.
    longer = list(range(700))
    index.apply([in_window(index, longer, slice(8, 10), start=7, **index.tag(ROOT, longer))])
    index.apply(map(removed, last["block_hashes"]))
    assert index.hit_tokens(ROOT, longer) == 640
    index.apply([removed(stored(index, longer)["block_hashes"][-1])])
    assert not index.hit_tokens(ROOT, longer)


def test_a_cleared_cache_takes_back_every_key_and_changes_the_salt():
    index = BlockKeyMap(SIZE)
    tokens = list(range(64))
    salt = index.salt(ROOT)
    index.apply([stored(index, tokens), {"type": "AllBlocksCleared"}])
    assert index.take_changes() == {"device": dict.fromkeys(block_keys(ROOT, tokens), False)}
    assert index.salt(ROOT) != salt and len(salt) <= 128
