"""Compares a set of kernels with the reference, on a small random model, before they serve."""

import math
import random
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE, Kernels, KernelsUnusable
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks, block_shape
from lorakeet_node_agent.engines.native.layers import row_order
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import Extras, LoraWeights
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.prompt_scores import Scorer, score
from lorakeet_node_agent.engines.native.sampler import AddNoise, Sampler, sample
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence, blocks_for
from lorakeet_node_agent.engines.native.slots import PageLayout, Slots, with_own_pages
from lorakeet_node_agent.model.config import FUSED_PROJECTIONS, HEAD, ModelConfig
from lorakeet_node_agent.model.layout import layer_path

# Each case adds one kernel to those before it. A chunk is (slot, start, end).
_CASES: dict[str, list[tuple[int | None, int, int]]] = {
    "attention over a prompt": [(None, 0, 37), (None, 21, 70)],
    "attention when decoding": [(None, 0, 1), (None, 31, 32), (None, 80, 81)],
    "LoRA when decoding": [(None, 5, 6), (0, 16, 17), (1, 40, 41), (1, 3, 4)],
    "LoRA over a prompt": [(1, 9, 10), (0, 0, 35), (1, 16, 23), (None, 0, 5)],
    "an adapter's DoRA, biases, norms and head": [(2, 4, 5), (0, 2, 3), (2, 0, 9)],
}
_BLOCKS = 12
_VOCABULARY = 200
_WINDOW = 24
# These are the largest relative errors, as `worst_error` measures them.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}


