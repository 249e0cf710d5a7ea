import msgpack
import pytest

from lorakeet_core import errors
from lorakeet_core.catalog.store import CatalogUnpacker, LocalCatalogStore, pack
from lorakeet_core.errors import ProtocolError, SetupError
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.agent_state import apply_update
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Catalog, CatalogEntry
from lorakeet_core.protocol.codec import (
    PROTOCOL_VERSION,
    decode,
    decode_stream,
    encode,
)
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.generate import Output, Timings
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, RevisionState, StateUpdate
from lorakeet_core.storage.state_files import load_state, write_state

INFO = AgentInfo(1, "model", "tokenizer", 100, 100, 4, 2, 1)
HELD = RevisionState(RevisionId("default/a", "digest"), "slot")
SNAPSHOT = StateUpdate("first", 0, Gauges(), INFO, (HELD,), blocks=(b"\xff1", b"2"))


async def test_messages_survive_any_split_of_their_bytes():
    async def one_by_one():
        for byte in encode(SNAPSHOT) * 2:
            yield bytes([byte])

    assert [m async for m in decode_stream(StateUpdate, one_by_one())] == [SNAPSHOT] * 2


@pytest.mark.parametrize(
    "output",
    [
        Output(),
        Output((0,)),
        Output((1, 2), 16, "stop", errors.Unavailable("x").failure, Timings()),
    ],
)
def test_an_output_comes_through_whole(output):
    assert decode(Output, encode(output)) == output


def test_a_field_may_be_added_or_left_out():
    other = msgpack.packb([PROTOCOL_VERSION, {"tokens": [5], "added_later": 1}])
    assert decode(Output, other) == Output((5,))


@pytest.mark.parametrize("version", [PROTOCOL_VERSION - 1, PROTOCOL_VERSION + 1])
def test_another_version_is_refused(version):
    with pytest.raises(errors.ProtocolMismatch, match=f"speaks protocol {version}"):
        decode(Output, msgpack.packb([version, {}]))


def test_names_whose_absence_would_lose_a_history_or_a_tokenizer_stay_in_protocol_1():
    version, info = msgpack.unpackb(encode(INFO))
    assert version == 1 and info["serves_own_tokenizers"] and info["keeps_history"]


def test_text_that_is_not_unicode_is_escaped():
    failure = errors.Failure("Refused", "bad \udcff name")
    assert decode(errors.Failure, encode(failure)).message == "bad \\udcff name"


@pytest.mark.parametrize(
    "data",
    [b"", b"<html>", b"\x91" * 5000, msgpack.packb([PROTOCOL_VERSION, {"tokens": "x"}]), b"\x01"],
)
def test_garbage_is_a_protocol_error(data):
    with pytest.raises(ProtocolError):
        decode(Output, data)


def test_every_request_error_crosses_the_wire_as_itself():
    kinds = [k for k in vars(errors).values() if hasattr(k, "retryable")]
    kinds.remove(errors.BadSettings)  # Its fields cross in an OverrideResponse.
    assert len(kinds) > 5
    assert [type(errors.error_from(kind("why").failure)) for kind in kinds] == kinds


def test_deltas_apply_in_order_and_a_gap_is_noticed():
    delta = StateUpdate("first", 1, Gauges(), dropped_holdings=(HELD.id,), dropped_blocks=(b"2",))
    state = apply_update(apply_update(None, SNAPSHOT), delta)
    assert (state.sequence, state.holdings) == (1, {})
    for epoch, sequence in (("first", 1), ("first", 3), ("second", 2)):
        with pytest.raises(ProtocolError, match="gap"):
            apply_update(state, StateUpdate(epoch, sequence, Gauges()))
    assert not apply_update(
        apply_update(None, SNAPSHOT), StateUpdate("new", 0, Gauges(), INFO)
    ).holdings


async def test_an_older_catalog_is_refused():
    store = LocalCatalogStore()
    assert await store.publish(Catalog(Stamp(2, 1)))
    assert not await store.publish(Catalog(Stamp(1, 9)))
    assert (await anext(store.watch())).stamp == Stamp(2, 1)


def test_state_files_are_versioned_and_never_guessed_at(tmp_path):
    path = tmp_path / "state.json"
    assert load_state(path, Stamp) is None
    write_state(path, Stamp(3, 4))
    assert load_state(path, Stamp) == Stamp(3, 4)
    for text, cause in (('{"version": 2}', "newer"), ('{"vers', "damaged"), ("[]", "damaged")):
        path.write_text(text)
        with pytest.raises(SetupError, match=cause):
            load_state(path, Stamp)


async def test_a_catalog_comes_through_whole_and_only_its_changes_are_decoded():
    def entry(priority):
        return CatalogEntry("default", priority, 1.0, AdapterStatus(*[Condition(True, "Yes")] * 3))

    adapters = {f"team/{number:04d}": entry(0) for number in range(1000)}
    old = Catalog(Stamp(1, 1), {"base": "default"}, adapters=adapters)
    changed = {name: adapters[name] for name in list(adapters)[1:]} | {"team/0500": entry(9)}
    new = Catalog(Stamp(1, 2), adapters=changed)
    unpacker = CatalogUnpacker()
    first = await unpacker.unpack(pack(old))
    second = await unpacker.unpack(pack(new))
    assert (first, second) == (old, new) and list(second.adapters) == list(changed)
    assert sum(second.adapters[name] is not first.adapters[name] for name in changed) < 20
