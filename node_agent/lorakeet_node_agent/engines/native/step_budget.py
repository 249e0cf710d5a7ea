"""How many prompt tokens a step may run, which bounds the pause in the replies beside them."""


def prompt_budget(step_tokens: int, decoding: int) -> int:
    return step_tokens
