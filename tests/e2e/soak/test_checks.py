"""Each of the soak's checks can fail, and each excuse is as narrow as it is said to be."""

import pytest
import torch

from e2e.soak import checks
from e2e.soak.history import Change, Fault, History, MemorySample, PinSample, Request
from e2e.soak.tokens import Reply, WrongReply, check_reply, ids_by_spelling
from support.models import random_prompt

PROMPT = random_prompt(40)
CHANGES = [
    Change("a", "v1", 0, 1),
    Change("a", "v2", 10, 12),
    Change("other", None, 14, 15),
    Change("a", None, 20, 22),
    Change("a", "v3", 30, 32),
]


def reply_of(reference, tokens, *, named):
    decode = reference.tokenizer.decode
    usage = {"prompt_tokens": len(PROMPT), "completion_tokens": len(tokens)}
    reply = Reply(decode(tokens, skip_special_tokens=True), finish="length", usage=usage)
    if named:
        spellings = {token: text for text, token in ids_by_spelling(reference.tokenizer).items()}
        reply.spellings = [spellings[token] for token in tokens]
        logprobs = reference.logits(PROMPT, tokens).log_softmax(-1)
        reply.logprobs = logprobs[range(len(tokens)), tokens].tolist()
    return reply


def check(reference, reply, count=8, *, is_whole=True):
    return check_reply(reference, reference.tokenizer, PROMPT, count, reply, is_whole=is_whole)


@pytest.mark.parametrize("named", [True, False])
def test_a_reply_must_be_the_whole_of_its_own_references(references, named):
    a = references["a"]
    tokens = a.greedy(PROMPT, 8)
    assert check(a, reply_of(a, tokens, named=named)) == (tokens, 0)
    check(a, reply_of(a, tokens[:1], named=named), is_whole=False)
    other = references["b"].greedy(PROMPT, 8)
    for wrong in (other, tokens[:7], [*tokens[:7], a.tokenizer.encode("#")[0]]):
        with pytest.raises(WrongReply):
            check(a, reply_of(a, wrong, named=named))
    with pytest.raises(WrongReply):
        check(a, reply_of(a, other, named=named), is_whole=False)


def test_right_tokens_do_not_excuse_a_wrong_text_or_score(references):
    a = references["a"]
    text, score = (reply_of(a, a.greedy(PROMPT, 8), named=True) for _ in range(2))
    text.text += "x"
    score.logprobs[3] += 0.01
    for reply in (text, score):
        with pytest.raises(WrongReply):
            check(a, reply)


@pytest.mark.parametrize("named", [True, False])
def test_a_token_may_differ_only_at_a_near_tie(references, named):
    tokenizer = references[None].tokenizer
    best, near, far = tokenizer.convert_tokens_to_ids(list("xyz"))

    class Tied:
        def greedy(self, prompt, count):
            return [best] * count

        def logits(self, prompt, reply):
            logits = torch.zeros(len(reply), len(tokenizer))
            logits[:, [best, near, far]] = torch.tensor([9, 8.999, 8.99])
            return logits

    tied = Tied()
    tied.tokenizer = tokenizer
    assert check(tied, reply_of(tied, [best, near], named=named), 2) == ([best, near], 1)
    with pytest.raises(WrongReply):
        check(tied, reply_of(tied, [best, far], named=named), 2)


@pytest.mark.parametrize(
    ("sent", "ended", "right"),
    [
        (2, 3, {"v1"}),
        (9, 13, {"v1", "v2"}),
        (12.1, 13, {"v2"}),
        (21, 23, {"v2"}),
        (22.1, 23, set()),
        (33, 34, {"v3"}),
    ],
)
def test_a_revision_is_stale_once_its_successor_is_ready(sent, ended, right):
    requests = [Request("a", 1, sent, ended, 200, revision=r) for r in ("v1", "v2", "v3", "v9")]
    stale = checks.stale_replies(History(requests=requests, changes=CHANGES))
    assert {request.revision for request in requests if request not in stale} == right


@pytest.mark.parametrize(
    ("pid", "sent", "status", "error", "is_excused"),
    [
        (7, 4.5, 200, "connection", True),
        (7, 2, 200, "connection", False),
        (8, 4.5, 200, "connection", False),
        (7, 4.5, 503, "unavailable", False),
        (7, 4.5, None, "timeout", False),
        (1, 25, 404, "model_not_found", True),
        (1, 14, 404, "model_not_found", False),
        (1, 33, 404, "model_not_found", False),
        (1, 25, 503, "unavailable", False),
        (1, 31, 503, "model_not_ready", True),
        (1, 33, 503, "model_not_ready", False),
        (1, 11, 503, "model_not_ready", False),
    ],
)
def test_few_errors_are_excused(pid, sent, status, error, is_excused):
    faults = [Fault("kill_router", 5, 6, pid=7), Fault("pause_router", 5, 6, pid=8)]
    requests = [Request("a", pid, sent, sent + 1, status, error=error)]
    history = History(requests=requests, changes=CHANGES, faults=faults)
    assert checks.failed_requests(history) == ([] if is_excused else requests)


