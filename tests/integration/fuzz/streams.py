"""Fuzzes what an agent sends: its replies, and its state as far as a router's decisions."""

import math
import random
from collections import defaultdict
from dataclasses import replace

from integration.fuzz.mutations import mutate_messages
from integration.fuzz.target import Target, bounded
from lorakeet_core.client.generate import Call
from lorakeet_core.errors import Failure, ProtocolError, RequestError, Unavailable, error_from
from lorakeet_core.protocol import codec
from lorakeet_core.protocol.agent_state import apply_update
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.catalog import AgentAddress, Routing
from lorakeet_core.protocol.codec import StreamDecoder, decode, encode
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.generate import Logprobs, Output, SamplingParams, Timings
from lorakeet_core.protocol.link import Frame, Piece
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Load,
    OverrideStatus,
    Rates,
    Resolution,
    RevisionState,
    StateUpdate,
    TierStats,
)
from lorakeet_router.routing.pool import PoolView, Work

POLICIES = ("lorakeet", "round-robin", "least-loaded", "consistent-hash", "longest-prefix")
FUZZED = AgentAddress("fuzzed", "default")
SOUND = AgentAddress("sound", "default")
REVISION = RevisionId("team/sql", "sha256:1")
FAILURE = Unavailable("why").failure
KEYS = tuple(b"key %d" % at for at in range(4))
INFO = AgentInfo(1, "model", "tokenizer", 384, 4096, 4, 2, 1)
GAUGES = Gauges(
    load={"other": Load(5, 100, 100)},
    rates=Rates(0.03, 0.004, 0.002, 1.0, 0.1, 0.01),
    tiers={"ram": TierStats(drops={"size": 1}, restore_token=1e-5)},
)
SNAPSHOT = StateUpdate(
    "epoch",
    0,
    GAUGES,
    INFO,
    (RevisionState(REVISION, "ram"),),
    blocks=KEYS[:1],
    landmarks={"ram": KEYS[:2]},
)


