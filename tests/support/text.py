"""Tokenises as a router does, with nothing cached."""

from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope


async def encode_text(tokenizer, text, limit):
    return unpack_tokens(
        (await tokenizer.encode_text(text, PromptScope(PromptCache(), b"", "", limit))).packed
    )


async def encode_chat(tokenizer, messages, limit, owner=""):
    scope = PromptScope(PromptCache(), b"", "", limit)
    text = await tokenizer.render_chat(messages, scope, owner)
    return unpack_tokens((await tokenizer.encode_text(text, scope, framed=False)).packed)
