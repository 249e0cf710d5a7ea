"""vLLM's /tokenize and /detokenize."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.fields import refusal
from lorakeet_router.api.bodies.request import TokensBody
from lorakeet_router.api.bodies.sampling import TokenId
from lorakeet_router.api.completions.requests import Messages, MessagesFields
from lorakeet_router.inference.prompts import MAX_COUNTED_TOKENS, PromptEncoder


class TokenizeBody(MessagesFields, TokensBody):
    """It has either `prompt` or `messages`."""

    messages: Messages = []  # noqa: RUF012
    prompt: str | None = None
    add_special_tokens: bool | None = None
    """Only for `prompt`, where it is true by default."""
    return_token_strs: bool = False

    def opening(self) -> Iterator[tuple[str, str]]:
        return super().opening() if self.prompt is None else iter([("prompt", self.prompt)])

    async def answer(self, prompts: PromptEncoder) -> Json:
        given = self.conversation() if self.prompt is None else self.prompt
        prompt = await prompts.encode_to_count(given, framed=self.add_special_tokens is not False)
        tokens = unpack_tokens(prompt.packed)
        piece_of = prompts.model.tokenizer.vocabulary.piece_of
        return {
            "count": len(tokens),
            "max_model_len": prompts.model.base.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(piece_of, tokens)) if self.return_token_strs else None,
        }

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise refusal("prompt", "give either it or messages")
        if self.messages and self.add_special_tokens:
            raise refusal("add_special_tokens", "a chat template writes them itself")
        if not self.messages and (self.tools or self.chat_template_kwargs):
            raise refusal("messages", "tools and chat_template_kwargs need them")
        return self


class DetokenizeBody(TokensBody):
    tokens: list[TokenId] = Field(max_length=MAX_COUNTED_TOKENS, fail_fast=True)

    def opening(self) -> Iterator[tuple[str, str]]:
        yield "prompt", str(self.tokens)

    async def answer(self, prompts: PromptEncoder) -> Json:
        return {"prompt": await prompts.decode(self.tokens, "tokens")}
