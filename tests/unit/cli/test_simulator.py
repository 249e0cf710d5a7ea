"""Expected times are worked out by hand, from a profile of round numbers."""

import json

import pytest
from typer.testing import CliRunner

from lorakeet_cli.main import app
from lorakeet_cli.simulator.run import least
from lorakeet_cli.traffic.traces import Request, Trace, write_trace
from lorakeet_cli.traffic.workloads import Shape, make_trace
from lorakeet_core.errors import SetupError

# A block of 512 tokens takes 2 MiB and 0.512 s to compute, and comes from RAM in 0.02 s.
PROFILE = {
    **{"step": 0.01, "decodeToken": 0, "contextToken": 0, "overhead": 0},
    **{"prefillToken": 0.001, "prefillPair": 0, "stepTokens": 512, "kvTokenBytes": 4096},
    **{"deviceBytes": "1Gi", "ramBandwidth": "100Mi", "fastBandwidth": "20Mi"},
    **{"adapterFetch": 4, "adapterRead": 2, "adapterCopy": 1},
}
CHATS = make_trace("chat", Shape(120, rate=2, conversations=8, context_tokens=256, reply_tokens=16))


def ask(at, *blocks, reply=1, adapter=None):
    """Make a request of these blocks, and 32 more tokens of its own."""
    return Request(at, 512 * len(blocks) + 32, reply, (*blocks, 1000 + round(at * 100)), adapter)


@pytest.fixture
def simulate(tmp_path):
    def run(requests, *flags, profile=PROFILE, as_json=True):
        trace = requests if isinstance(requests, Trace) else Trace(requests, 512)
        write_trace(trace, tmp_path / "trace.gz")
        (tmp_path / "profile").write_text(json.dumps(profile))
        files = [f"--trace={tmp_path}/trace.gz", *[f"--profile={tmp_path}/profile"] * bool(profile)]
        arguments = ["simulate", *files, "--agents=1", *flags, *["--json"] * as_json]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if as_json else result.stdout

    return run


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_times_and_hits_follow_the_profile(simulate, flags):
    figures = simulate([ask(0, 1, 2, reply=700), ask(20, 1, 2, 3, reply=3)], *flags)
    assert (figures["requests"], figures["hitRate"]) == (2, 1024 / (1056 + 1568))
    assert figures["ttft"] == pytest.approx({"p50": 0.544, "p90": 1.056, "p99": 1.056})
    assert figures["tpot"] == pytest.approx(dict.fromkeys(("p50", "p90", "p99"), 0.01))


def test_attention_grows_with_the_square_and_a_step_with_its_context(simulate):
    profile = PROFILE | {"prefillPair": 1e-6, "contextToken": 1e-5, "overhead": 0.5}
    figures = simulate([ask(0, 1, 2, reply=2)], "--exact", profile=profile)
    assert figures["ttft"]["p50"] == pytest.approx(1.056 + 1056**2 / 2e6 + 0.5)
    assert figures["tpot"]["p50"] == pytest.approx(0.01 + 0.01057)


def test_a_newcomer_waits_for_one_step_of_a_long_reply(simulate):
    figures = simulate([ask(0, 1, reply=400), ask(1, 1)])
    assert figures["ttft"]["p50"] == pytest.approx(0.004 + 0.032)


@pytest.mark.parametrize(
    ("settings", "tier", "seconds"),
    [
        ([], "ram", 4 * 0.02),
        (["kv.ram.enabled=false", "kv.fast.size=1Gi"], "fast", 4 * (0.1 + 0.02)),
        (["kv.ram.enabled=false"], None, 2.048),
    ],
)
def test_an_evicted_prompt_comes_back_at_its_tiers_rate(simulate, settings, tier, seconds):
    requests = [ask(0, *range(4)), ask(10, *range(10, 17)), ask(20, *range(20, 27))]
    requests += [ask(30 + n, *range(4)) for n in (0, 5, 6, 7)]
    figures = simulate(requests, *(f"--set={s}" for s in ("kv.device.size=20Mi", *settings)))
    hits = {name: rate * (5 * 2080 + 2 * 3616) for name, rate in figures["hitRateByTier"].items()}
    none = dict.fromkeys(hits, 0)
    assert hits == pytest.approx(none | {"device": 3 * 2048} | ({tier: 2048} if tier else {}))
    # Three are hits on the device, and three are cold.
    assert figures["ttft"]["p50"] == pytest.approx(seconds + 0.032)


