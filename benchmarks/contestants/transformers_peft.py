"""transformers + PEFT in float32, in this process. Its replies are the reference."""

import time
from contextlib import nullcontext
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer
from transformers.generation import BaseStreamer

from support.models import SMOLLM, load_base
from workload import Reply, Request

ATTENTION = "sdpa"


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class TransformersPeft:
    name = "transformers + PEFT"
    has_cache = False

    def __init__(self, adapters: dict[str, Path]) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        # A copy without PEFT's wrappers, which cost time even with no adapter.
        self._base = load_base(SMOLLM)
        wrapped = load_base(SMOLLM)
        for model in (self._base, wrapped):
            model.set_attn_implementation(ATTENTION)
        (first, folder), *others = adapters.items()
        self._adapted = PeftModel.from_pretrained(wrapped, folder, first)
        for name, folder in others:
            self._adapted.load_adapter(folder, name)
        self._adapted.eval()

    def turn(self, race: str) -> nullcontext:
        return nullcontext()

    def generate(self, requests: list[Request]) -> list[Reply]:
        """The requests must be of one shape."""
        names = [request.adapter for request in requests]
        model = self._adapted if any(names) else self._base
        mixing = {}
        if len(set(names)) > 1:
            mixing = {"adapter_names": names}
        elif names[0]:
            model.set_adapter(names[0], inference_mode=True)
        prompts = torch.tensor([request.prompt for request in requests])
        clock = _Clock()
        started = time.perf_counter()
        with torch.inference_mode():
            tokens = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=requests[0].count,
                do_sample=False,
                eos_token_id=None,
                streamer=clock,
                **mixing,
            )
        arrivals = [at - started for at in clock.times[1:]]  # The first is the prompt's echo.
        texts = self._tokenizer.batch_decode(
            tokens[:, prompts.shape[1] :], skip_special_tokens=True
        )
        return [Reply(text, arrivals) for text in texts]
