"""Each row of a batch is processed as it would be alone, in a fixed number of tensor operations."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from lorakeet_core.protocol.generate import LogitsParams, SamplingParams
from lorakeet_node_agent.engines.bans import NO_TOKEN_LEFT
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.pipeline import Pipeline
from lorakeet_node_agent.engines.native.sampler import sample
from lorakeet_node_agent.engines.step_timer import StepTimer
from support.fake_tier_io import device_only
from support.tensor_operations import TensorOperations

# The second is that of an adapter which adds tokens.
WIDTHS = {None: 21, 0: 30}
NO_SLOTS = SimpleNamespace(bytes_read_by=lambda chunks: 0)
END = 3


def logits_after(context, width):
    return 3 * torch.randn(width, generator=torch.Generator().manual_seed(hash(tuple(context))))


def allowed_after(context, width):
    return random.Random(hash(tuple(context))).sample(range(width - 9), 6)


class RandomRunner(ModelRunner):
    """Each block holds its tokens in place of KV, and the logits follow from all of them."""

    def __init__(self):
        super().__init__(SimpleNamespace(device=torch.device("cpu")), None, NO_SLOTS, None)
        self.memory = {}

    def forward(self, tokens, chunks):
        given = iter(tokens.tolist())
        pieces = []
        for chunk in chunks:
            cells = [(chunk.sequence.blocks[at // 16], at % 16) for at in range(chunk.end)]
            self.memory.update((cell, next(given)) for cell in cells[chunk.start :])
            if chunk.samples:
                width = WIDTHS[chunk.sequence.request.slot]
                if not pieces or len(pieces[-1][0]) != width:
                    pieces.append([])
                pieces[-1].append(logits_after([self.memory[cell] for cell in cells], width))
        return [torch.stack(rows) for rows in pieces]


def expected_token(request, context):
    params = request.sampling
    logits_params = params.logits_params or LogitsParams()
    width = WIDTHS[request.slot]
    logits = logits_after(context, width)
    reply = context[len(request.prompt) - logits_params.continued :]
    for token, bias in logits_params.logit_bias:
        if token < width:
            logits[token] += bias
    seen = torch.tensor([[token for token in context if token < width]], dtype=torch.long)
    penalise = RepetitionPenaltyLogitsProcessor(logits_params.repetition_penalty)
    logits = penalise(seen, logits[None])[0]
    for token, times in Counter(reply).items():
        logits[token] -= logits_params.presence_penalty + logits_params.frequency_penalty * times
    if len(reply) < logits_params.min_tokens:
        logits[END] = -1e30
    if request.masks:
        logits[sorted(set(range(width)) - set(allowed_after(context, width)))] = -math.inf
    could_go_on = logits.max() > -1e29
    for token in range(width):
        completed = (bad for bad in logits_params.bad_sequences if bad[-1] == token)
        is_bad = any((*reply, token)[-len(bad) :] == bad for bad in completed)
        if is_bad or token not in (logits_params.allowed_tokens or [token]):
            logits[token] = -math.inf
    if logits.max() == -math.inf or (could_go_on and logits.max() < -1e29):
        return None
    if not params.is_greedy:
        cut = MinPLogitsWarper(logits_params.min_p)(None, logits[None] / params.temperature)[
            0
        ].isinf()
        logits[cut] = -math.inf
    return sample(logits[None], [(params, len(context))]).item()


def random_request(rng, name):
    def sometimes(*values, otherwise=0):
        return rng.choice(values) if rng.random() < 0.5 else otherwise

    # A prompt and a bias may name a token that has an embedding and no logit.
    prompt = [*rng.choices(range(35), k=rng.randint(0, 40)), *rng.choices(range(20), k=3)]
    logits_params = LogitsParams(
        logit_bias=sometimes(((END, 6.0),), ((1, -4.0), (7, 3.0), (33, 9.0)), otherwise=()),
        repetition_penalty=sometimes(0.5, 1.7, otherwise=1.0),
        presence_penalty=sometimes(-1, 2),
        frequency_penalty=sometimes(0.25, 1.5),
        min_p=sometimes(0.2),
        min_tokens=sometimes(6),
        logprobs=sometimes(0, 2, 99, otherwise=None),
        continued=sometimes(3),
    )
    if rng.random() < 0.4:
        # Among few tokens, long sequences come up too.
        few = (END, *rng.sample(range(20), 2), 33)
        bad = [tuple(rng.choices(few, k=rng.choice([1, 2, 3, 3, 4, 4]))) for _ in range(6)]
        bad += [(*prompt[-size:], few[1]) for size in (1, 3, 4) if rng.random() < 0.3]
        allowed = rng.choice([few, few, (), (END,)])
        logits_params = replace(logits_params, allowed_tokens=allowed, bad_sequences=tuple(bad))
    masks = sometimes(SimpleQueue(), otherwise=None)
    params = SamplingParams(
        rng.choice([1, 9, 30]), sometimes(0.8), seed=int(name), stop_tokens=(END,)
    )
    if masks or rng.random() < 0.8:
        params = structs.replace(params, logits_params=logits_params)
    return EngineRequest(name, prompt, params, b"", rng.choice([*WIDTHS]), masks=masks)


def assert_logprobs(output, request, context):
    count = request.sampling.logits_params and request.sampling.logits_params.logprobs
    if count is None:
        assert not output.logprobs
        return
    expected = logits_after(context, WIDTHS[request.slot]).log_softmax(-1)
    best = expected.argsort(descending=True)[:count].tolist()
    (scores,) = output.logprobs
    assert scores.chosen == pytest.approx(expected[output.tokens[0]].item(), abs=1e-5)
    assert dict(scores.top) == pytest.approx({t: expected[t].item() for t in best}, abs=1e-5)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("failing", [False, True], ids=["enough memory", "failing allocations"])
def test_any_mix_of_settings_preemptions_and_late_masks(overlaps, failing):
    rng = random.Random(0)
    scheduler = device_only(14, step_tokens=24)
    runner = RandomRunner()
    operations = TensorOperations(lambda: failing and rng.random() < 0.003)
    runner.launch = operations.watching(runner.launch)
    pipeline = Pipeline(runner, scheduler, StepTimer(), overlaps)
    open_requests = {}
    owed = []
    endings = Counter()
    for step in range(400):
        if step < 300 and len(open_requests) < 8:
            scheduler.add(request := random_request(rng, str(step)))
            open_requests[request.id] = request, list(request.prompt)
            owed += [request.id] * bool(request.masks)
        for name in [name for name in owed if name in open_requests and rng.random() < 0.7]:
            owed.remove(name)
            request, context = open_requests[name]
            bits = sum(1 << token for token in allowed_after(context, WIDTHS[request.slot]))
            request.masks.put(bits.to_bytes(rng.choice([3, 9]), "little"))
        for name, output in pipeline.advance(scheduler.schedule()):
            request, context = open_requests[name]
            if output.failure == NO_TOKEN_LEFT:
                assert expected_token(request, context) is None
            elif not output.failure:
                assert output.tokens == (expected_token(request, context),)
                assert_logprobs(output, request, context)
                context += output.tokens
            if output.is_last:
                endings[output.finish or output.failure.code] += 1
                del open_requests[name]
            elif request.masks:
                owed.append(name)
    assert not open_requests and scheduler.preemptions
    assert endings["stop"] > 10 < endings["length"]
    assert endings[NO_TOKEN_LEFT.code] > 5
    assert endings["unavailable"] <= operations.failures / 3
    assert (operations.failures > 30) == failing
    assert not runner.logits_processor._counts


def test_a_larger_batch_takes_no_more_tensor_operations():
    everything = LogitsParams(((2, 1.0),), 1.2, 0.5, 0.5, min_p=0.1, min_tokens=5, logprobs=3)
    everything = replace(everything, allowed_tokens=(2, 4, 7), bad_sequences=((4,), (2, 2)))
    kinds = [
        SamplingParams(9),
        SamplingParams(9, 0.7),
        SamplingParams(9, 0.7, top_p=0.9),
        SamplingParams(9, 0.7, top_p=0.9, top_k=5, stop_tokens=(END,), logits_params=everything),
    ]

    def operations_in_each_step(rows):
        runner = ModelRunner(SimpleNamespace(device=torch.device("cpu")), None, NO_SLOTS, None)
        runner.forward = lambda tokens, chunks: [torch.ones(len(chunks), 21)]
        # On a GPU, the noise is one launch.
        runner.sample = partial(sample, add_noise=lambda scores, seeds: scores.add_(1))
        scheduler = device_only(rows, step_tokens=4096)
        pipeline = Pipeline(runner, scheduler, StepTimer(), overlaps=True)
        for row in range(rows):
            params = kinds[row % len(kinds)]
            masks = params.logits_params and SimpleQueue()
            for _ in range(3 * bool(masks)):
                masks.put(b"\xff\xff")
            scheduler.add(EngineRequest(str(row), [4, 5, 6], params, b"", masks=masks))
        counts = []
        for _ in range(3):
            with TensorOperations() as operations:
                pipeline.advance(chunks := scheduler.schedule())
            assert len(chunks) == rows
            counts.append(operations.count)
        return counts

    operations_in_each_step(8)  # The first run also fills caches.
    few = operations_in_each_step(8)
    assert operations_in_each_step(256) == few and min(few) > 50