def test_an_adapter_waits_for_its_load_unless_it_is_pinned(simulate):
    requests = [ask(0, adapter="a"), ask(10, adapter="b"), ask(20, adapter="a")]
    slots = "--set=slots=1"
    assert simulate(requests, slots)["ttft"]["p50"] == pytest.approx(1.032)
    from_disk = simulate(requests, slots, "--set=adapters.ramSize=0")
    assert from_disk["ttft"]["p50"] == pytest.approx(3.032)
    pinned = simulate(requests, "--set=slots=2", "--pinned=1")
    assert (pinned["ttft"]["p50"], pinned["ttft"]["p90"]) == pytest.approx((0.032, 1.032))


def test_a_step_reads_each_distinct_adapter_once_and_a_load_goes_by_size(simulate):
    profile = PROFILE | {"adapterStep": 0.001, "prefillToken": 1e-6}

    def figures(*adapters):
        requests = [Request(0, 32, 2001, (n,), name) for n, name in enumerate(adapters)]
        trace = Trace(requests, 512, {"a": 16, "b": 16, "large": 64})
        return simulate(trace, "--set=slots=4", profile=profile)

    for adapters, step in [("aa", 0.011), ("ab", 0.012), ([None], 0.01), (["large"], 0.014)]:
        assert figures(*adapters)["tbt"]["p50"] == pytest.approx(step)
    assert figures("large")["ttft"]["p50"] == pytest.approx(4 + 0.014)


def test_a_profiles_own_decode_rate_includes_its_adapter_unless_it_says(simulate):
    def adapter_step(profile):
        return simulate([ask(0, 1)], profile=profile)["profile"]["adapterStep"]

    assert adapter_step({"decodeToken": 1e-4}) == 0 < adapter_step({"step": 0.01})


def test_small_adapters_fit_where_fixed_slots_would_make_them_wait(simulate):
    requests = [ask(0, reply=1000, adapter=f"a{n}") for n in range(8)]
    memory = "--set=adapters.deviceSize=640Mi"
    assert simulate(requests, memory)["ttft"]["p99"] < 2
    for fewer in ("--set=slots=2", "--ranks=64"):
        assert simulate(requests, memory, fewer)["ttft"]["p99"] > 30


@pytest.mark.parametrize("settings", [["slots=8"], ["slots=10"], [], ["adapters.deviceSize=1Gi"]])
def test_the_device_has_the_same_memory_however_it_is_divided(simulate, settings):
    figures = simulate([ask(0, 1)], *(f"--set={each}" for each in settings))
    apart = 0 if figures["lendsKv"] else figures["adapterRoom"]
    assert figures["kvBytes"]["device"] + apart == (1024 + 8 * 320) * 2**20


