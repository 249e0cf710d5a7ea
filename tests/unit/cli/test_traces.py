import gzip
import json
import re
from collections import Counter

import pytest

from lorakeet_cli.traffic.traces import Request, Trace, read_trace, write_trace
from lorakeet_cli.traffic.workloads import WORKLOADS, Shape, make_trace, percentiles, with_adapters
from lorakeet_core.errors import SetupError

FIRST = {"timestamp": 1500, "input_length": 600, "output_length": 5, "hash_ids": [7, 9]}
SECOND = {"timestamp": 4000, "input_length": 1100, "output_length": 0, "hash_ids": [7, "x"]}
TEXT = f"{json.dumps(FIRST)}\n{json.dumps(SECOND | {'adapter': 'a', 'user': 3})}\n"


def read(tmp_path, data):
    (file := tmp_path / "trace.jsonl").write_bytes(data)
    return read_trace(file)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT.encode("utf-16")),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
        TEXT.replace("600", "600.0").replace("1500", '"1500"').strip().encode(),
    ],
    ids=range(6),
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, data):
    requests = [Request(0, 600, 5, (0, 1)), Request(2.5, 1100, 1, (0, 2, 3), "a")]
    assert read(tmp_path, data) == Trace(requests, 512)


def test_ranks_and_invocations_are_read_and_saved(tmp_path):
    line = FIRST | {"adapter": "a", "rank": 8, "invocation_start": 0}
    trace = read(tmp_path, json.dumps(line).encode())
    assert trace == Trace([Request(0, 600, 5, (0, 1), "a", 0)], 512, {"a": 8})
    write_trace(trace, tmp_path / "saved")
    assert read_trace(tmp_path / "saved") == trace


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rank": 0}, "line 2: rank: Input should be greater"),
        ({"rank": 16}, "line 2: 'a' had rank 8"),
        ({"invocation_start": 600}, "line 2: invocation_start must be less"),
        ({"adapter": None}, "line 2 has a rank or an invocation_start, but no adapter"),
    ],
)
def test_a_wrong_rank_or_invocation_is_named(tmp_path, fields, cause):
    line = FIRST | {"adapter": "a", "rank": 8}
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, f"{json.dumps(line)}\n{json.dumps(line | fields)}".encode())


def test_requests_are_put_in_order_of_arrival(tmp_path):
    trace = read(tmp_path, "\n".join(reversed(TEXT.splitlines())).encode())
    assert [(each.at, each.input_length) for each in trace.requests] == [(0, 600), (2.5, 1100)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "it has no requests"),
        (gzip.compress(TEXT.encode())[:-9], "cut short"),
        (b"\xff\xd8\xff", "not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"timestamp,input_length\n", "line 1 is not one JSON object"),
        (b"[" * 100_000, "line 1 is not one JSON object"),
        (TEXT.replace("1100", "-1").encode(), "line 2: input_length: Input should be greater"),
        (TEXT.replace("4000", "NaN").encode(), "line 2: timestamp: Input should be a finite"),
        (TEXT.replace("hash_ids", "ids").encode(), "line 1: hash_ids: Field required"),
        (TEXT.replace("1100", "9000").encode(), "line 2 has 2 hash_ids for 9000 tokens"),
    ],
    ids=range(10),
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, data, cause):
    with pytest.raises(SetupError, match=re.escape(cause)):
        read(tmp_path, data)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_is_saved_and_read_back(tmp_path, workload):
    trace = make_trace(workload, Shape(adapters="abc", rate=4))
    write_trace(trace, tmp_path / "trace.gz")
    again = read_trace(tmp_path / "trace.gz")
    assert (again.block_tokens, again.best_hit_rate()) == (16, trace.best_hit_rate())
    assert again.seconds == pytest.approx(trace.seconds) == pytest.approx(200 / 4, rel=0.2)


def test_each_workload_has_the_reuse_that_it_is_for():
    shape = Shape(requests=40, conversations=1, turns=1, context_tokens=96, question_tokens=32)
    assert make_trace("unique", shape).best_hit_rate() == 0
    assert make_trace("chat", shape).best_hit_rate() == 0
    assert make_trace("documents", shape).best_hit_rate() == 39 / 40 * 96 / 128
    chats = make_trace("chat", Shape(requests=600, adapters="abcd"))
    last = {}
    for turn in chats.requests:
        if before := last.get(turn.blocks[0]):
            assert turn.blocks[: len(before.blocks)] == before.blocks
            assert (turn.input_length - before.input_length, turn.adapter) == (64, before.adapter)
        last[turn.blocks[0]] = turn
    assert max(turn.input_length for turn in chats.requests) == 512 + 6 * 64 - 32


def test_adapters_follow_zipf_and_conversations_keep_theirs():
    turns = [Request(0, 1500, 1, (0, n % 3000 + 1, n + 9000)) for n in range(6000)]
    trace = with_adapters(Trace(turns, 512), "abc", 1.0, seed=0)
    names = [each.adapter for each in trace.requests]
    assert names[:3000] == names[3000:]
    shares = [Counter(names)[name] / 6000 for name in "abc"]
    assert shares == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)


def test_percentiles_are_values_that_occurred():
    assert percentiles(range(100, 0, -1)) == {"p50": 50, "p90": 90, "p99": 99}
    assert percentiles([3]) == {"p50": 3, "p90": 3, "p99": 3}
