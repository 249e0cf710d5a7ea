import pytest

from lorakeet_node_agent.engines.native.memory_plan import spare_bytes

GIB = 2**30


@pytest.mark.parametrize(
    ("free", "share", "taken", "kv"),
    [(63, 80, 16, 55), (30, 80, 16, 22), (63, 40, 16, 20), (63, 10, 16, 2), (3, 16, 12, 1.5)],
    ids=["alone", "beside another program", "one of two", "above its share", "nearly full"],
)
def test_a_gpus_kv_takes_what_is_spare(free, share, taken, kv):
    assert spare_bytes(free * GIB, share * GIB, taken * GIB) == kv * GIB
