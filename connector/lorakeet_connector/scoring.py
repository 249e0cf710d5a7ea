"""Lets vLLM score a prompt without dying, running out of memory, or stalling other replies.

The agent sends no such request unless the metrics show that all of this is in place.
"""

import base64
import sys
from types import SimpleNamespace
from typing import Any

from lorakeet_connector.messages import SCORES, SCORES_LABEL

# At most this many logits exist at once. With their copies, they take about 512 MiB.
_GROUP_LOGITS = 2**25
_SECOND_RUNNERS_SCORER = "vllm.v1.worker.gpu.sample.prompt_logprob"
_NO_LORA = SimpleNamespace(add_lora_logits=lambda logits, *args, **kwargs: logits)


def score_prompts() -> None:
    from vllm.config import CacheConfig

    _skip_unadapted_head()
    _score_in_groups()
    _pack_scores()
    labels = CacheConfig.metrics_info
    CacheConfig.metrics_info = lambda cache: labels(cache) | {SCORES_LABEL: "True"}


def _skip_unadapted_head() -> None:
    """Leave out the head's LoRA while no slot has any, and the agent's adapters never do.

    vLLM gives it one row for each request. A prompt has more, and the CPU build dies of that.
    """
    from vllm.lora.layers.logits_processor import LogitsProcessorWithLoRA

    set_lora = LogitsProcessorWithLoRA.set_lora
    get_logits = LogitsProcessorWithLoRA._get_logits

    def load(head: Any, index: int, lora_a: Any, lora_b: Any, *args: Any, **kwargs: Any) -> None:
        set_lora(head, index, lora_a, lora_b, *args, **kwargs)
        # vLLM warms up with adapters of zeros.
        if lora_b.any():
            head.is_adapted = True

    def logits(head: Any, *args: Any, **kwargs: Any) -> Any:
        kernels = head.punica_wrapper
        head.punica_wrapper = kernels if getattr(head, "is_adapted", False) else _NO_LORA
        try:
            return get_logits(head, *args, **kwargs)
        finally:
            head.punica_wrapper = kernels

    LogitsProcessorWithLoRA.set_lora = load
    LogitsProcessorWithLoRA._get_logits = logits


def _score_in_groups() -> None:
    """Bound the logits, which vLLM's memory profile does not count. They can take gigabytes."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    original = WorkerWrapperBase.init_device

    def init_device(wrapper: Any) -> None:
        original(wrapper)
        rows = max(_GROUP_LOGITS // wrapper.vllm_config.model_config.get_vocab_size(), 1)
        if scorer := sys.modules.get(_SECOND_RUNNERS_SCORER):
            vars(scorer)["CHUNK_SIZE"] = rows
        runner = getattr(wrapper.worker, "model_runner", None)
        if hasattr(runner, "_get_prompt_logprobs_dict"):
            _divide_steps(runner, rows)

    WorkerWrapperBase.init_device = init_device


def _divide_steps(runner: Any, rows: int) -> None:
    """Show the older model runner each prompt's part of a step as several smaller steps."""
    original = runner._get_prompt_logprobs_dict

    def score(hidden: Any, scheduled: dict[str, int]) -> dict[str, Any]:
        finished: dict[str, Any] = {}
        for name in [name for name in runner.num_prompt_logprobs if name in scheduled]:
            request = runner.requests[name]
            computed = request.num_computed_tokens
            for done in range(0, scheduled[name], rows):
                request.num_computed_tokens = computed + done
                finished |= original(hidden[done:], {name: min(scheduled[name] - done, rows)})
            request.num_computed_tokens = computed
        return finished

    runner._get_prompt_logprobs_dict = score


def _pack_scores() -> None:
    """Return the scores as two arrays, if a request asks for that.

    vLLM would decode each token and build an object for it, and meanwhile serve nobody.
    """
    from vllm.v1.engine.output_processor import RequestState

    original = RequestState.from_new_request

    def create(*args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        request = kwargs.get("request") or args[1]
        if SCORES in (getattr(request.sampling_params, "extra_args", None) or {}):
            _divert_scores(state)
        return state

    RequestState.from_new_request = staticmethod(create)


def _divert_scores(state: Any) -> None:
    scored: list[Any] = []
    make_output = state.make_request_output

    def make(*args: Any, **kwargs: Any) -> Any:
        output = make_output(*args, **kwargs)
        if output and scored:
            output.kv_transfer_params = {SCORES: _pack(*scored[-1][:3])}
        return output

    state.logprobs_processor._update_prompt_logprobs = scored.append
    state.make_request_output = make


def _pack(tokens: Any, logprobs: Any, ranks: Any) -> list[str]:
    numbers = tokens.numpy().astype("<i4")
    numbers[:, 0] = ranks.numpy()
    values = logprobs.float().numpy().astype("<f4")
    return [base64.b64encode(each.tobytes()).decode() for each in (values, numbers)]
