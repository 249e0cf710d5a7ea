"""Compares one reply with the reference."""

import functools
from dataclasses import dataclass, field

from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.reference import NEAR_TIE


class WrongReply(Exception):
    pass


@dataclass
class Reply:
    """As much of a reply as has arrived."""

    text: str = ""
    spellings: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: str | None = None
    usage: dict | None = None


def check_reply(reference, tokenizer, prompt, count, reply, *, is_whole):
    """Return the reply's tokens and how many differ at a near tie, or raise WrongReply."""
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)

    def fits(tokens):
        return decode(tokens) == reply.text if is_whole else decode(tokens).startswith(reply.text)

    if reply.spellings:
        tokens = [ids_by_spelling(tokenizer)[spelling] for spelling in reply.spellings]
    elif not (tokens := next(filter(fits, _right_replies(reference, prompt, count)), None)):
        raise WrongReply(f"the reference does not say {reply.text!r}")
    logprobs = reference.logits(prompt, tokens).log_softmax(-1)
    chosen = logprobs[range(len(tokens)), tokens]
    gaps = logprobs.max(-1).values - chosen
    if gaps.max() >= NEAR_TIE:
        raise WrongReply(f"token {gaps.argmax()} is {gaps.max():.4f} below the best")
    # Wrong KV shows here even where it changes no token.
    for index, (given, right) in enumerate(zip(reply.logprobs, chosen.tolist(), strict=False)):
        if not abs(given - right) < NEAR_TIE:
            raise WrongReply(f"token {index} has the log-probability {given}, not {right}")
    if not fits(tokens):
        raise WrongReply(f"{reply.text!r} is not the text of its tokens")
    if is_whole:
        usage = reply.usage or {}
        got = len(tokens), reply.finish, usage.get("prompt_tokens"), usage.get("completion_tokens")
        if got != (count, "length", len(prompt), count):
            raise WrongReply(f"{count} tokens after {len(prompt)} were asked for, but got {got}")
    return tokens, int((gaps > 0).sum())


def _right_replies(reference, prompt, count, start=()):
    """Yield the greedy reply, then those that part from it at a near tie, to match a text with."""
    left = count - len(start)
    tokens = [*start, *(reference.greedy([*prompt, *start], left) if left else ())]
    yield tokens
    logits = reference.logits(prompt, tokens)
    for step, rival in (logits.max(-1, keepdim=True).values - logits < NEAR_TIE).nonzero().tolist():
        if step >= len(start) and rival != tokens[step]:
            yield from _right_replies(reference, prompt, count, [*tokens[:step], rival])


@functools.cache
def ids_by_spelling(tokenizer):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {
        bytes(map(byte_of.get, piece)).decode(errors="backslashreplace"): token
        for piece, token in tokenizer.get_vocab().items()
    }
