"""Sends each request at its time, whatever has become of the earlier ones."""

import asyncio
import time
from collections.abc import Callable

from lorakeet_cli.bench.endpoint import Endpoint, Reply
from lorakeet_cli.bench.prompts import Prompts
from lorakeet_cli.traffic.trace import Request, Trace


async def send_all(trace: Trace, endpoint: Endpoint, on_reply: Callable[[Reply], None]) -> None:
    """Each request has its model as its `adapter`. A reply is `due` in the trace's seconds."""

    async def send(body: bytes, request: Request) -> None:
        reply = await endpoint.complete(body, start + request.at)
        reply.due, reply.asked_tokens = request.at, request.output_length
        on_reply(reply)

    prompts, start = Prompts(trace.block_tokens), time.monotonic()
    async with asyncio.TaskGroup() as sending:
        for each in trace.requests:
            body = endpoint.body(each.adapter or "", prompts.text_of(each), each.output_length)
            await asyncio.sleep(start + each.at - time.monotonic())
            sending.create_task(send(body, each))
            await asyncio.sleep(0)  # It sets off before the next prompt is made.