@torch.inference_mode()
def check_kernels(
    kernels: Kernels, config: ModelConfig, max_rank: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise KernelsUnusable, naming the first case in which the kernels and reference differ."""
    windows = tuple({window and _WINDOW: None for window in config.windows})
    config = replace(config, layers=len(windows), windows=windows, vocab_size=_VOCABULARY)
    reference = random_runner(REFERENCE, config, max_rank, dtype, device, _BLOCKS)
    tested = random_runner(kernels, config, max_rank, dtype, device, _BLOCKS)
    blocks = reference.blocks
    own_blocks = tested.blocks
    weights = RandomWeights(dtype, device, dtype)
    for name, spans in _CASES.items():
        own_blocks.copy_(blocks.copy_(weights.values(*blocks.shape)))
        chunks = _chunks(spans)
        tokens = torch.arange(sum(chunk.size for chunk in chunks), device=device)
        expected, logits = (torch.cat(r.forward(tokens, chunks)) for r in (reference, tested))
        _compare(f"the KV that is written for {name}", _kv(own_blocks, chunks), _kv(blocks, chunks))
        _compare(name, logits, expected)


def check_sampler(tested: Sampler) -> None:
    logits = RandomWeights(torch.float32, torch.device("cpu"), torch.float32).values(24, 1001)
    draws = [
        (SamplingParams(1, row % 3, (1, 0.7)[row % 2], row // 12 * 40), row) for row in range(24)
    ]
    if not torch.equal(tested(logits, draws), sample(logits, draws)):
        raise KernelsUnusable("sampling differs from plain torch")


def check_scorer(tested: Scorer) -> None:
    # No two are equal, since either order of a tie would be right.
    logits = torch.randperm(3003, generator=torch.Generator().manual_seed(0)).view(3, -1) / 500
    tokens = torch.tensor([0, 1000, 1001])
    values, numbers = tested(logits, tokens, 3)
    expected_values, expected_numbers = score(logits, tokens, 3)
    if not (values.allclose(expected_values, atol=1e-4) and numbers.equal(expected_numbers)):
        raise KernelsUnusable("scoring differs from plain torch")


def check_noise(add_noise: AddNoise, device: torch.device) -> None:
    """Check the noise's distribution alone, since other kernels draw other numbers from a seed."""
    noise = torch.zeros((3, 10_001), device=device)
    add_noise(noise, [2**62, 2**62, 2**62 + 1])
    first, same_seed, other_seed = noise.cpu()
    # Gumbel's cumulative distribution function makes its noise uniform.
    shares = first.neg().exp().neg().exp().sort().values
    is_gumbel = (shares - torch.linspace(0, 1, len(shares))).abs().max() < 0.03
    is_independent = torch.corrcoef(torch.stack([first, other_seed]))[0, 1].abs() < 0.05
    if not (is_gumbel and is_independent and torch.equal(first, same_seed)):
        raise KernelsUnusable("the sampler's noise is not Gumbel noise that follows its seed")


class RandomWeights:
    """Seeded random weights, whose values are exact in both `dtype` and `matrix_dtype`."""

    def __init__(self, dtype: torch.dtype, device: torch.device, matrix_dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.device = device
        self._matrix_dtype = matrix_dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, key: str) -> bool:
        return False

    def take(self, key: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            mean = 1 if "norm" in key else 0
            return (self.values(*shape) / 4 + mean).to(self.dtype)
        scale = 2.0 ** -(shape[1].bit_length() // 2)
        return (self.values(*shape) * scale).to(self._matrix_dtype)

    def values(self, *shape: int) -> Tensor:
        steps = torch.randint(-112, 113, shape, generator=self._generator, device=self.device)
        return steps.to(self.dtype) / 64


def random_runner(
    kernels: Kernels,
    config: ModelConfig,
    max_rank: int,
    dtype: torch.dtype,
    device: torch.device,
    block_count: int,
) -> ModelRunner:
    """Return a model runner with the same model and three adapters, whatever the kernels."""
    weights = RandomWeights(dtype, device, kernels.matrix_dtype or dtype)
    model = Llama(config, weights, kernels.projection)
    slots: Slots
    if kernels.host_slots:
        slots = kernels.host_slots(config)
    else:
        layout = PageLayout.around(config, math.prod(block_shape(config)))
        slots = with_own_pages(layout, 3, max_rank, 3 * layout.most_pages(max_rank), dtype, device)
        # In service, an adapter's pages are in no order.
        random.Random(0).shuffle(slots.free)
    for slot in range(3):
        slots.load(slot, random_adapter(config, weights, max_rank, slot))
    blocks = allocate_blocks(config, block_count, dtype, device)
    return ModelRunner(model, blocks, slots, kernels.layers(model, blocks, slots))


def random_adapter(
    config: ModelConfig, weights: RandomWeights, max_rank: int, slot: int
) -> LoraWeights:
    """Return a slot's adapter: full ranks for 0, uneven ranks for 1, and extras too for 2."""
    shrink = {}
    expand = {}
    for index, (module, (outputs, inputs)) in enumerate(config.projection_shapes.items()):
        rank = min((3, 0, 17, 8, 0, 1, 5)[index], max_rank) if slot else max_rank
        if rank:
            shrink[module] = weights.values(config.layers, rank, inputs) / inputs**0.5
            expand[module] = weights.values(config.layers, rank, outputs) / (2 * rank**0.5)
    extras = _random_extras(config, weights) if slot == 2 else None
    return LoraWeights(shrink, expand, extras, config.vocab_size, None)


def _random_extras(config: ModelConfig, weights: RandomWeights) -> Extras:
    extras = Extras(config.vocab_size)
    for layer, fused in product(range(config.layers), FUSED_PROJECTIONS):
        width = config.fused_outputs(fused)
        for group in (extras.gains, extras.offsets):
            group[layer_path(layer, fused)] = weights.values(width) / 8
    for path, size in config.norm_sizes.items():
        extras.norms[path] = weights.take(path, size)
    ids = torch.arange(0, config.vocab_size, 3, device=weights.device)
    extras.token_ids[HEAD] = ids
    extras.token_rows[HEAD] = weights.take(HEAD, len(ids), config.hidden_size).to(weights.dtype)
    return extras


def dummy_chunk(blocks: list[int], slot: int | None, start: int, end: int) -> Chunk:
    sequence = Sequence(EngineRequest("", [0] * end, SamplingParams(1), b"", slot))
    sequence.blocks.extend(blocks)
    return Chunk(sequence, start, end)


def worst_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest norm of a row's error, relative to the norm of the expected row."""
    errors = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    return float(errors.max())


def _chunks(spans: list[tuple[int | None, int, int]]) -> list[Chunk]:
    free = [5 * index % _BLOCKS for index in range(_BLOCKS)]
    chunks = []
    for slot, start, end in spans:
        chunks.append(dummy_chunk([free.pop() for _ in range(blocks_for(end))], slot, start, end))
    return sorted(chunks, key=row_order)


def _kv(blocks: Tensor, chunks: list[Chunk]) -> Tensor:
    """Return the chunks' KV, with a row for each token of each context."""
    by_token = blocks.movedim(3, 1).flatten(2)
    return torch.cat([by_token[list(c.sequence.blocks)].flatten(0, 1)[: c.end] for c in chunks])


def _compare(name: str, actual: Tensor, expected: Tensor) -> None:
    if not (error := worst_error(actual, expected)) <= TOLERANCE[expected.dtype]:
        raise KernelsUnusable(f"{name} differs from plain torch by {error:.2%}")
