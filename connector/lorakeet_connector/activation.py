"""Runs activated LoRA in vLLM: a request's adapter applies only from a position of its prompt on.

vLLM's kernels take an adapter for each token, so earlier tokens are given none. That follows from
a token's position alone, and so holds however it comes to be computed: in any chunk, after a failed
load, or after a preemption. The blocks before the position also get the base model's hashes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from lorakeet_connector.messages import ACTIVATION

_NO_ADAPTER = 0
_NO_SLOT = -1
ExtraKeys = tuple[Any, ...] | None


def activation_of(request: Any) -> Sequence[Any] | None:
    """Return the request's position, followed by whatever names its adapter to the agent."""
    extra_args = getattr(request.sampling_params, "extra_args", None) or {}
    fields = extra_args.get(ACTIVATION)
    return fields if isinstance(fields, list) and fields and type(fields[0]) is int else None


def block_extra_keys(keys: ExtraKeys, activation: Sequence[Any], start: int, end: int) -> ExtraKeys:
    """Return what a block's hash covers besides its tokens. `keys` are those of a plain adapter."""
    position = activation[0]
    if end <= position:
        return tuple(key for key in keys or () if key[0] != "lora") or None
    if start <= position:
        # Later hashes are chained from this one, and the block's KV event repeats the key.
        return (*(keys or ()), (ACTIVATION, (ACTIVATION, *activation)))
    return keys


class TokenMask:
    """Follows one rank's steps, by the scheduler's own counts, which every model runner obeys."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._computed: dict[str, int] = {}

    def begin_step(self, step: Any) -> None:
        for name in step.finished_req_ids:
            self._positions.pop(name, None)
        for request in step.scheduled_new_reqs:
            if activation := activation_of(request):
                self._positions[request.req_id] = activation[0]
        if self._positions:
            running = step.scheduled_cached_reqs
            self._computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
            self._computed |= {r.req_id: r.num_computed_tokens for r in step.scheduled_new_reqs}

    def apply(
        self, adapters: tuple[int, ...], requests: Iterable[str], counts: Iterable[int]
    ) -> tuple[int, ...]:
        """Return each token's adapter. The batch has `counts` tokens of `requests`, in order."""
        if not self._positions:
            return adapters
        masked = list(adapters)
        start = 0
        for name, count in zip(requests, map(int, counts), strict=False):
            if name in self._positions:
                before = max(min(self._positions[name] - self._computed[name], count), 0)
                masked[start : start + before] = [_NO_ADAPTER] * before
            start += count
        return tuple(masked)


_mask = TokenMask()


def share_base_blocks() -> None:
    from vllm.v1.core import block_pool, kv_cache_utils

    original = kv_cache_utils.generate_block_hash_extra_keys

    def extra_keys(request: Any, start: int, end: int, *args: Any, **kwargs: Any) -> Any:
        result = original(request, start, end, *args, **kwargs)
        if activation := activation_of(request):
            return block_extra_keys(result[0], activation, start, end), *result[1:]
        return result

    kv_cache_utils.generate_block_hash_extra_keys = extra_keys
    block_pool.generate_block_hash_extra_keys = extra_keys


def follow_steps() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    original = WorkerWrapperBase.execute_model

    def execute(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        _mask.begin_step(scheduler_output)
        return original(worker, scheduler_output, *args, **kwargs)

    WorkerWrapperBase.execute_model = execute


def mask_in_first_runner() -> None:
    """Mask the tokens in the older model runner, which the CPU build uses."""
    from vllm.v1.worker.gpu_input_batch import InputBatch

    original = InputBatch.make_lora_inputs

    def inputs(batch: Any, num_scheduled_tokens: Any, *args: Any, **kwargs: Any) -> Any:
        samples, tokens, *rest = original(batch, num_scheduled_tokens, *args, **kwargs)
        return samples, _mask.apply(tokens, batch.req_ids, num_scheduled_tokens), *rest

    InputBatch.make_lora_inputs = inputs


def mask_in_second_runner() -> None:
    """Mask the tokens in the newer model runner, which GPUs use by default."""
    from vllm.v1.worker.gpu.lora_utils import LoraState

    original = LoraState.make_lora_inputs

    def inputs(
        state: Any, req_ids: Any, idx_mapping: Any, num_scheduled_tokens: Any, *args: Any, **kw: Any
    ) -> Any:
        arguments = req_ids, idx_mapping, num_scheduled_tokens, *args
        samples, tokens, *rest = original(state, *arguments, **kw)
        return samples, _mask.apply(tokens, req_ids, num_scheduled_tokens), *rest

    LoraState.make_lora_inputs = inputs


def clear_stale_slots() -> None:
    """Keep an earlier step's adapters off a step whose tokens are all masked.

    vLLM does not write its kernels' table of tokens' slots if no token has one. But it picks a CUDA
    graph by the requests' adapters, and in that graph the experts' kernel reads the table.
    """
    from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

    original = PunicaWrapperBase._update_base_metadata

    def update(wrapper: Any, mapping: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, mapping, *args, **kwargs)
        if hasattr(wrapper, "token_mapping_meta") and not any(mapping.index_mapping):
            wrapper.token_mapping_meta.token_lora_mapping.fill_(_NO_SLOT)

    PunicaWrapperBase._update_base_metadata = update
