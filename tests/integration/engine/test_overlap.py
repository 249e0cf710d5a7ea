"""A step is launched before the last one's tokens are known, and no reply changes."""

import random
from array import array
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from lorakeet_core.protocol.generate import LogitsParams, SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.kv_copier import KvCopier
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.pipeline import Pipeline
from lorakeet_node_agent.engines.native.running_steps import RunningSteps
from lorakeet_node_agent.engines.step_timer import StepTimer
from support.fake_tier_io import device_only

BLOCKS = 9
VOCABULARY = 40
OVERFLOWS = 39


def next_token(context):
    return hash(tuple(context)) % VOCABULARY


class HashingRunner(ModelRunner):
    """Each block holds its tokens in place of KV, and the next token is a hash of all it reads."""

    def __init__(self):
        slots = SimpleNamespace(bytes_read_by=lambda chunks: 0)
        super().__init__(SimpleNamespace(device=torch.device("cpu")), None, slots, None)
        self.memory = {}
        self.overflows = OVERFLOWS

    def forward(self, tokens, chunks):
        given = iter(tokens.tolist())
        chosen = []
        for chunk in chunks:
            cells = [(chunk.sequence.blocks[at // 16], at % 16) for at in range(chunk.end)]
            self.memory.update((cell, next(given)) for cell in cells[chunk.start :])
            chosen += [next_token([self.memory[cell] for cell in cells])] * chunk.samples
        logits = torch.eye(VOCABULARY)[chosen]
        logits[torch.tensor([token == self.overflows for token in chosen], dtype=bool)] = torch.nan
        return [logits] * bool(chosen)


def expected_reply(request):
    reply = []
    params = request.sampling
    while len(reply) < params.max_tokens:
        if (token := next_token(request.prompt + reply)) == OVERFLOWS:
            return reply, None
        reply.append(token)
        if token in params.stop_tokens:
            return reply, "stop"
    return reply, "length"


@pytest.mark.parametrize("overlaps", [False, True])
def test_any_order_of_arrivals_stops_aborts_and_preemptions(overlaps):
    rng = random.Random(0)
    scheduler = device_only(BLOCKS, step_tokens=24)
    pipeline = Pipeline(HashingRunner(), scheduler, StepTimer(), overlaps)
    open_requests = {}
    known = [[1] * 30]
    endings = set()
    for step in range(6000):
        if step < 5000 and len(open_requests) < 6 and rng.random() < 0.3:
            # Earlier replies come back as prompts, so a block with a wrong key would be read.
            prompt = [*rng.choice(known[-9:])[: rng.randint(0, 70)], rng.randrange(2)]
            params = SamplingParams(rng.choice([1, 2, 20, 60]), stop_tokens=(rng.randrange(80),))
            scheduler.add(
                request := EngineRequest(str(step), prompt, params, b"", tenant=rng.choice("abc"))
            )
            open_requests[request.id] = request, []
        if open_requests and rng.random() < 0.02:
            del open_requests[aborted := rng.choice(sorted(open_requests))]
            assert scheduler.remove(aborted)
        for name, output in pipeline.advance(scheduler.schedule()):
            request, reply = open_requests[name]
            reply += output.tokens
            if output.is_last:
                assert (reply, output.finish) == expected_reply(request)
                known.append(request.prompt + reply)
                endings.add(output.finish)
                del open_requests[name]
    assert not open_requests and scheduler.allocator.available == BLOCKS
    assert endings == {None, "stop", "length"} and scheduler.preemptions > 50 < scheduler.hit_tokens


@pytest.mark.parametrize("overlaps", [False, True])
def test_masks_that_come_late_change_no_reply_and_hold_up_no_other(overlaps):
    def allowed(context):
        return (next_token(context) + 1) % OVERFLOWS

    rng = random.Random(0)
    scheduler = device_only(BLOCKS, step_tokens=24)
    runner = HashingRunner()
    pipeline = Pipeline(runner, scheduler, StepTimer(), overlaps)
    open_requests = {}
    owed = []
    known = [[1] * 30]
    ended = 0
    runner.overflows = None
    for step in range(5000):
        if step < 4000 and len(open_requests) < 5 and rng.random() < 0.3:
            prompt = [*rng.choice(known[-9:])[: rng.randint(0, 60)], rng.randrange(2)]
            masks = SimpleQueue() if rng.random() < 0.6 else None
            params = SamplingParams(rng.choice([1, 2, 20]), logits_params=masks and LogitsParams())
            scheduler.add(request := EngineRequest(str(step), prompt, params, b"", masks=masks))
            open_requests[request.id] = request, list(prompt)
            owed += [request.id] * bool(masks)
        for name in [name for name in owed if rng.random() < 0.5]:
            owed.remove(name)
            request, tokens = open_requests[name]
            request.masks.put((1 << allowed(tokens)).to_bytes(VOCABULARY // 8, "little"))
        chunks = scheduler.schedule()
        free = [s for s in scheduler.running if not s.request.masks and s.uncomputed == 1]
        assert set(free) <= {chunk.sequence for chunk in chunks}
        for name, output in pipeline.advance(chunks):
            request, tokens = open_requests[name]
            assert output.tokens == ((allowed if request.masks else next_token)(tokens),)
            tokens += output.tokens
            if output.is_last:
                assert len(tokens) == len(request.prompt) + request.sampling.max_tokens
                known.append(open_requests.pop(name)[1])
                ended += 1
            elif request.masks:
                owed.append(name)
    assert not open_requests and scheduler.allocator.available == BLOCKS
    assert ended > 300 and scheduler.preemptions > 10 < scheduler.hit_tokens


def test_a_sequence_is_preempted_and_restarted_while_it_awaits_a_blocks_last_token():
    scheduler = device_only(3, step_tokens=512)
    pipeline = Pipeline(HashingRunner(), scheduler, StepTimer(), overlaps=True)
    prompts = {"a": [1] * 16, "b": [2] * 16, "c": [3] * 15}
    requests = [EngineRequest(n, p, SamplingParams(8), b"", tenant=n) for n, p in prompts.items()]
    for request in requests:
        scheduler.add(request)
    outputs = [output for _ in range(60) for output in pipeline.advance(scheduler.schedule())]
    for request in requests:
        reply = [token for name, output in outputs if name == request.id for token in output.tokens]
        assert reply == expected_reply(request)[0]


def test_the_next_step_is_launched_before_the_last_is_reported():
    scheduler = device_only(BLOCKS, step_tokens=24)
    launched = []
    pipeline = Pipeline(
        HashingRunner(), scheduler, StepTimer(), True, lambda s: launched.append(s.chunks[0].end)
    )
    scheduler.add(EngineRequest("a", [1, 2], SamplingParams(3), b""))
    reported = [len(pipeline.advance(scheduler.schedule())) for _ in range(5)]
    assert (launched, reported) == ([2, 3, 4], [0, 1, 1, 1, 0])


def test_a_copy_waits_only_for_the_running_steps_that_use_its_blocks():
    running = RunningSteps(8)
    copier = KvCopier(torch.zeros((8, 4)), running)
    waited = []
    slab = copier.new_slab(1)
    for number, blocks in enumerate(array("i", pair) for pair in ([0, 1], [1, 2], [2, 3])):
        event = SimpleNamespace(wait=lambda number=number: waited.append(number))
        chunk = SimpleNamespace(sequence=SimpleNamespace(blocks=blocks), slot=None)
        running.note(SimpleNamespace(chunks=[chunk], end=event))
        del blocks[:]  # As when the sequence ends.
    host = [SimpleNamespace(slab=slab, index=0)]
    for block, steps in {0: [], 1: [1], 2: [1, 2], 7: []}.items():
        copier.copy_out([block], host)
        copier.copy_in(host, [block])
        assert waited == 2 * steps
        waited.clear()
