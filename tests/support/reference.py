"""transformers + PEFT in float32: what every reply is compared with."""

import functools
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora.variants import get_alora_offsets_for_generate
from transformers import AutoTokenizer

from support.models import load_base

NEAR_TIE = 2e-3


class Reference:
    def __init__(self, model, adapter=None, vocab_size=None):
        has_tokenizer = adapter and (Path(adapter) / "tokenizer.json").exists()
        self._tokenizer_folder = adapter if has_tokenizer else model
        self.model = load_base(model, vocab_size)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter).eval()

    @functools.cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self._tokenizer_folder)

    @torch.inference_mode()
    def logits(self, prompt, reply):
        """The logits from which each token of the reply is chosen, with no cache."""
        tokens = torch.tensor([[*prompt, *reply[:-1]]])
        options = self._activation(prompt, tokens.shape[1] - len(prompt))
        return self.model(tokens, use_cache=False, logits_to_keep=len(reply), **options).logits[0]

    @torch.inference_mode()
    def assert_scores(self, prompt, scores, count, tolerance=1e-3):
        """`scores` has `Logprobs` for each token of the prompt but the first."""
        logits = self.model(torch.tensor([prompt]), use_cache=False, **self._activation(prompt, 0))
        rows = logits.logits[0, :-1].log_softmax(-1)
        for row, token, each in zip(rows, prompt[1:], scores, strict=True):
            own = row[token]
            assert abs(each.chosen - own) < tolerance
            assert (row > own + tolerance).sum() < each.rank <= (row >= own - tolerance).sum()
            assert len(dict(each.top)) == count
            for (other, value), expected in zip(each.top, row.topk(count).values, strict=True):
                assert abs(value - expected) < tolerance > abs(value - row[other])

    def _activation(self, prompt, more):
        """Where `generate` turns on an activated adapter. `forward` would search the reply too."""
        if not isinstance(self.model, PeftModel):
            return {}
        found = get_alora_offsets_for_generate(self.model, torch.tensor([prompt]))
        # An offset counts back from the last token, and is None if there is no invocation.
        return {name: [offset and offset + more] for name, (offset,) in found.items()}

    def assert_greedy(self, prompt, reply):
        """Each token is the reference's best, or nearly ties with it."""
        logits = self.logits(prompt, reply)
        gaps = logits.max(-1).values - logits[range(len(reply)), reply]
        assert gaps.max() < NEAR_TIE, f"token {gaps.argmax()} is {gaps.max()} below the best"

    @torch.inference_mode()
    def greedy(self, prompt, count, stop=()):
        tokens = torch.tensor([prompt])
        generated = self.model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=list(stop) or None,
            pad_token_id=0,
        )
        return generated[0, len(prompt) :].tolist()

    def text(self, prompt, count, *, ignore_eos=True):
        stop = () if ignore_eos else (self.tokenizer.eos_token_id,)
        return self.tokenizer.decode(self.greedy(prompt, count, stop), skip_special_tokens=True)

    def chat_prompt(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
