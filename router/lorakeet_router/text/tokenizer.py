"""A model's tokenizer and chat template: from messages or text to token ids, and back."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import tokenizers

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol.tokenizer import PromptFrame, TokenizerBundle
from lorakeet_core.runtime.tasks import KeyedSerialExecutor
from lorakeet_core.text.chat_template import Messages, Rendering, Templates, Variables
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_core.text.vocabulary import frame_of
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.vocabulary import SharedVocabulary, Vocabulary, off_loop

# This bounds what a template can make of a request, whatever the context.
MAX_PROMPT_CHARACTERS = 16 * 1024**2
# A render leaves the event loop after this time. One of more messages does not begin there, since
# many templates read them all before they write any.
_INLINE_SECONDS = 0.002
_INLINE_MESSAGES = 512
_TRUSTED = Templates()
_NO_FRAME = PromptFrame()
_RENDERS = KeyedSerialExecutor()


@dataclass(slots=True)
class PromptScope:
    """Whose prompt it is, and the most tokens that it may have."""

    cache: PromptCache
    root: bytes
    tenant: str
    limit: int
    is_salted: bool = False
    purge: str = ""
    """The id of the tenant's last purge, which `root` covers."""


@dataclass(frozen=True, eq=False)
class Tokenizer:
    vocabulary: Vocabulary
    frame: PromptFrame
    stop_tokens: tuple[int, ...]
    template: str | None
    template_tokens: Mapping[str, str]
    sandbox: TemplateSandbox | None = None
    """If this is set, as it is for a tenant's template, the template runs in the sandbox."""

    @classmethod
    def of_base(cls, bundle: TokenizerBundle) -> "Tokenizer":
        backend = tokenizers.Tokenizer.from_str(bundle.tokenizer_json)
        vocabulary = SharedVocabulary(backend, max(map(len, backend.get_vocab())))
        template = bundle.chat_template
        if template:
            # Compiling takes up to 100 ms. If it fails, the first chat will say why.
            with suppress(Exception):
                _TRUSTED.prepare(template)
        template_tokens = bundle.special_tokens
        return cls(vocabulary, frame_of(backend), bundle.stop_tokens, template, template_tokens)

    @property
    def special_tokens(self) -> set[int]:
        return self.vocabulary.special_tokens

    async def render_chat(
        self,
        messages: Messages,
        scope: PromptScope,
        owner: str = "",
        variables: Variables | None = None,
        *,
        is_long: bool = False,
    ) -> str:
        """Render a chat. Time in the sandbox counts against the namespace `owner`.

        One that `is_long` for its variables is rendered off the event loop.
        """
        if self.template is None:
            raise BadRequest("this model has no chat template: use /v1/completions", param="model")
        given = {**self.template_tokens, **variables} if variables else self.template_tokens
        arguments = self.template, given, messages, self.max_characters(scope)
        if sandbox := self.sandbox:
            caller = scope.tenant, owner, self.template
            return await _RENDERS.run(caller, lambda: sandbox.render(owner, *arguments))
        rendering = _TRUSTED.start(*arguments)
        is_short = not is_long and _turns_and_calls(messages) <= _INLINE_MESSAGES
        if is_short and _ends_soon(rendering):
            return rendering.finish()
        return await off_loop(scope.tenant, rendering.finish)

    async def encode_text(self, text: str, scope: PromptScope, *, framed: bool = True) -> Prompt:
        if len(text) > (most := self.max_characters(scope)):
            raise ContextTooLong(
                f"a prompt of over {most} characters cannot fit the {scope.limit}-token context"
            )
        frame = self.frame if framed else _NO_FRAME
        return await scope.cache.encode(
            text,
            self.vocabulary,
            frame,
            scope.root,
            scope.tenant,
            scope.limit,
            scope.is_salted,
            scope.purge,
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(tokens)

    def max_characters(self, scope: PromptScope) -> int:
        return min(scope.limit * self.vocabulary.longest_token, MAX_PROMPT_CHARACTERS)


def _ends_soon(rendering: Rendering) -> bool:
    """Run a template briefly, and return whether it has ended. Most have at the first step."""
    if not rendering.advance():
        return True
    deadline = time.thread_time() + _INLINE_SECONDS
    while rendering.advance():
        if time.thread_time() > deadline:
            return False
    return True


def _turns_and_calls(messages: Messages) -> int:
    return len(messages) + sum([len(m["tool_calls"]) for m in messages if "tool_calls" in m])
