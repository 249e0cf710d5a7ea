"""The index of blocks, against a set for each agent."""

import random

import pytest

from lorakeet_router.routing.prefix_index import BlockIndex


@pytest.mark.parametrize("seed", range(3))
def test_the_holders_of_a_block_are_the_agents_whose_set_has_it(seed):
    rng = random.Random(seed)
    keys = [rng.randbytes(32) for _ in range(500)]
    held = {1 << number: set() for number in (0, 1, 63, 64, 200)}
    index = BlockIndex()
    for _ in range(100):
        agent = rng.choice(list(held))
        some = rng.sample(keys, 100)
        if (action := rng.random()) < 0.5:
            index.add(some, agent)
            held[agent].update(some)
        elif action < 0.9:
            index.drop(some, agent)
            held[agent].difference_update(some)
        else:
            list(index.sweep(agent))
            held[agent].clear()
        for key in keys:
            assert index.holders(key) == sum(bit for bit, own in held.items() if key in own)
        assert len(index) == len(set().union(*held.values()))
