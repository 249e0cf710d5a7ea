"""Runs a request's choices, and gives its reply, streamed or whole."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from lorakeet_core.errors import BadRequest, BadSchema
from lorakeet_core.protocol.generate import Output
from lorakeet_core.types import Json
from lorakeet_router.api.openai.requests import ChatBody, CompletionBody
from lorakeet_router.api.openai.responses import ReplyShape, with_usage
from lorakeet_router.api.openai.tool_fields import schema_of
from lorakeet_router.http.exchange import Exchange
from lorakeet_router.inference.dispatcher import Dispatcher, InferenceJob
from lorakeet_router.inference.output import Choice, Piece, joined
from lorakeet_router.text.detokenizer import CONTEXT_TOKENS
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.vocabulary import off_loop
from lorakeet_router.tools.parser import Offer

CHOICES_AT_ONCE = 64
MAX_UNSTREAMED_LOGPROBS = 500_000
_INLINE_LOGPROBS = 2000


class Answer:
    """It keeps no hold on the body, which may be large."""

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        jobs: Sequence[InferenceJob],
        tokenizer: Tokenizer,
        offer: Offer | None,
        exchange: Exchange,
    ) -> None:
        """`jobs` has one for each prompt."""
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._offer = offer
        self._exchange = exchange
        self._record = jobs[0].record
        self._n = body.n
        self._stops = body.stop
        self._is_chat = isinstance(body, ChatBody)
        self._is_streamed = body.stream
        options = body.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._repeats_usage = bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        self._min_tokens = body.min_tokens
        self._schema_param = (
            "tools" if schema_of(body.response_format) is None else "response_format"
        )
        self._shape = ReplyShape(
            self._record.id, body.model, tokenizer.vocabulary, is_chat=self._is_chat
        )
        self._wholes: dict[int, Piece] = {}
        self._logprobs_held = 0

    @property
    def prompt_tokens(self) -> int:
        return sum([len(job.prompt) for job in self._jobs])

    async def give(self, dispatcher: Dispatcher, on_tokens: Callable[[int], None]) -> Json | None:
        """Streams it, or returns it whole."""
        self._dispatcher = dispatcher
        self._on_tokens = on_tokens
        usage = self._record.usage
        if self._is_streamed:
            self._exchange.keep_alive(self._name_the_source)
        try:
            if len(self._jobs) == self._n == 1:
                await self._run(0, self._jobs[0], None)
            else:
                await self._run_several()
        except BadSchema as error:
            error.param = self._schema_param
            raise
        if not self._is_streamed:
            pieces = [self._wholes[index] for index in range(len(self._wholes))]
            if self._logprobs_held > _INLINE_LOGPROBS:
                return await off_loop(self._jobs[0].caller.tenant, self._shape.whole, pieces, usage)
            return self._shape.whole(pieces, usage)
        if self._ends_with_usage:
            await self._exchange.send_event(self._shape.usage_chunk(usage))
        return None

    async def _run_several(self) -> None:
        """A prompt's other choices start at its first token, on the agent that then has its KV.

        Other prompts wait for the first too, so that the record and the headers are of one call.
        """
        most = min(self._jobs[0].caller.limits.max_requests or CHOICES_AT_ONCE, CHOICES_AT_ONCE)
        room = asyncio.Semaphore(most)
        begun = [asyncio.Event() for _ in self._jobs]

        async def run(index: int) -> None:
            prompt, number = divmod(index, self._n)
            if index:
                await begun[prompt if number else 0].wait()
            job = self._jobs[prompt].sibling(number) if number else self._jobs[prompt]
            job.traceparent = self._jobs[0].traceparent
            async with room:
                await self._run(index, job, None if number else begun[prompt])

        await _all_or_none(map(run, range(len(self._jobs) * self._n)))

    async def _run(self, index: int, job: InferenceJob, begun: asyncio.Event | None) -> None:
        context = () if self._is_chat else job.prompt.last_tokens(CONTEXT_TOKENS)
        choice = Choice(
            self._tokenizer, context, job.sampling, self._stops, self._offer, self._min_tokens
        )
        usage = self._record.usage
        pieces = []
        counts_cache = not index % self._n
        first_agent = ""
        first_cached = 0
        async with aclosing(self._dispatcher.run(job)) as outputs:
            async for output in outputs:
                if first := not (before := choice.tokens):
                    await self._note_first_token(index, output, begun)
                    first = not self._opens_every_choice
                    first_agent = job.agent
                    first_cached = output.cached_tokens
                elif output.finish and counts_cache and job.agent == first_agent:
                    usage.cached_tokens += output.cached_tokens - first_cached
                self._on_tokens(len(output.tokens))
                piece = choice.take(output)
                usage.completion_tokens += choice.tokens - before
                if not self._is_streamed:
                    pieces.append(piece)
                    if output.logprobs:
                        self._hold_logprobs(output)
                elif piece.text or piece.finish or first or piece.calls or piece.scored:
                    chunk = self._shape.chunk(index, piece, first=first)
                    await self._exchange.send_event(
                        with_usage(chunk, usage) if self._repeats_usage else chunk
                    )
                if piece.finish and not output.finish:
                    break
        if pieces:
            self._wholes[index] = joined(pieces)

    @property
    def _opens_every_choice(self) -> bool:
        """The stream helper of OpenAI's client fails unless it meets the choices in order."""
        return self._is_chat and self._is_streamed and self._n > 1

    async def _note_first_token(
        self, index: int, output: Output, begun: asyncio.Event | None
    ) -> None:
        if not index:
            self._record.note_first_token(output)
            self._name_the_source()
            for each in range(self._n * self._opens_every_choice):
                await self._exchange.send_event(
                    self._shape.chunk(each, Piece("", None), first=True)
                )
        elif begun:
            self._record.usage.cached_tokens += output.cached_tokens
        if begun:
            begun.set()

    def _hold_logprobs(self, output: Output) -> None:
        self._logprobs_held += sum(1 + len(each.top) for each in output.logprobs)
        if self._logprobs_held > MAX_UNSTREAMED_LOGPROBS:
            raise BadRequest(
                f"a reply with over {MAX_UNSTREAMED_LOGPROBS} log-probabilities must be streamed",
                param="logprobs",
            )

    def _name_the_source(self) -> None:
        """As late as can be, since another agent may take over."""
        job = self._jobs[0]
        headers = self._exchange.headers
        revision = job.target.revision
        headers["x-lorakeet-agent"] = job.agent
        headers["x-lorakeet-revision"] = revision.digest if revision else job.model_identity


async def _all_or_none(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    """A TaskGroup would cancel this task, which the exchange takes for its own doing."""
    tasks = list(map(asyncio.create_task, works))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
