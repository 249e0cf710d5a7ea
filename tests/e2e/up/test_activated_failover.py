"""An activated adapter's reply moves to another agent, and keeps the position of its prompt."""

import os
import signal

import pytest

from support.cluster import Cluster, adapter_yaml
from support.models import invoking_prompt, make_activated_adapter
from support.reference import NEAR_TIE, Reference

# A bias makes every token of the reply this invocation.
TOKEN = 40
COUNT = 2000
PROMPT = invoking_prompt(20, after=20, invocation=[TOKEN])


def test_a_reply_full_of_invocations_outlives_its_agent(tiny_model, tmp_path, brake):
    folder = make_activated_adapter(tiny_model, tmp_path / "judge", 0, [TOKEN])
    (tmp_path / "judge.yaml").write_text(adapter_yaml("judge", folder))
    options = {"max_tokens": COUNT, "temperature": 0, "logprobs": 0, "logit_bias": {TOKEN: 100}}
    with Cluster(tmp_path, "--model", tiny_model, "--agents", 2, env=brake.env) as cluster:
        with brake.applied():
            create = cluster.client.completions.create
            stream = create(model="judge", prompt=PROMPT, stream=True, **options)
            events = [next(stream)]
            agent = cluster.agents()[stream.response.headers["x-lorakeet-agent"]]
            os.kill(agent["pid"], signal.SIGKILL)
        events += stream
        assert cluster.metric("failovers_total") >= 1
    scores = [score for event in events for score in event.choices[0].logprobs.token_logprobs]
    wanted = Reference(tiny_model, folder).logits(PROMPT, [TOKEN] * COUNT).log_softmax(-1)
    assert scores == pytest.approx(wanted[:, TOKEN].tolist(), abs=NEAR_TIE)
