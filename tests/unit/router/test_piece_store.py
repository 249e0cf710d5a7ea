"""The prompt cache keeps what is worth most when more chats are open than fit."""

import random
import time
import tracemalloc
from hashlib import sha256

import pytest

from lorakeet_core.runtime.fair_cache import IDLE_SECONDS
from lorakeet_router.text.piece_store import ENTRY_BYTES, PieceStore

ENTRY = b"t" * 300, b"k" * 60
PIECES = 20
FITTING = 40
CAPACITY = FITTING * PIECES * (ENTRY_BYTES + 360)


def keys_of(chat, pieces=PIECES):
    """Every chat starts with the same system prompt."""
    return [b"system", *(f"{chat}.{piece}".encode() for piece in range(1, pieces))]


def visit(store, chat, pieces=PIECES, tenant="a"):
    keys = keys_of(chat, pieces)
    hits = len(store.leading(tenant, keys))
    store.keep(tenant, keys, [ENTRY] * len(keys))
    assert store.size <= CAPACITY
    return hits


def hit_rate(store, chats):
    return sum(visit(store, chat) for chat in chats) / len(chats) / PIECES


@pytest.mark.parametrize("count", [40, 44, 60, 80, 200])
def test_chats_that_take_turns_keep_the_cache_full_of_use(count):
    store = PieceStore(CAPACITY)
    rates = [hit_rate(store, range(count)) for _ in range(6)]
    assert min(rates[2:]) > 0.95 * FITTING / count


def test_new_chats_displace_those_that_have_ended():
    store = PieceStore(CAPACITY)
    for _ in range(3):
        hit_rate(store, range(80))
    # Half of these were turned away a moment ago.
    later = [*range(100, 115), *range(20, 35)]
    assert [hit_rate(store, later) for _ in range(3)][-1] == 1


def test_a_chat_loses_its_end_first():
    store = PieceStore(CAPACITY)
    visit(store, "long", FITTING * PIECES - 10)
    visit(store, "short")
    assert len(store.leading("a", keys_of("long", FITTING * PIECES))) >= FITTING * PIECES - 21


def test_every_piece_can_be_reached_and_is_counted():
    rng = random.Random(0)
    store = PieceStore(CAPACITY)
    for _ in range(2000):
        visit(store, rng.randrange(60), rng.randint(1, 50), rng.choice("aaab"))
    reached = 0
    for tenant in "ab":
        hits = [len(store.leading(tenant, keys_of(chat, 50))) for chat in range(60)]
        reached += 1 + sum(hits) - len(hits)
    assert store.size == reached * (ENTRY_BYTES + 360) > 0.9 * CAPACITY


def test_a_tenant_finds_none_of_anothers_pieces():
    store = PieceStore(CAPACITY)
    assert [visit(store, 0, tenant=tenant) for tenant in "aba"] == [0, 0, PIECES]


def test_a_tenant_keeps_its_share_until_it_has_long_been_idle(monkeypatch):
    store = PieceStore(CAPACITY)
    for chat in range(10):
        visit(store, chat, tenant="quiet")
    assert [hit_rate(store, range(FITTING)) for _ in range(3)][-1] < 0.85
    assert len(store.leading("quiet", keys_of(0))) == PIECES
    later = time.monotonic_ns() + int(2 * IDLE_SECONDS * 1e9)
    monkeypatch.setattr(time, "monotonic_ns", lambda: later)
    assert [hit_rate(store, range(FITTING)) for _ in range(4)][-1] == 1


def test_the_budget_covers_what_python_spends():
    tracemalloc.start()
    try:
        store = PieceStore(2**20)
        for number in range(10_000):
            key = sha256(b"%d" % number).digest()
            store.keep("a", [key], [(key * 2, key[1:])])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2**19 < held < 1.05 * 2**20
