"""`/tokenize`, in vLLM's shape."""

from lorakeet_core.block_keys import unpack_tokens
from lorakeet_core.errors import ContextTooLong
from lorakeet_router.models import Model
from lorakeet_router.openai_api.prompts import of_chat
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.openai_api.requests import TokenizeBody
from lorakeet_router.tenants.directory import Target
from lorakeet_router.text.tokenizer import Scope

# People ask in order to learn whether a text fits, so it may be longer than the context.
MAX_TOKENS = 2**18


async def count_tokens(body: TokenizeBody, target: Target, model: Model, scope: Scope) -> Json:
    scope.limit = max(scope.limit, MAX_TOKENS)
    try:
        if body.prompt is None:
            prompt = await of_chat(body, model, target, scope)
        else:
            framed = body.add_special_tokens is not False
            prompt = await model.tokenizer.encode_text(body.prompt, scope, framed=framed)
    except ContextTooLong:
        raise ContextTooLong(f"the text has over {scope.limit} tokens") from None
    tokens, vocabulary = unpack_tokens(prompt.packed), model.tokenizer.vocabulary
    return {
        "count": len(tokens),
        "max_model_len": model.base.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(vocabulary.piece_of, tokens)) if body.return_token_strs else None,
    }
