"""Generates the choices of a request, and streams the reply or returns it whole."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing

from lorakeet_core.errors import BadRequest, BadSchema
from lorakeet_core.protocol.generate import Output
from lorakeet_core.types import Json
from lorakeet_router.api.openai.requests import ChatBody, ChatOrCompletion
from lorakeet_router.api.openai.responses import ResponseBuilder, with_usage
from lorakeet_router.api.openai.tool_fields import schema_of
from lorakeet_router.http.exchange import Exchange
from lorakeet_router.inference.dispatcher import Dispatcher, InferenceJob
from lorakeet_router.replies.decoder import ChoiceDecoder, ChoiceDelta, joined
from lorakeet_router.text.detokenizer import CONTEXT_TOKENS
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.vocabulary import off_loop
from lorakeet_router.replies.parser import ToolSet

CHOICES_AT_ONCE = 64
MAX_UNSTREAMED_LOGPROBS = 500_000
_INLINE_LOGPROBS = 2000


class Reply:
    """The reply to one request, with `n` choices for each job."""

    def __init__(
        self,
        body: ChatOrCompletion,
        jobs: Sequence[InferenceJob],
        tokenizer: Tokenizer,
        tools: ToolSet | None,
        exchange: Exchange,
        dispatcher: Dispatcher,
    ) -> None:
        self.prompt_tokens = sum([len(job.prompt) for job in jobs])
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._tools = tools
        self._exchange = exchange
        self._dispatcher = dispatcher
        self._record = jobs[0].record
        # The body may be large, so only the options that are needed are kept.
        self._n = body.n
        self._stops = body.stop
        self._min_tokens = body.min_tokens
        self._is_chat = isinstance(body, ChatBody)
        self._is_streamed = body.stream
        self._has_schema = schema_of(body.response_format) is not None
        options = body.stream_options
        self._ends_with_usage = options is not None and options.include_usage
        self._repeats_usage = options and options.include_usage and options.continuous_usage_stats
        # The stream helper of OpenAI's client fails unless it first meets the choices in order.
        self._opens_every_choice = self._is_chat and body.stream and body.n > 1
        vocabulary = tokenizer.vocabulary
        self._builder = ResponseBuilder(self._record.id, body.model, vocabulary, self._is_chat)
        self._finished: dict[int, ChoiceDelta] = {}
        self._logprobs_held = 0

    async def generate(self, on_tokens: Callable[[int], None]) -> Json | None:
        """Return the whole reply, or stream it and return None."""
        usage = self._record.usage
        if self._is_streamed:
            self._exchange.keep_alive(self._set_source_headers)
        try:
            if len(self._jobs) == self._n == 1:
                await self._run_choice(0, self._jobs[0], on_tokens, None)
            else:
                await self._run_choices(on_tokens)
        except BadSchema as error:
            error.param = "response_format" if self._has_schema else "tools"
            raise
        if self._is_streamed:
            if self._ends_with_usage:
                await self._exchange.send_event(self._builder.usage_chunk(usage))
            return None
        choices = [self._finished[index] for index in range(len(self._finished))]
        if self._logprobs_held > _INLINE_LOGPROBS:
            return await off_loop(self._jobs[0].caller.tenant, self._builder.whole, choices, usage)
        return self._builder.whole(choices, usage)

    async def _run_choices(self, on_tokens: Callable[[int], None]) -> None:
        """Run each prompt's first choice. After its first token, run the others on its agent.

        Later prompts wait for the first one too, so that the record and headers tell of one call.
        """
        limit = min(self._jobs[0].caller.limits.max_requests or CHOICES_AT_ONCE, CHOICES_AT_ONCE)
        room = asyncio.Semaphore(limit)
        prefilled = [asyncio.Event() for _ in self._jobs]

        async def run(index: int) -> None:
            prompt, number = divmod(index, self._n)
            if index:
                await prefilled[prompt if number else 0].wait()
            job = self._jobs[prompt].sibling(number) if number else self._jobs[prompt]
            job.traceparent = self._jobs[0].traceparent
            async with room:
                await self._run_choice(index, job, on_tokens, None if number else prefilled[prompt])

        # A TaskGroup cancels its parent, which `Exchange` would take for its own interrupt.
        tasks = [asyncio.create_task(run(index)) for index in range(len(self._jobs) * self._n)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_choice(
        self,
        index: int,
        job: InferenceJob,
        on_tokens: Callable[[int], None],
        prefilled: asyncio.Event | None,
    ) -> None:
        context = () if self._is_chat else job.prompt.last_tokens(CONTEXT_TOKENS)
        decoder = ChoiceDecoder(
            self._tokenizer, context, job.sampling, self._stops, self._tools, self._min_tokens
        )
        record = self._record
        deltas = []
        # A prompt's cached tokens count once: for its first choice, on that choice's first agent.
        counts_cache = index % self._n == 0
        first_agent = ""
        first_cached = 0
        async with aclosing(self._dispatcher.run(job)) as outputs:
            async for output in outputs:
                before = decoder.tokens
                if not before:
                    first_agent = job.agent
                    first_cached = output.cached_tokens
                    if counts_cache:
                        record.note_tokens(cached=first_cached)
                    if index == 0:
                        await self._begin(output)
                    if prefilled:
                        prefilled.set()
                elif output.finish and counts_cache and job.agent == first_agent:
                    record.note_tokens(cached=output.cached_tokens - first_cached)
                on_tokens(len(output.tokens))
                delta = decoder.decode(output)
                record.note_tokens(completion=decoder.tokens - before)
                is_opening = not before and not self._opens_every_choice
                if not self._is_streamed:
                    deltas.append(delta)
                    if output.logprobs:
                        self._hold_logprobs(output)
                elif delta.text or delta.finish or is_opening or delta.calls or delta.logprobs:
                    chunk = self._builder.chunk(index, delta, first=is_opening)
                    if self._repeats_usage:
                        chunk = with_usage(chunk, record.usage)
                    await self._exchange.send_event(chunk)
                if delta.finish and not output.finish:
                    break  # Closing the call aborts the agent's work.
        if deltas:
            self._finished[index] = joined(deltas)

    async def _begin(self, output: Output) -> None:
        """Handle the first token of the whole reply."""
        self._record.note_first_token(output)
        self._set_source_headers()
        if self._opens_every_choice:
            for index in range(self._n):
                chunk = self._builder.chunk(index, ChoiceDelta("", None), first=True)
                await self._exchange.send_event(chunk)

    def _hold_logprobs(self, output: Output) -> None:
        self._logprobs_held += sum(1 + len(each.top) for each in output.logprobs)
        if self._logprobs_held > MAX_UNSTREAMED_LOGPROBS:
            raise BadRequest(
                f"a reply with over {MAX_UNSTREAMED_LOGPROBS} log-probabilities must be streamed",
                param="logprobs",
            )

    def _set_source_headers(self) -> None:
        """Name the agent and revision. This is done late, since another agent may take over."""
        job = self._jobs[0]
        self._exchange.headers["x-lorakeet-agent"] = job.agent
        self._exchange.headers["x-lorakeet-revision"] = self._record.digest or job.model_identity
