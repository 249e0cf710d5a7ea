"""Generates the choices of a request, and has its dialect's encoder stream or return them."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from lorakeet_core.errors import BadRequest, BadSchema, Unavailable
from lorakeet_core.protocol.generate import Output
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.request import GenerationRequest
from lorakeet_router.api.choice import Choice
from lorakeet_router.api.encoding.encoder import Encoder, ReplyContext
from lorakeet_router.http.exchange import Exchange
from lorakeet_router.inference.dispatcher import Dispatcher, InferenceJob
from lorakeet_router.replies.decoder import ChoiceDecoder
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.options import TextOptions
from lorakeet_router.replies.parts import ChoiceDelta
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.text.detokenizer import CONTEXT_TOKENS
from lorakeet_router.text.vocabulary import off_loop

CHOICES_AT_ONCE = 64
MAX_UNSTREAMED_LOGPROBS = 500_000
_INLINE_LOGPROBS = 2000


class Reply:
    """The reply to one request, with `n` choices for each job."""

    def __init__(
        self,
        request: GenerationRequest,
        jobs: Sequence[InferenceJob],
        form: ReplyForm | None,
        context: ReplyContext,
        encoder: Encoder,
        exchange: Exchange,
        dispatcher: Dispatcher,
    ) -> None:
        self.prompt_tokens = sum([len(job.prompt) for job in jobs])
        self._jobs = jobs
        self._form = form
        self._context = context
        self._encoder = encoder
        self._exchange = exchange
        self._dispatcher = dispatcher
        self._record = context.record
        # The request may be large, so only the options that are needed are kept.
        fields = request.sampling
        self._n = request.n
        self._text_options = TextOptions(
            request.stops,
            fields.min_tokens,
            fields.skip_special_tokens,
            fields.include_stop_str_in_output,
            request.scores_every_token,
        )
        given = request.prompts
        self._continues_text = not isinstance(given, Conversation) or given.continue_final_message
        self._is_streamed = fields.stream
        self._schema_param = request.constraint.param if request.constraint else "tools"
        self._scores_prompts = request.prompt_logprobs is not None
        self._empty: ChoiceDelta | None = None
        if request.max_tokens == 0:
            self._empty = ChoiceDelta([], "length", (), None if request.logprobs is None else ())
        repeated = self.prompt_tokens * request.prompt_copies * (1 + (request.prompt_logprobs or 0))
        self._repeats_much = repeated > _INLINE_LOGPROBS
        self._finished: dict[int, list[ChoiceDelta]] = {}
        self._logprobs_held = 0

    async def generate(self, on_tokens: Callable[[int], None]) -> Json | bytes:
        """Return the whole reply, or stream it and return the events that end it."""
        if self._is_streamed:
            self._exchange.expect_events(self._set_source_headers, self._encoder.error_events)
        try:
            if len(self._jobs) == self._n == 1:
                await self._run_choice(0, self._jobs[0], on_tokens, None)
            else:
                await self._run_choices(on_tokens)
        except BadSchema as error:
            error.param = self._schema_param
            raise
        if self._is_streamed:
            return self._encoder.last_events()
        choices = [self._finished[index] for index in range(len(self._finished))]
        if self._repeats_much or self._logprobs_held > _INLINE_LOGPROBS:
            return await off_loop(self._jobs[0].caller.tenant, self._encoder.whole, choices)
        return self._encoder.whole(choices)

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
        tokenizer = self._context.tokenizer
        context = job.prompt.last_tokens(CONTEXT_TOKENS) if self._continues_text else ()
        prompt, number = divmod(index, self._n)
        choice = Choice(
            index,
            job,
            self._record,
            ChoiceDecoder(tokenizer, context, job.sampling, self._text_options, self._form),
            self._encoder,
            stream=self._exchange if self._is_streamed else None,
            charge=on_tokens,
            begin_prompt=None if number else partial(self._begin_prompt, prompt),
            hold_logprobs=self._hold_logprobs,
            prefilled=prefilled,
            fixed=self._empty,
            starts_large=self._repeats_much,
        )
        await choice.run(self._dispatcher)
        self._finished[index] = choice.deltas

    def _begin_prompt(self, number: int, output: Output) -> None:
        """Handle the first token of a prompt's first choice."""
        self._record.note_tokens(cached=output.cached_tokens)
        if self._scores_prompts:
            if len(output.prompt_logprobs) != len(self._jobs[number].prompt) - 1:
                error = Unavailable("the agent did not score the prompt")
                error.retryable = False  # Another agent would go on from the first token.
                raise error
            self._context.prompt_scores[number] = output.prompt_logprobs
        if number == 0:
            self._record.note_first_token(output)
            self._set_source_headers()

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
