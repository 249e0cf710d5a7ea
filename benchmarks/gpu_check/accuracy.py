"""Our error in bfloat16 against PEFT's own, both measured from PEFT in float32."""

import gc

import torch

from figures import ratios, report
from gpu_check.limits import DEVICE, report_against

PROMPTS = (30, 300, 1000, 2000)
REPLY_TOKENS = 16
MOST_ERROR = 1.5


def against_float32(setup):
    # One batch, so that both the prompts' kernels and the graphs have a part in the logits.
    options = {"dtype": "bfloat16", "max_seqs": len(PROMPTS)}
    with setup.engine(2 * sum(PROMPTS), adapters=1, recording=True, **options) as driver:
        results = driver.run(*(driver.request(setup.prompt(n), REPLY_TOKENS, 0) for n in PROMPTS))
    exact = peft_logits(setup, torch.float32, results)
    ours = errors([torch.stack(result.logits) for result in results], exact)
    theirs = errors(peft_logits(setup, torch.bfloat16, results), exact)
    print("The logits' error in bfloat16, as a share of their length in float32")
    report("Lorakeet", ours, "%")
    report("transformers + PEFT", theirs, "%")
    report_against("ratio", ratios(ours, theirs), "x", most=MOST_ERROR)
    assert max(ratios(ours, theirs)) <= MOST_ERROR


@torch.inference_mode()
def peft_logits(setup, dtype, results):
    """Return PEFT's logits for each token of our replies."""
    gc.collect()  # The last model makes room.
    model = setup.peft(dtype)
    logits = []
    for result in results:
        tokens = torch.tensor([result.prompt + result.tokens[:-1]], device=DEVICE)
        output = model(input_ids=tokens, use_cache=False, logits_to_keep=REPLY_TOKENS)
        logits.append(output.logits[0].float().cpu())
    return logits


def errors(logits, exact):
    pairs = zip(logits, exact, strict=True)
    return [100 * float((own - wanted).norm() / wanted.norm()) for own, wanted in pairs]