@pytest.mark.parametrize(
    ("time", "x", "y", "lost"),
    [
        (1, {"both", "on-x"}, {"both", "on-y"}, []),
        (1, {"both", "on-x"}, {"on-y"}, ["both"]),
        (15, {"both", "on-x"}, None, []),
        (15, {"both"}, None, ["on-x"]),
        (15, {"on-x"}, None, ["both"]),
        (21, {"both", "on-x"}, {"both"}, ["on-y"]),
        (35, {"both", "on-x"}, {"both"}, ["on-y"]),
    ],
)
def test_only_a_struck_agents_own_pins_may_be_missing(time, x, y, lost):
    pins = frozenset({"both", "on-y"})
    faults = [Fault("kill_agent", 10, 20, "y", pins=pins), Fault("fill_disk", 30, 40, "y", 1, pins)]
    history = History(faults=faults, pins=[PinSample(time, time, {"x": x, "y": y})])
    found = checks.lost_pins(history, {"both": 2, "on-x": 1, "on-y": 1})
    assert [name for name, _ in found] == lost


@pytest.mark.parametrize(
    ("heard", "x", "y", "is_lost"),
    [(15.2, set(), {"pin"}, False), (17, set(), {"pin"}, True), (15.2, {"pin"}, set(), True)],
)
def test_a_pin_may_go_to_a_restarted_agent_just_before_a_router_hears_it(heard, x, y, is_lost):
    samples = [
        PinSample(15, 15, {"x": set(), "y": None}),
        PinSample(heard, heard, {"x": x, "y": y}),
    ]
    history = History(faults=[Fault("kill_agent", 10, 20, "y")], pins=samples)
    assert bool(checks.lost_pins(history, {"pin": 1})) == is_lost


def test_a_pins_gap_runs_until_any_agent_has_it():
    held = [{"a", "b"}, {"b"}, {"b"}, {"a"}, {"a", "b"}]
    history = History(pins=[PinSample(t, t, {"x": pins}) for t, pins in enumerate(held)])
    assert checks.longest_pin_gap(history, ["a", "b"]) == 2


@pytest.mark.parametrize(
    ("time", "update", "x", "y", "is_lost"),
    [
        (41, (39, 42), {"both"}, set(), False),
        (43, (39, 42), {"both"}, set(), True),
        (41, (40.5, 42), {"both"}, set(), True),
        (41, (39, 42), set(), {"both"}, True),
        (41, (39, 42), set(), set(), True),
    ],
)
def test_a_full_disk_excuses_only_its_agents_replica_of_an_update(time, update, x, y, is_lost):
    history = History(
        faults=[Fault("fill_disk", 30, 40, "y")],
        changes=[Change("both", "v2", *update)],
        pins=[PinSample(time, time, {"x": x, "y": y})],
    )
    assert bool(checks.lost_pins(history, {"both": 2})) == is_lost


def memory_faults(mib_at, pid_at=lambda time: 1, seconds=1200, faults=()):
    history = History(ended=seconds, faults=faults)
    for time in range(0, seconds, 2):
        history.memory += [MemorySample(time, c, c, 1, 0) for c in checks.COMPONENTS[1:]]
        used = mib_at(time) * checks.MIB
        history.memory.append(MemorySample(time, "agent", "agent", pid_at(time), used))
    return checks.memory_faults(history, seconds)


def test_memory_may_grow_only_in_warm_up_and_restarts_hide_no_leak():
    assert memory_faults(lambda time: min(time, 480)) == []
    assert [life.pod for life in memory_faults(lambda time: time / 60)] == ["agent"]
    assert memory_faults(lambda time: time % 600, lambda time: time // 600) == [
        "no agent lived long enough to be judged"
    ]


def test_a_short_run_finds_a_gross_leak_in_a_process_that_was_never_killed():
    assert memory_faults(lambda time: time, seconds=60) == []
    assert [life.pod for life in memory_faults(lambda time: 3 * time, seconds=60)] == ["agent"]
    faults = [Fault("kill_agent", 1, 2, "agent")]
    assert memory_faults(lambda time: 3 * time, seconds=60, faults=faults) == [
        "no agent lived long enough to be judged"
    ]


def test_a_run_in_which_nothing_happened_fails():
    history = History(ended=60, faults=[Fault("kill_redis", 1, 2), Fault("fill_disk", 1)])
    missing = checks.violations(history, {}, ["kill_redis", "fill_disk"], 60)["never happened"]
    assert {"fill_disk", "a hit in cold", "a checked reply", "pins in sight"} <= set(missing)
    assert "kill_redis" not in missing