def test_adapters_take_their_memory_from_cached_kv_and_give_it_back_to_replies(simulate):
    # The device has 42 blocks, and each adapter of rank 64 takes 4 of them.
    profile = PROFILE | {"deviceBytes": "20Mi", "adapterBytes": "2Mi"}
    flags = "--ranks=64", "--set=kv.ram.enabled=false"

    def figures(adapters, later):
        earlier = [ask(10 * n, *range(10 * n, 10 * n + 8)) for n in range(3)]
        loads = [ask(30 + 2 * n, adapter=f"a{n}") for n in range(adapters)]
        return simulate([*earlier, *loads, *later], *flags, profile=profile)

    again = [ask(100, *range(8))]
    assert figures(1, again)["hitRate"] > figures(8, again)["hitRate"] == 0
    # Four replies at once need more than the 10 blocks that eight adapters would leave.
    replies = [ask(100 + n / 100, *range(100 + 4 * n, 104 + 4 * n), reply=3000) for n in range(4)]
    assert figures(8, replies)["ttft"]["p99"] < 10


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_activated_adapters_share_the_blocks_before_their_invocation(simulate, flags):
    def hits(starts):
        requests = [
            Request(10 * n, 2080, 2, (1, 2, 3, 4, 5), adapter, start)
            for n, (adapter, start) in enumerate(zip([None, "a", "b", "b"], starts, strict=True))
        ]
        figures = simulate(requests, *flags)
        assert flags or figures["hitRate"] == figures["bestHitRate"]
        return round(figures["hitRate"] * 4 * 2080)

    own = 2064 if flags else 2048
    assert hits([None] * 4) == own
    assert hits([None, 1024, 1536, 1536]) == 1024 + 1536 + own
    assert hits([None, 0, 1024, 1536]) == 1024 + 1536


def test_turns_on_several_adapters_keep_their_hits_only_if_those_are_activated(simulate):
    one, plain, activated = (
        simulate(CHATS, "--adapters=4", *flags)["hitRate"]
        for flags in ([], ["--by-turn"], ["--by-turn", "--activated=8"])
    )
    assert plain < 0.7 * one and activated > 0.9 * one


def test_a_search_also_holds_the_time_a_token(simulate):
    profile = PROFILE | {"decodeToken": 0.01, "prefillToken": 1e-6}
    requests = [ask(n / 100, reply=400) for n in range(12)]
    flags = "--find=agents", "--policy=round-robin"
    assert simulate(requests, *flags, profile=profile)["agents"] == 1
    assert simulate(requests, *flags, "--tpot=35ms", profile=profile)["agents"] == 4
    with pytest.raises(SetupError, match="more than 5 ms a token"):
        simulate(requests, "--find=speedup", "--tpot=5ms", profile=profile)


def test_only_the_planners_holders_have_an_adapters_files(simulate):
    requests = [ask(10 * turn, adapter="a") for turn in range(3)]
    figures = simulate(requests, "--agents=3", "--policy=round-robin")
    assert (figures["ttft"]["p50"], figures["ttft"]["p90"]) == pytest.approx((1.032, 7.032))


def test_the_router_learns_of_a_block_only_after_the_delay(simulate):
    requests = [ask(n / 10 + 5 * turn, n) for turn in range(2) for n in range(8)]
    prompt, late = (simulate(requests, "--agents=8", f"--state-delay={s}") for s in ("1s", "1m"))
    assert prompt["hitRate"] == prompt["bestHitRate"] > 2 * late["hitRate"]


def test_policies_differ_as_they_should_and_a_seed_repeats(simulate):
    rates = {
        policy: simulate(CHATS, "--agents=4", "--adapters=20", f"--policy={policy}")["hitRate"]
        for policy in ("lorakeet", "round-robin", "least-loaded", "consistent-hash")
    }
    again = simulate(CHATS, "--agents=4", "--adapters=20")
    assert (
        again["bestHitRate"] >= again["hitRate"] == rates["lorakeet"] > 1.3 * rates["round-robin"]
    )
    assert rates["consistent-hash"] > rates["least-loaded"]


def test_an_overloaded_agent_with_little_memory_still_answers_all_that_fit(simulate):
    requests = [ask(n / 100, n % 7, n + 10, reply=900) for n in range(90)] + [ask(1, *range(20))]
    figures = simulate(requests, "--set=kv.device.size=24Mi", "--set=slots=2", "--adapters=5")
    assert (figures["requests"], figures["tooLong"]) == (91, 1) and figures["ttft"]["p50"] > 60


