"""Hundreds of adapters of mixed ranks in one batch, against PEFT. A GPU runs this on Triton."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.engines import run_engine
from support.models import ALL_PROJECTIONS, load_base, random_prompt

COUNT = 200


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Each adapter's folder and prompt, with PEFT's greedy reply and its log-probabilities."""
    folder = tmp_path_factory.mktemp("many")
    torch.manual_seed(0)
    base = load_base(tiny_model)
    made = []
    for number in range(COUNT):
        rank = 4 + number % 61
        targets = ALL_PROJECTIONS[number % 3 :: 1 + number % 2]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
        model = get_peft_model(base, config).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.3 / rank**0.5)
        model.save_pretrained(folder / str(number), save_embedding_layers=False)
        prompt = random_prompt(2 + number % 19, seed=number)
        with torch.inference_mode():
            logits = model(torch.tensor([prompt])).logits[0, -1]
            follow_on = model(torch.tensor([[*prompt, logits.argmax()]])).logits[0, -1]
        made.append((folder / str(number), prompt, torch.stack([logits, follow_on])))
        base = model.unload()
    return made


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_200_adapters_of_ranks_4_to_64_in_one_batch_equal_peft(tiny_model, adapters, kernels):
    options = {"kv_bytes": None, "slots": None, "max_rank": 64, "max_seqs": COUNT}
    with run_engine(tiny_model, kernels=kernels, step_tokens=4096, **options) as driver:
        for slot, (folder, _, _) in enumerate(adapters):
            driver.load(slot, folder)
        requests = [driver.request(each[1], 2, slot) for slot, each in enumerate(adapters)]
        with driver.between_steps():
            results = [driver.submit(request) for request in requests]
        driver.until(lambda: all(result.last for result in results))
    assert [len(set(batch)) for batch in driver.batches] == [COUNT, COUNT]
    for result, (_, _, expected) in zip(results, adapters, strict=True):
        logprobs = torch.stack(result.logits).log_softmax(-1)
        torch.testing.assert_close(logprobs, expected.log_softmax(-1), atol=1e-3, rtol=0)
