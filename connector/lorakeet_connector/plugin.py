"""A vLLM plugin that sizes the server, runs activated LoRA, scores, purges, and mends a few slips.

Each part is left out in a vLLM that lacks the code in question, so later releases still start.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from lorakeet_connector import activation
from lorakeet_connector.purging import evict_on_purge
from lorakeet_connector.scoring import score_prompts
from lorakeet_connector.sizing import size_at_start


def register() -> None:
    """vLLM calls this once in each of its processes, before it reads its config."""
    for part in (
        size_at_start,
        activation.share_base_blocks,
        activation.follow_steps,
        activation.mask_in_first_runner,
        activation.mask_in_second_runner,
        activation.clear_stale_slots,
        score_prompts,
        evict_on_purge,
        _refuse_long_bad_words,
        _skip_tokens_with_no_adapter,
        _stay_text_only,
        _adapt_gates,
        _take_one_token_prompts,
        _seed_chunked_prompts,
        _zero_reused_blocks,
    ):
        with suppress(ImportError, AttributeError):
            part()


def _refuse_long_bad_words() -> None:
    """Refuse more tokens than the GPUs' model runner takes, since it would raise inside a step.

    The agent counts them too, but only vLLM knows for certain how it spells the words.
    """
    from vllm import envs
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    most = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    original = SamplingParams.update_from_tokenizer

    def spell(params: Any, *args: Any, **kwargs: Any) -> None:
        original(params, *args, **kwargs)
        if sum(map(len, params.bad_words_token_ids or ())) > most:
            raise VLLMValidationError(f"bad_words may have at most {most} tokens in all")

    SamplingParams.update_from_tokenizer = spell


def _skip_tokens_with_no_adapter() -> None:
    """Keep the CPU build's LoRA off the tokens whose slot is -1, which it takes for the last."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    def skipping(kernel: Callable[..., None]) -> Callable[..., None]:
        def run(inputs: Any, weights: Any, output: Any, slots: Any, *args: Any, **kw: Any) -> None:
            if slots.numpy().min(initial=0) == 0:
                kernel(inputs, weights, output, slots, *args, **kw)
            elif len(rows := (slots >= 0).nonzero().flatten()):
                part = output[rows]
                kernel(inputs[rows], weights, part, slots[rows], *args, **kw)
                output[rows] = part

        return run

    original = PunicaWrapperCPU.__init__

    def create(wrapper: Any, tokens: int, max_batches: int, *args: Any, **kw: Any) -> None:
        # It has a table of the runs of tokens with one slot, and an activated request has two.
        original(wrapper, tokens, 2 * max_batches, *args, **kw)

    PunicaWrapperCPU.__init__ = create
    for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
        setattr(lora_ops, name, skipping(getattr(lora_ops, name)))


def _stay_text_only() -> None:
    """Keep to --language-model-only, as 0.36 does.

    With any KV connector, 0.32 accepts images' embeddings again, and so needs the processor.
    """
    from vllm.config import VllmConfig

    original = VllmConfig._resolve_mm_embedding_inputs

    def resolve(config: Any) -> None:
        multimodal = getattr(config.model_config, "multimodal_config", None)
        if not getattr(multimodal, "language_model_only", False):
            original(config)

    VllmConfig._resolve_mm_embedding_inputs = resolve


def _adapt_gates() -> None:
    """Apply LoRA on the router and the shared expert's gate, in Qwen's mixtures of experts.

    vLLM wraps both for LoRA, but the layers that call them keep their references to the plain
    ones. An agent's trial shows whether each has an effect, with or without this.
    """
    from vllm.lora.model_manager import LoRAModelManager

    original = LoRAModelManager._create_lora_modules

    def create(manager: Any) -> None:
        original(manager)
        wrappers = {getattr(each, "base_layer", each): each for each in manager.modules.values()}
        for caller in list(manager.model.modules()):
            for name, child in list(caller.named_children()):
                if name in ("gate", "expert_gate") and child in wrappers:
                    setattr(caller, name, wrappers[child])

    LoRAModelManager._create_lora_modules = create


def _zero_reused_blocks() -> None:
    """Keep an adapter that overflows from spoiling whoever gets its blocks next, on a CPU.

    The kernel weighs the unused end of a block by zero, which does not cancel a NaN there.
    """
    from vllm.platforms import current_platform
    from vllm.v1.kv_cache_interface import KVCacheConfig

    if current_platform.is_cpu():
        KVCacheConfig.needs_kv_cache_zeroing = True


def _seed_chunked_prompts() -> None:
    """Keep the CPU build alive on a request with a seed whose prompt takes several steps.

    vLLM draws for such a row and then winds its generator back, which only a GPU's can do.
    """
    from vllm.platforms import current_platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    if not current_platform.is_cpu():
        return
    original = WorkerWrapperBase.init_device

    def init_device(wrapper: Any) -> None:
        original(wrapper)
        runner = wrapper.worker.model_runner
        if hasattr(runner, "discard_request_mask"):
            runner.sample_tokens = partial(sample, runner, runner.sample_tokens)

    def sample(runner: Any, sample_tokens: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        generators = runner.input_batch.generators
        prefilling = [row for row in generators if runner.discard_request_mask.np[row]]
        hidden = {row: generators.pop(row) for row in prefilling}
        try:
            return sample_tokens(*args, **kw)
        finally:
            generators.update(hidden)

    WorkerWrapperBase.init_device = init_device


def _take_one_token_prompts() -> None:
    """Keep the CPU build alive on a prompt of one token, if the model has linear attention.

    The kernel checks a stride that torch's `contiguous` leaves as it is for a single row.
    """
    import torch
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    original = gdn_attention._causal_conv1d_fwd_cpu

    def convolve(x: torch.Tensor, **options: Any) -> Any:
        if x.shape[1] == 1:
            x = x.T.clone(memory_format=torch.contiguous_format).T
        return original(x=x, **options)

    gdn_attention._causal_conv1d_fwd_cpu = convolve
