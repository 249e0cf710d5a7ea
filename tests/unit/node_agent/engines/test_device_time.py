"""The estimate of requests' device time on an engine that shows no steps."""

import random

import pytest

from lorakeet_node_agent.engines.device_time import DeviceTime, UnseenSteps


def test_the_shares_add_up_to_the_time_for_which_the_engine_had_work():
    rng = random.Random(0)
    steps = UnseenSteps()
    shares = [DeviceTime() for _ in range(5)]
    stages = dict.fromkeys(shares, "away")
    now = 0.0
    busy = 0.0
    for _ in range(2000):
        gap = rng.random()
        now += gap
        busy += gap * any(stage != "away" for stage in stages.values())
        share = rng.choice(shares)
        if stages[share] == "away":
            steps.begin(share, rng.randint(1, 1000), now)
            stages[share] = "prompt"
        elif stages[share] == "prompt" and rng.random() < 0.7:
            steps.note_first_token(share, rng.choice([0, 0.1, 100]), now)
            stages[share] = "reply"
        else:
            steps.end(share, now)
            stages[share] = "away"
    assert busy < now and sum(share.seconds for share in shares) == pytest.approx(busy)


@pytest.mark.parametrize(("prefill", "expected"), [(20, 9.9), (0.5, 0.5)], ids=["new", "restored"])
def test_a_prompt_takes_its_tokens_share_but_none_of_what_it_waited(prefill, expected):
    steps = UnseenSteps()
    reply = DeviceTime()
    prompt = DeviceTime()
    steps.begin(reply, 5, 0)
    steps.note_first_token(reply, 0.1, 1)
    steps.begin(prompt, 99, 1)
    steps.note_first_token(prompt, prefill, 11)
    steps.end(prompt, 13)
    assert (prompt.seconds, reply.seconds) == pytest.approx((expected + 1, 12 - expected))
