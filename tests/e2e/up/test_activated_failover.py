"""An activated adapter's reply moves to another agent, and keeps the position of its prompt."""

import os
import signal

import pytest

from support.cluster import Cluster, adapter_yaml
from support.models import make_activated_adapter, random_prompt
from support.reference import NEAR_TIE, Reference

# A bias makes every token of the replies this invocation.
TOKEN = 40
COUNT = 1000


def test_replies_full_of_invocations_outlive_their_agent(tiny_model, tmp_path, brake):
    folder = make_activated_adapter(tiny_model, tmp_path / "judge", 0, [TOKEN])
    (tmp_path / "judge.yaml").write_text(adapter_yaml("judge", folder))
    context = [token for token in random_prompt(500) if token != TOKEN]
    prompts = [context, [*context, TOKEN, 5, 6]]

    def begin(prompt):
        options = {"logprobs": 0, "logit_bias": {str(TOKEN): 100}, "temperature": 0}
        stream = cluster.client.completions.create(
            model="judge", prompt=prompt, max_tokens=COUNT, stream=True, **options
        )
        return stream, [next(stream)]

    reference = Reference(tiny_model, folder)
    with Cluster(tmp_path, "--model", tiny_model, "--agents", 2, env=brake.env) as cluster:
        with brake.applied():
            begun = list(map(begin, prompts))
            agents = cluster.agents()
            for name in {stream.response.headers["x-lorakeet-agent"] for stream, _ in begun}:
                os.kill(agents[name]["pid"], signal.SIGKILL)
        for prompt, (stream, events) in zip(prompts, begun, strict=True):
            events += stream
            scores = [s for event in events for s in event.choices[0].logprobs.token_logprobs]
            wanted = reference.logits(prompt, [TOKEN] * COUNT).log_softmax(-1)[:, TOKEN].tolist()
            assert scores == pytest.approx(wanted, abs=NEAR_TIE)
        assert cluster.metric("failovers_total") >= 2
