"""Runs a benchmark: sends each request at its time, whatever became of the earlier ones."""

import asyncio
import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from hashlib import shake_128
from pathlib import Path

from rich.console import Console, RenderableType

from lorakeet_cli.bench.client import KEY_VARIABLE, Endpoint, Reply, base_url, described
from lorakeet_cli.bench.report import Targets, draw, require_plottable, summarise
from lorakeet_cli.console import line, percentile_table, progress
from lorakeet_cli.host import allow_many_connections
from lorakeet_cli.services import environment
from lorakeet_cli.traffic.traces import Request, Trace, write_trace
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.quantities import format_seconds
from lorakeet_core.types import Json

# Each word is one token in the usual vocabularies, so no tokenizer is needed.
_COMMON = """the of and to in is you that it he was for on are as with his they at be this have from
or one had by word but not what all were we when your can said there use an each which she do how
their if will up other about out many then them these so some her would make like him"""
WORDS = [f" {word}" for word in _COMMON.split()]
_BY_BYTE = [WORDS[byte % len(WORDS)] for byte in range(256)]

# A client that is later than this has become part of what is measured.
LATE_SECONDS = 0.1

Traffic = Trace | Callable[[Sequence[str]], Trace]
"""A trace that names its models, or a function that makes one from the models' names."""


class Prompts:
    """Makes equal text for equal block ids. It is salted, so that no run hits another's cache."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._salt = secrets.token_hex(8)

    def text_of(self, request: Request) -> str:
        noise = b"".join(
            shake_128(f"{self._salt} {block}".encode()).digest(self._block_tokens)
            for block in request.blocks
        )
        return "".join(map(_BY_BYTE.__getitem__, noise[: request.input_length]))


async def send_all(trace: Trace, endpoint: Endpoint, on_reply: Callable[[Reply], None]) -> None:
    """Send each request to the model in its `adapter`. A reply's `due` is in the trace's time."""

    async def send(body: bytes, request: Request) -> None:
        reply = await endpoint.complete(body, start + request.at)
        reply.due = request.at
        reply.asked_tokens = request.output_length
        on_reply(reply)

    prompts = Prompts(trace.block_tokens)
    start = time.monotonic()
    async with asyncio.TaskGroup() as sending:
        for each in trace.requests:
            body = endpoint.body(each.adapter or "", prompts.text_of(each), each.output_length)
            await asyncio.sleep(start + each.at - time.monotonic())
            sending.create_task(send(body, each))
            await asyncio.sleep(0)  # The request is sent before the next prompt is made.


@dataclass(frozen=True)
class BenchOptions:
    url: str
    models: Sequence[str]
    """If this is empty, the models that the endpoint lists are used."""
    chat: bool
    timeout: float
    as_json: bool
    plot: Path | None
    save_trace: Path | None


def run_bench(traffic: Traffic, targets: Targets, options: BenchOptions) -> None:
    if options.plot:
        require_plottable(options.plot)
    for path in filter(None, (options.plot, options.save_trace)):
        _require_writable(path)
    allow_many_connections()
    replies: list[Reply] = []
    facts: Json = {"interrupted": True}
    with suppress(KeyboardInterrupt):
        asyncio.run(_send(traffic, options, replies, facts))
        facts["interrupted"] = False
    summary = summarise(replies, targets) | facts
    if options.as_json:
        print(json.dumps(summary, indent=2))
    elif replies:
        Console().print(*_report(summary, targets), sep="\n")
    if options.plot and summary["failed"] < summary["requests"]:
        draw(replies, targets, options.plot)
    if summary["interrupted"]:
        sys.exit(130)
    if summary["failed"] == summary["requests"]:
        cause = described(replies[0].failure or "", replies[0].message)
        raise SetupError(f"every request failed, the first with {cause}")


def _require_writable(path: Path) -> None:
    """Raise SetupError unless the file can be opened for writing. It is left as it was."""
    try:
        is_new = not os.path.lexists(path)
        if not path.is_fifo():
            path.open("ab").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise SetupError(f"{quoted(str(path))} cannot be written: {error.strerror}") from None


async def _send(traffic: Traffic, options: BenchOptions, replies: list[Reply], facts: Json) -> None:
    """Send the traffic. It fills `replies` and `facts` as it goes, so that they survive Ctrl-C."""
    key = environment.required(KEY_VARIABLE) if os.environ.get(KEY_VARIABLE) else None
    endpoint = Endpoint(base_url(options.url), key, chat=options.chat, timeout=options.timeout)
    async with aclosing(endpoint):
        if isinstance(traffic, Trace):
            trace = traffic
        else:
            trace = traffic(options.models or await endpoint.adapters_or_models())
        await endpoint.probe(trace.adapters[0])
        if options.save_trace:
            write_trace(trace, options.save_trace)
        facts |= {"models": len(trace.adapters), "bestHitRate": trace.best_hit_rate()}
        facts["holdsLengths"] = endpoint.holds_lengths
        title = f"Sending for {format_seconds(trace.seconds)}"
        with progress(title, len(trace.requests)) as show:
            failed = 0

            def note(reply: Reply) -> None:
                nonlocal failed
                replies.append(reply)
                failed += bool(reply.failure)
                show(len(replies), f"{failed} failed" if failed else "")

            await send_all(trace, endpoint, note)


def _report(summary: Json, targets: Targets) -> Iterator[RenderableType]:
    tokens_in = f"{summary['promptTokens']:,}" if summary["promptTokens"] else "uncounted"
    yield line(
        f"{summary['requests']:,} requests to {summary['models']:,} model(s) in "
        f"{format_seconds(summary['seconds'])}: {tokens_in} tokens in, "
        f"{summary['replyTokens']:,} out"
    )
    yield percentile_table({"First token": summary["ttft"], "Between tokens": summary["tbt"]})
    first, between = map(format_seconds, (targets.first_token, targets.between_tokens))
    yield line(
        f"Goodput   {summary['goodput']:.3g} requests/s: {summary['goodRequests']:,} had a first "
        f"token within {first}, then one every {between}"
    )
    rate = "not reported" if summary["hitRate"] is None else f"{summary['hitRate']:.1%}"
    yield line(f"Hit rate  {rate}; a cache without a limit has {summary['bestHitRate']:.1%}")
    for kind, failure in summary["failures"].items():
        yield line(f"{failure['count']:,} failed with {described(kind, failure['first'])}", "red")
    if count := summary["otherLengths"]:
        yield line(f"{count:,} replies were not of the length that was asked for.", "yellow")
    if not summary["holdsLengths"]:
        yield line("The endpoint refuses ignore_eos, so replies may have ended early.", "yellow")
    if summary["lateness"] > LATE_SECONDS:
        late = format_seconds(summary["lateness"])
        yield line(f"This client sent up to {late} late, which counts in the times.", "yellow")
    if summary["interrupted"]:
        yield line("Interrupted: the requests that were still waiting are left out.", "yellow")
