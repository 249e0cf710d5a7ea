"""Follows constrained replies, and hands the engine each next mask.

The work is done in other processes: a schema is a tenant's, and reading a vocabulary would hold
Python's lock, and so every other reply, for up to a second.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from lorakeet_core.errors import BadSchema, OverLimit, RequestError, Unavailable
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.codec import decode
from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER, AdapterTokenizer, TokenizerBundle
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import OneEach, spawn
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_node_agent.requests.grammar_worker import (
    COMPILE_SECONDS,
    GrammarRules,
    GrammarVocabulary,
    Matchers,
)
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers
from lorakeet_node_agent.tokenizer.worker_memory import AMPLE_BYTES, worker_memory

WORKERS = 4
MEMORY_BYTES = 4 * 1024**3
_VOCABULARY_SECONDS = 60.0
_STEP_SECONDS = 2.0
# A worker that has read an adapter's vocabulary ends when it has been idle for this long.
IDLE_SECONDS = 60.0
_numbers = itertools.count()


class Guides:
    def __init__(self, base: TokenizerBundle, tokenizers: RevisionTokenizers) -> None:
        self._tokenizers = tokenizers
        self._desks = [_Desk(base.tokenizer_json) for _ in range(WORKERS)]

    def new(
        self,
        request: GenerateRequest,
        on_mask: Callable[[], None],
        on_fault: Callable[[RequestError], None],
    ) -> "Guide":
        """A tenant keeps to one worker, and shares it only if all are busy."""

        def rank(desk: _Desk) -> tuple[bool, int]:
            is_own = any(guide.request.tenant == request.tenant for guide in desk.guides)
            return not is_own, len(desk.guides)

        return Guide(request, self._tokenizers, min(self._desks, key=rank), on_mask, on_fault)


class Guide:
    """One reply's."""

    def __init__(
        self,
        request: GenerateRequest,
        tokenizers: RevisionTokenizers,
        desk: "_Desk",
        on_mask: Callable[[], None],
        on_fault: Callable[[RequestError], None],
    ) -> None:
        logits_params = request.sampling.logits_params
        assert logits_params and logits_params.grammar
        self.request = request
        self.number = next(_numbers)
        self.masks: SimpleQueue[bytes] = SimpleQueue()
        self._grammar = logits_params.grammar
        self._reply = request.prompt[len(request.prompt) - logits_params.continued :]
        self._tokenizers = tokenizers
        self._desk = desk
        self._on_mask = on_mask
        self._on_fault = on_fault
        desk.guides.add(self)

    async def begin(self) -> None:
        """Until it has its first mask."""
        rules = GrammarRules(self.request.tenant, await self._vocabulary(), self._grammar)
        if mask := await self._desk.begin(self, rules, self._reply):
            self.take(mask)

    async def check_only(self) -> None:
        """For an engine that follows the grammar itself, and has no limits on compiling it."""
        if await self._vocabulary() != GrammarVocabulary():
            raise BadSchema(
                "this pool's engine keeps to a schema only with the base model's vocabulary, "
                "and the adapter has its own"
            )
        await self.begin()
        self.close()

    def follow(self, tokens: Sequence[int]) -> None:
        self._reply += tokens
        self._desk.ask(self, tokens)

    def take(self, mask: bytes) -> None:
        self.masks.put(mask)
        self._on_mask()

    async def begin_again(self) -> None:
        """Its worker has ended, perhaps for another reply's sake."""
        try:
            await self.begin()
        except RequestError as error:
            self._on_fault(error)

    def close(self) -> None:
        self._desk.forget(self)

    async def _vocabulary(self) -> GrammarVocabulary:
        revision = self.request.revision
        checker = self._tokenizers.checker
        if revision is None or not self._grammar.own_tokenizer:
            return GrammarVocabulary()
        if (digest := await self._tokenizers.find(revision)) == BASE_TOKENIZER:
            return GrammarVocabulary()
        if path := checker.file(digest):
            own = decode(AdapterTokenizer, path.read_bytes())
            owner = namespace_of(revision.name)
            if own.vocabulary is None:
                return GrammarVocabulary(own.added_tokens, owner=owner)
            if file := checker.file(own.vocabulary):
                return GrammarVocabulary(file=file, owner=owner)
        raise Unavailable("the agent has lost its copy of the adapter's tokenizer")


class _Desk:
    """One worker. The tokens of a step go to it in one call."""

    def __init__(self, base_tokenizer_json: str) -> None:
        self.guides: set[Guide] = set()
        self._worker = Worker(Matchers, base_tokenizer_json, memory=MEMORY_BYTES)
        self._turns = OneEach()
        self._news: dict[Guide, Sequence[int]] = {}
        self._ended: list[int] = []
        self._is_asking = False
        self._has_own_vocabulary = False
        self._rest: asyncio.TimerHandle | None = None

    async def begin(self, guide: Guide, rules: GrammarRules, tokens: Sequence[int]) -> bytes | None:
        """None if the reply has ended meanwhile."""

        async def call() -> bytes | None:
            if guide not in self.guides:
                return None
            self._has_own_vocabulary |= rules.vocabulary != GrammarVocabulary()
            # A running worker that fails is started again, with this limit.
            memory = worker_memory(MEMORY_BYTES)
            self._worker.memory = memory
            try:
                mask: bytes = await self._worker.call(
                    "begin", guide.number, rules, tokens, cpu_seconds=_VOCABULARY_SECONDS
                )
            except (OverLimit, ValueError) as error:
                if isinstance(error, OutOfMemory) and memory < min(MEMORY_BYTES, AMPLE_BYTES):
                    raise Unavailable(
                        f"following the schema takes over {format_size(memory)}, "
                        "which is all the memory that the agent can spare"
                    ) from None
                raise BadSchema(
                    f"the schema is too intricate: it is nested too deeply, or takes over "
                    f"{COMPILE_SECONDS:g} s or too much memory to compile"
                ) from None
            return mask

        return await self._turns.run(rules.tenant, call)

    def ask(self, guide: Guide, tokens: Sequence[int]) -> None:
        self._news[guide] = tokens
        self._start_asking()

    def forget(self, guide: Guide) -> None:
        self.guides.discard(guide)
        self._news.pop(guide, None)
        self._ended.append(guide.number)
        self._start_asking()
        if self._has_own_vocabulary and not self.guides:
            if self._rest:
                self._rest.cancel()
            self._rest = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._rest_if_idle)

    def _rest_if_idle(self) -> None:
        if not self.guides:
            self._worker.rest()
            self._has_own_vocabulary = self._worker.is_running

    def _start_asking(self) -> None:
        if not self._is_asking:
            self._is_asking = True
            spawn(self._keep_asking())

    async def _keep_asking(self) -> None:
        try:
            while self._news or self._ended:
                news = self._news
                ended = self._ended
                self._news = {}
                self._ended = []
                for guide, mask in zip(news, await self._advance(news, ended), strict=True):
                    if mask:
                        guide.take(mask)
                    else:
                        spawn(guide.begin_again())
        finally:
            self._is_asking = False

    async def _advance(
        self, news: dict[Guide, Sequence[int]], ended: list[int]
    ) -> list[bytes | None]:
        if not self._worker.is_running:
            self._worker.memory = worker_memory(MEMORY_BYTES)
        numbered = [(guide.number, tokens) for guide, tokens in news.items()]
        try:
            masks: list[bytes | None] = await self._worker.call(
                "advance", numbered, ended, cpu_seconds=_STEP_SECONDS
            )
        except (OverLimit, Unavailable, ValueError):
            return [None] * len(news)  # Alone, the one that is to blame will fail again.
        return masks