def read_messages(kind: type, data: bytes) -> list:
    """Return the messages before the first fault, and check that no split changes them."""
    with bounded(data):
        messages = _read_in_pieces(kind, data, len(data) or 1)
    packed = list(map(encode, messages))  # Bytes are compared, since NaN differs from itself.
    assert list(map(encode, _read_in_pieces(kind, data, 1 + len(data) // 7))) == packed
    assert [encode(decode(kind, each)) for each in packed] == packed
    try:
        with bounded(data):
            only = decode(kind, data)
    except ProtocolError as error:
        assert len(str(error).encode()) < 4096
    else:
        assert [encode(only)] == packed
    return messages


def _read_in_pieces(kind: type, data: bytes, size: int) -> list:
    decoder = StreamDecoder()
    messages = []
    try:
        for at in range(0, len(data), size):
            decoder.feed(data[at : at + size])
            while (message := decoder.take(kind)) is not None:
                messages.append(message)
    except ProtocolError:
        pass
    return messages


def check_reply(data: bytes) -> bool:
    outputs = read_messages(Output, data)
    refusals = read_messages(Failure, data)
    frames = read_messages(Frame, data)
    for frame in frames:
        call = Call(outputs.append, math.inf)
        for _, item in frame.items:
            call.deliver(item)
    for output in outputs:
        assert encode(decode(Output, encode(output))) == encode(output)
    for failure in filter(None, (*refusals, *(output.failure for output in outputs))):
        error = error_from(failure)
        assert isinstance(error, RequestError) and str(error) == failure.message
    return bool(outputs or refusals or frames)


def check_state(data: bytes) -> bool:
    """No update that is accepted may keep a router from routing, or outlast its agent."""
    if not (updates := read_messages(StateUpdate, data)):
        return False
    pool = PoolView("us", random.Random(0))
    state = None
    pool.apply(SOUND, apply_update(None, SNAPSHOT), SNAPSHOT, 0.0)
    held = defaultdict(set)
    mentioned = set()
    for update in updates:
        try:
            state = apply_update(state, update)
        except ProtocolError:
            return False
        pool.apply(FUZZED, state, update, 0.0)
        pool.tick(0.0)
        agent = pool.agents[FUZZED.name]
        mentioned |= {*update.dropped_holdings, *(holding.id for holding in update.holdings)}
        assert all(pool.holders(r).get(agent) == state.holdings.get(r) for r in mentioned)
        assert state.resident == {r for r, each in state.holdings.items() if each.level == "slot"}
        assert not (state.gauges.closed and agent in pool.open)
        _follow_blocks(held, update)
        for tier, index in pool.prefix_index.tiers.items():
            for key in {*KEYS, *held[tier]}:
                assert bool(index.holders(key) & agent.bit) == (key in held[tier])
        _route(pool)
    pool.remove(FUZZED.name)
    assert all(set(pool.holders(revision)) <= set(pool.open) for revision in mentioned)
    _route(pool)
    return True


def _follow_blocks(held: dict[str, set[bytes]], update: StateUpdate) -> None:
    if update.info:
        held.clear()
    held[DEVICE] = held[DEVICE] - set(update.dropped_blocks) | set(update.blocks)
    for tier, keys in update.dropped_landmarks.items():
        held[tier] -= set(keys)
    for tier, keys in update.landmarks.items():
        held[tier] |= set(keys)


def _route(pool: PoolView) -> None:
    work = Work(REVISION, "team", len(KEYS) * BLOCK_TOKENS + 1, SamplingParams(9), lambda _: KEYS)
    for policy in POLICIES:
        flight = pool.assign(work, pool.open, Routing(policy), 0.0)
        for candidate in flight.context.candidates:
            assert 0 <= candidate.hit_tokens < work.prompt_tokens
            assert all(map(math.isfinite, _seconds(flight.context.terms(candidate))))
        pool.release(flight, 0.0)


def _seconds(terms) -> tuple[float, ...]:
    return terms.queue, terms.slot_wait, terms.restore, terms.first_token, terms.added_work


_CHANGES = (
    StateUpdate(
        "epoch",
        1,
        GAUGES,
        holdings=(RevisionState(REVISION, "slot", failure=FAILURE, vocab_size=400),),
        resolutions=(Resolution("order", "sha256:1"),),
        blocks=KEYS[1:],
        copies={"sha256:1": True},
        tuning=OverrideStatus({"kv.ram.size": 1}),
    ),
    StateUpdate(
        "epoch",
        2,
        replace(GAUGES, closed=True),
        dropped_holdings=(REVISION,),
        dropped_blocks=KEYS[2:],
        dropped_landmarks={"ram": KEYS[1:2]},
        dropped_copies=("sha256:1",),
    ),
)
_REPLY = (
    Output(),
    Output((5,), 16, timings=Timings(0.1, hit_tokens={"ram": 16})),
    Output((6,), 16, "stop", logprobs=(Logprobs(-0.5, ((6, -0.5), (7, -math.inf))),)),
)
# The decoders are built now, or the first input would be charged with their memory.
for _kind in (Output, StateUpdate, Failure, Frame):
    codec._decoder(_kind)
TARGETS = {
    "state_stream": Target(
        check_state,
        [
            encode(SNAPSHOT),
            encode(SNAPSHOT) * 2,
            b"".join(map(encode, (SNAPSHOT, *_CHANGES))),
        ],
        mutate_messages,
    ),
    "reply_stream": Target(
        check_reply,
        [
            b"".join(map(encode, _REPLY)),
            encode(Output(failure=FAILURE)),
            encode(FAILURE),
            encode(Frame([(0, None), (0, encode(_REPLY[1])), (0, 6), (0, Piece(b"x"))])),
        ],
        mutate_messages,
    ),
}