def test_it_finds_the_fewest_agents_and_the_highest_load(simulate):
    bursts = [ask(10 * (n // 6) + n / 100, n) for n in range(24)]
    found = simulate(bursts, "--find=agents", "--p90=1.2s")
    assert found["found"]["value"] == found["agents"] == 3 and found["ttft"]["p90"] < 1.2
    steady = [ask(n, n) for n in range(30)]
    speedup = simulate(steady, "--find=speedup", "--p90=0.55")["speedup"]
    assert speedup == pytest.approx(1 / 0.544, rel=0.03)
    with pytest.raises(SetupError, match="even with slots at 256"):
        simulate(steady, "--find=slots", "--p90=0.1", "--set=maxRank=1")


def test_a_search_for_agents_passes_those_too_few_to_hold_the_adapters(simulate):
    requests = [ask(10 * n, n, adapter=f"a{n}") for n in range(6)]
    flags = "--set=adapters.diskSize=400Mi", "--p90=1m"
    agents = simulate(requests, *flags, "--find=agents")["agents"]
    assert agents > 2
    for more in ([f"--agents={agents - 1}"], ["--find=slots"]):
        with pytest.raises(SetupError, match="diskSize is too small"):
            simulate(requests, *flags, *more)


def test_pins_that_have_no_slot_are_reported(simulate):
    requests = [ask(10 * n, n, adapter=f"a{n}") for n in range(4)]
    assert simulate(requests, "--pinned=3", "--agents=2")["pinsWithoutSlot"] == 0
    assert "2 pins have no slot" in simulate(requests, "--pinned=3", "--set=slots=2", as_json=False)


@pytest.mark.parametrize("answer", [0, 1, 5, 64, 100, 101])
def test_the_search_ends_at_the_least_that_holds(answer):
    assert least(lambda n: n >= answer, 8, 0, 100, 0) == (answer if answer <= 100 else None)


def test_its_defaults_are_stated_and_its_table_says_that_it_is_simulated(simulate):
    figures = simulate([ask(0, *range(250))], profile=None)
    assert (figures["kvBytes"]["ram"], figures["tooLong"]) == (256 * 2**30, 0)
    table = simulate([ask(0, 1)], profile=None, as_json=False)
    assert "Simulated" in table and "an estimate for Llama-3-8B on an H100" in table


@pytest.mark.parametrize(
    ("flags", "profile", "cause"),
    [
        (["--set=engine=vllm"], {}, "only the built-in engine"),
        (["--set=slot=3"], {}, "did you mean 'slots'"),
        (["--set=kv.device.size=1Mi"], {}, "kv.device.size must hold"),
        (["--adapters=1", "--set=adapters.diskSize=1Mi"], {}, "adapters.diskSize is too small"),
        (["--set=slots=12"], {}, "adapters would take 3.75 GiB.*lower slots or maxRank"),
        (["--adapters=1", "--ranks=128"], {}, "'adapter-0' has rank 128, and maxRank is 64"),
        (["--adapters=1", "--set=adapters.deviceSize=1Mi"], {}, "'adapter-0' takes 80 MiB"),
        (["--adapters=1", "--ranks=4,x"], {}, "should be like 4,16,64"),
        (["--activated=8"], {}, "need adapters"),
        (["--by-turn"], {}, "--by-turn needs --adapters"),
        (["--tpot=1"], {}, "--tpot needs --find"),
        (["--skip=1"], {}, "--skip leaves nothing"),
        ([], {"steps": 1}, "did you mean 'step'"),
        ([], {"step": float("nan")}, "step: nan is not a duration"),
        ([], {"agents": [{"ready": True}]}, "not the state of this release"),
    ],
)
def test_bad_input_is_named(simulate, flags, profile, cause):
    with pytest.raises(SetupError, match=cause):
        simulate([ask(0, 1)], *flags, profile=PROFILE | profile)
