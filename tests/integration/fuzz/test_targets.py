"""Each target on its seeds, and on one input of each kind that it has failed on."""

import gc
import math
import os
from dataclasses import replace

import msgpack
import pytest

from integration.fuzz import kv_files, streams, uris
from integration.fuzz.kv_files import KEYS, WRITTEN
from integration.fuzz.streams import GAUGES, INFO, SNAPSHOT
from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol import codec
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.generate import Output
from lorakeet_core.protocol.state_stream import Load, Rates, TierStats
from lorakeet_core.source_uris import is_under, public_uri
from lorakeet_node_agent.kv.disk.directory import BUDGET_STATE_FILE, Folder
from lorakeet_node_agent.kv.file_format import pack_header

TARGETS = kv_files.TARGETS | streams.TARGETS | uris.TARGETS


@pytest.fixture(autouse=True)
def _no_old_garbage():
    """Keep the cost of collecting earlier tests' objects out of an input's CPU time."""
    gc.freeze()


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_gets_past_the_parser(name):
    assert all(map(TARGETS[name].check, TARGETS[name].seeds))


@pytest.mark.parametrize(
    "fields",
    [
        {"parent": KEYS[3]},
        {"parent": None},
        {"parent": b"short"},
        {"start": 0},
        {"start": -1},
        {"stride": 0},
        {"promise": math.inf},
        {"keys": [KEYS[2]] * 3},
        {"keys": [KEYS[2][:16]], "checksums": bytes(4)},
        {"keys": [b"%32d" % at for at in range(257)], "checksums": bytes(8 * 257)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_impossible_header_is_damage_whatever_its_checksum(fields):
    packed = pack_header(replace(WRITTEN[1], **fields))
    assert not kv_files.check_header(packed[kv_files.PREAMBLE.size :])


def test_a_ledger_that_has_spent_more_than_a_float_holds_is_damaged():
    assert not kv_files.check_budget_state(b'{"version":1,"spent":[[2000000,%d]]}' % 10**400)


def test_a_pipe_in_place_of_the_ledger_or_its_draft_blocks_nothing(tmp_path):
    for name in (BUDGET_STATE_FILE, f"{BUDGET_STATE_FILE}-draft"):
        os.mkfifo(tmp_path / name)
    folder = Folder(tmp_path)
    assert folder.open().budget_state == b""
    folder._save(b"{}")
    assert folder.open().budget_state == b"{}"
    folder.close()


@pytest.mark.parametrize(
    "data",
    [
        b"\xdc\x08\x00" * 1000,
        b"\x92" + b"\x91" * 1020 + b"\x00\x00",
        msgpack.packb([codec.PROTOCOL_VERSION, {"tokens": ["9" * 400]}]),
    ],
    ids=["announces much at each depth", "deep version", "digits as text"],
)
def test_a_costly_message_is_refused_cheaply(data):
    assert not (streams.check_reply(data) or kv_files.check_header(data))


def test_a_message_that_never_ends_meets_the_limit(monkeypatch):
    monkeypatch.setattr(codec, "MAX_MESSAGE_BYTES", 8192)
    messages = codec.StreamDecoder()
    with pytest.raises(ProtocolError, match="too large"):
        for _ in range(10):
            messages.feed(b"\xdc\x10\x00" + bytes(1000))
            assert messages.take(Output) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"info": replace(INFO, max_seqs=0)},
        {"info": replace(INFO, block_tokens=0)},
        {"info": replace(INFO, block_tokens=-100)},
        *({"gauges": replace(GAUGES, rates=Rates(step=s))} for s in (math.nan, math.inf, 1e308)),
        {"gauges": replace(GAUGES, rates=Rates(prefill_token=-1.0))},
        {"gauges": replace(GAUGES, tiers={"ram": TierStats(restore_token=math.nan)})},
        {"gauges": replace(GAUGES, load={"other": Load("9" * 400)})},
    ],
)
def test_numbers_that_no_router_could_reckon_with_are_refused(fields):
    assert not streams.check_state(encode(replace(SNAPSHOT, **fields)))


@pytest.mark.parametrize("rest", [".\t./b", "\r../b"])
def test_what_a_client_drops_from_a_uri_hides_no_way_up(rest):
    uri = f"https://h.example/a/{rest}"
    assert not is_under(uri, ("https://h.example/a/",))
    assert not uris.check_confinement(uri.encode())


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:pw@h/a?to=a@b&sig=hush", "https://"),
        ("https://h:port/a?to=a@b&sig=hush", "https://"),
        ("https://me:hu?sh@h/a", "https://"),
        ("https://me[@h:hush/a@b", "https://b"),
        ("https://me[:1]c:ah%@?hush", "https://"),
        ("//me:hush@h/a", "//h/a"),
        ("h?sig=hush:/b", "h"),
        ("me:hush@file:/a", ""),
    ],
)
def test_a_public_uri_shows_nothing_that_may_be_a_credential(uri, shown):
    assert public_uri(uri).startswith(f"{shown}?hidden-")
    assert uris.check_public_form(uri.encode())


def test_brackets_before_an_empty_host_are_refused():
    assert not uris.check_confinement(b"https://[::1]@")
    assert uris.check_confinement(b"https://h.example/a/b\n//[::1]@")
