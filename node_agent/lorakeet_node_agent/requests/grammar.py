"""Follows constrained replies, and hands the engine each next mask.

The work is done in other processes: a schema is a tenant's, and reading a vocabulary would hold
the GIL, and so every other reply, for up to a second.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from msgspec import structs

from lorakeet_core.errors import BadSchema, OverLimit, RequestError, Unavailable
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.codec import decode
from lorakeet_core.protocol.generate import GenerateRequest, Grammar, SamplingParams
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER, AdapterTokenizer, TokenizerBundle
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import KeyedSerialExecutor, spawn
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_core.text.client_grammar import has_client_grammar
from lorakeet_node_agent.requests.grammar_worker import (
    COMPILE_SECONDS,
    GrammarRules,
    GrammarVocabulary,
    Matchers,
    subject_of,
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


class GrammarManager:
    def __init__(self, base: TokenizerBundle, tokenizers: RevisionTokenizers) -> None:
        self._tokenizers = tokenizers
        self._workers = [_WorkerClient(base.tokenizer_json) for _ in range(WORKERS)]

    def new(
        self,
        request: GenerateRequest,
        on_mask: Callable[[], None],
        on_fault: Callable[[RequestError], None],
        reply: Sequence[int] = (),
    ) -> "GrammarSession":
        """Start a session. A tenant keeps to one worker, and shares it only if all are busy."""

        def rank(worker: _WorkerClient) -> tuple[bool, int]:
            is_own = any(session.request.tenant == request.tenant for session in worker.sessions)
            return not is_own, len(worker.sessions)

        worker = min(self._workers, key=rank)
        return GrammarSession(request, reply, self._tokenizers, worker, on_mask, on_fault)

    async def forget(self, tenants: Set[str]) -> None:
        """Drop these tenants' compiled grammars, and their adapters' vocabularies."""
        for worker in self._workers:
            await worker.forget_tenants(tenants)


@dataclass(eq=False)
class GrammarSession:
    """Follows one reply's grammar, and puts each next token mask in `masks`."""

    request: GenerateRequest
    reply: Sequence[int]
    """These tokens have been generated since `request` arrived. The caller appends to them."""
    tokenizers: RevisionTokenizers
    worker: "_WorkerClient"
    on_mask: Callable[[], None]
    on_fault: Callable[[RequestError], None]

    def __post_init__(self) -> None:
        logits_params = self.request.sampling.logits_params
        assert logits_params and logits_params.grammar
        self.number = next(_numbers)
        self.masks: SimpleQueue[bytes] = SimpleQueue()
        self._grammar = logits_params.grammar
        self._reply_start = len(self.request.prompt) - logits_params.continued
        self.worker.sessions.add(self)

    async def begin(self) -> None:
        """Compile the grammar, and wait for the mask that follows the reply so far."""
        rules = GrammarRules(self.request.tenant, await self._vocabulary(), self._grammar)
        tokens = [*self.request.prompt[self._reply_start :], *self.reply]
        if mask := await self.worker.begin(self, rules, tokens):
            self.put_mask(mask)

    async def check_only(self, sampling: SamplingParams) -> SamplingParams:
        """Check the grammar, for an engine that follows grammars but compiles without limits.

        Return `sampling` with the grammar as such an engine takes it.
        """
        if await self._vocabulary() != GrammarVocabulary():
            raise BadSchema(
                "this pool's engine keeps to a schema only with the base model's vocabulary, "
                "and the adapter has its own"
            )
        await self.begin()
        if sampling.logits_params and has_client_grammar(self._grammar.lark):
            lark = await self.worker.expand(self.request.tenant, self._grammar)
            grammar = replace(self._grammar, lark=lark)
            logits_params = replace(sampling.logits_params, grammar=grammar)
            sampling = structs.replace(sampling, logits_params=logits_params)
        self.close()
        return sampling

    def follow(self, tokens: Sequence[int]) -> None:
        self.worker.request_mask(self, tokens)

    def put_mask(self, mask: bytes) -> None:
        self.masks.put(mask)
        self.on_mask()

    async def begin_again(self) -> None:
        """Start over after the worker has lost the reply, perhaps through another reply's fault."""
        try:
            await self.begin()
        except RequestError as error:
            self.on_fault(error)

    def close(self) -> None:
        self.worker.forget(self)

    async def _vocabulary(self) -> GrammarVocabulary:
        revision = self.request.revision
        checker = self.tokenizers.checker
        if revision is None or not self._grammar.own_tokenizer:
            return GrammarVocabulary()
        if (digest := await self.tokenizers.find(revision)) == BASE_TOKENIZER:
            return GrammarVocabulary()
        if path := checker.file(digest):
            own = decode(AdapterTokenizer, path.read_bytes())
            owner = namespace_of(revision.name)
            if own.vocabulary is None:
                return GrammarVocabulary(own.added_tokens, owner=owner)
            if file := checker.file(own.vocabulary):
                return GrammarVocabulary(file=file, owner=owner)
        raise Unavailable("the agent has lost its copy of the adapter's tokenizer")


