"""Checks `allowed_token_ids` and `bad_words` for vLLM, and checks that vLLM could keep to them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from lorakeet_core.errors import BadRequest, Unavailable
from lorakeet_core.protocol.generate import LogitsParams, Output
from lorakeet_node_agent.engines.bans import NO_TOKEN_LEFT, Bans
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.vllm.client import VllmError

# Above these, vLLM's GPU runner raises inside a step, which ends the engine.
MAX_ALLOWED_TOKENS = 1024
MAX_BAD_SEQUENCES = 128
MAX_BAD_TOKENS = 1024
# This is all that vLLM says when it has drawn a token that the grammar forbids.
_GRAMMAR_BROKEN = "Internal server error"


def check_bans(params: LogitsParams, prompt: Sequence[int]) -> None:
    """Refuse bans that vLLM cannot apply."""
    sequences = params.bad_sequences
    if len(set(params.allowed_tokens)) > MAX_ALLOWED_TOKENS:
        raise BadRequest(
            f"allowed_token_ids: this pool's engine, vLLM, takes at most {MAX_ALLOWED_TOKENS}"
        )
    if sequences and not params.bad_words:
        raise BadRequest(
            "bad_words: this pool's engine, vLLM, spells them with the base model's vocabulary, "
            "and the adapter has its own"
        )
    if len(sequences) > MAX_BAD_SEQUENCES or sum(map(len, sequences)) > MAX_BAD_TOKENS:
        raise BadRequest(
            f"bad_words: this pool's engine, vLLM, takes at most {MAX_BAD_SEQUENCES} spellings "
            f"and {MAX_BAD_TOKENS} tokens in all. A word has up to two, with and without a space"
        )
    # vLLM looks for a word only in the tokens that it has drawn itself.
    reply = tuple(prompt[len(prompt) - params.continued :])
    if any(each[:size] == reply[-size:] for each in sequences for size in range(1, len(each))):
        raise Unavailable(
            "its agent was lost, and vLLM cannot take up a reply inside one of its bad_words"
        )


async def within_bans(
    outputs: AsyncGenerator[Output, None], request: EngineRequest
) -> AsyncGenerator[Output, None]:
    """Pass a reply on, and fail it at a banned token, which vLLM draws if no other is left."""
    sampling = request.sampling
    params = sampling.logits_params
    assert params
    bans = Bans(params)
    allowed = set(params.allowed_tokens)
    reply = list(request.prompt[len(request.prompt) - params.continued :])

    def is_banned(token: int) -> bool:
        if token in bans.always or (allowed and token not in allowed):
            return True
        if len(reply) < params.min_tokens and token in sampling.stop_tokens:
            return True
        return bool(reply) and (reply[-1], token) in bans.endings(reply, 0, len(reply) - 1)

    try:
        async with aclosing(outputs):
            async for output in outputs:
                for token in output.tokens:
                    if is_banned(token):
                        yield Output(failure=NO_TOKEN_LEFT)
                        return
                    reply.append(token)
                yield output
    except VllmError as refusal:
        if not (params.grammar and str(refusal) == _GRAMMAR_BROKEN):
            raise
        yield Output(failure=NO_TOKEN_LEFT)
