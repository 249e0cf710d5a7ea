"""How many prompt tokens a step may run, which bounds the pause in the replies beside them."""

import math

# Up to this many replies, a step has its whole budget.
_SMALL_BATCH = 32
# A shorter step would spend so much on decoding that prompts could not keep up.
_LEAST_SHARE = 1 / 4


def prompt_budget(step_tokens: int, decoding: int) -> int:
    """Shrink the budget as more replies wait for the step, so that their total pause stays even."""
    if decoding <= _SMALL_BATCH:
        return step_tokens
    return math.ceil(step_tokens * max(_SMALL_BATCH / decoding, _LEAST_SHARE))