class _WorkerClient:
    """Talks to one worker process. All of a step's tokens go to it in one call."""

    def __init__(self, base_tokenizer_json: str) -> None:
        self.sessions: set[GrammarSession] = set()
        self._worker = Worker(Matchers, base_tokenizer_json, memory=MEMORY_BYTES)
        self._tenant_queue = KeyedSerialExecutor()
        self._new_tokens: dict[GrammarSession, Sequence[int]] = {}
        self._ended: list[int] = []
        self._sender: asyncio.Task[None] | None = None
        self._has_own_vocabulary = False
        self._idle_timer: asyncio.TimerHandle | None = None

    async def begin(
        self, session: GrammarSession, rules: GrammarRules, tokens: Sequence[int]
    ) -> bytes | None:
        """Return the session's first mask, or None if it has been closed meanwhile."""

        async def call() -> bytes | None:
            if session not in self.sessions:
                return None
            self._has_own_vocabulary |= rules.vocabulary != GrammarVocabulary()
            arguments = session.number, rules, tokens
            mask: bytes = await self._compile(
                rules.grammar, _VOCABULARY_SECONDS, "begin", *arguments
            )
            return mask

        return await self._tenant_queue.run(rules.tenant, call)

    async def expand(self, tenant: str, grammar: Grammar) -> str:
        call = partial(self._compile, grammar, COMPILE_SECONDS, "expand", grammar.lark)
        lark: str = await self._tenant_queue.run(tenant, call)
        return lark

    def request_mask(self, session: GrammarSession, tokens: Sequence[int]) -> None:
        self._new_tokens[session] = tokens
        self._start_sending()

    def forget(self, session: GrammarSession) -> None:
        self.sessions.discard(session)
        self._new_tokens.pop(session, None)
        self._ended.append(session.number)
        self._start_sending()
        if self._has_own_vocabulary and not self.sessions:
            if self._idle_timer:
                self._idle_timer.cancel()
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(IDLE_SECONDS, self._stop_if_idle)

    async def forget_tenants(self, tenants: Set[str]) -> None:
        if self._worker.is_running:
            with suppress(OverLimit, Unavailable):  # It has died, with all that it held.
                await self._worker.call("forget", tenants, cpu_seconds=_STEP_SECONDS)

    async def _compile(
        self, grammar: Grammar, seconds: float, method: str, *arguments: object
    ) -> Any:
        """Call the worker, and blame the grammar if the call goes over a limit."""
        # A running worker that fails is started again, with this limit.
        memory = worker_memory(MEMORY_BYTES)
        self._worker.memory = memory
        try:
            return await self._worker.call(method, *arguments, cpu_seconds=seconds)
        except (OverLimit, ValueError) as error:
            subject = subject_of(grammar)
            if isinstance(error, OutOfMemory) and memory < min(MEMORY_BYTES, AMPLE_BYTES):
                raise Unavailable(
                    f"following the {subject} takes over {format_size(memory)}, "
                    "which is all the memory that the agent can spare"
                ) from None
            raise BadSchema(
                f"the {subject} is too intricate: it is nested too deeply, or takes over "
                f"{COMPILE_SECONDS:g} s or too much memory to compile"
            ) from None

    def _stop_if_idle(self) -> None:
        if not self.sessions:
            self._worker.stop_if_idle()
            self._has_own_vocabulary = self._worker.is_running

    def _start_sending(self) -> None:
        if self._sender is None or self._sender.done():
            self._sender = spawn(self._keep_sending())

    async def _keep_sending(self) -> None:
        while self._new_tokens or self._ended:
            sessions = list(self._new_tokens)
            numbered = [(session.number, self._new_tokens.pop(session)) for session in sessions]
            ended = self._ended
            self._ended = []
            if not self._worker.is_running:
                self._worker.memory = worker_memory(MEMORY_BYTES)
            try:
                masks: list[bytes | None] = await self._worker.call(
                    "advance", numbered, ended, cpu_seconds=_STEP_SECONDS
                )
            except (OverLimit, Unavailable, ValueError):
                masks = [None] * len(sessions)  # Each begins again alone, and the culprit fails.
            for session, mask in zip(sessions, masks, strict=True):
                if mask:
                    session.put_mask(mask)
                else:
                    spawn(session.begin_again())
