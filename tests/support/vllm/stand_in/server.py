"""The stand-in's routes: those of vLLM's that the tiers need, and some for tests."""

import asyncio
import itertools
import json
import sys
import threading
import zlib

from aiohttp import web

from support.vllm.stand_in import modules

modules.install()

from lorakeet_connector.copier import Copier  # noqa: E402
from support.vllm.stand_in.engine import Engine, Request, Shape  # noqa: E402


class Server:
    def __init__(self, sockets):
        self._sockets = sockets
        self._engine = Engine(Shape(), sockets)
        self._ids = map(str, itertools.count())
        self._has_work = asyncio.Event()
        self._may_copy = threading.Event()
        self._may_copy.set()
        self._held_copies = 0
        copy = Copier.copy

        def copy_when_allowed(copier, message, memory):
            if message.blocks and not self._may_copy.is_set():
                self._held_copies += 1
                self._may_copy.wait()
            copy(copier, message, memory)

        Copier.copy = copy_when_allowed

    async def run(self):
        app = web.Application()
        app.router.add_get("/health", self._metrics)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/load_lora_adapter", self._metrics)
        app.router.add_post("/restart", self._restart)
        app.router.add_post("/copies", self._allow_copies)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(json.dumps(f"http://127.0.0.1:{runner.addresses[0][1]}"), flush=True)
        asyncio.get_running_loop().add_reader(sys.stdin, sys.exit)
        while await self._has_work.wait():
            self._engine.step()
            if not self._engine.requests:
                self._has_work.clear()
            await asyncio.sleep(0.001)

    async def _restart(self, call):
        self._engine = Engine(Shape(**await call.json()), self._sockets)
        return web.Response()

    async def _allow_copies(self, call):
        self._held_copies = 0
        (self._may_copy.set if await call.json() else self._may_copy.clear)()
        return web.Response()

    async def _metrics(self, _):
        engine = self._engine
        lines = [f"vllm:kv_cache_usage_perc {engine.usage}", f"loads {engine.loads}"]
        return web.Response(text="\n".join([*lines, f"held_copies {self._held_copies}"]))

    async def _complete(self, call):
        body = await call.json()
        params = body.get("kv_transfer_params")
        salt = body.get("cache_salt")
        request = Request(next(self._ids), body["prompt"], salt, body["max_tokens"], params)
        if (model := body.get("model", "base")) != "base":
            request.adapter = 1 + zlib.crc32(model.encode()) % 999
        request.sampling_params.extra_args = body.get("vllm_xargs")
        engine = self._engine
        engine.add(request)
        self._has_work.set()
        try:
            if not body.get("stream"):
                await request.outputs.get()
                return web.json_response({"kv_transfer_params": request.reply_params})
            return await _stream(call, request)
        finally:
            engine.finish(request)


async def _stream(call, request):
    async def send(event):
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    response = web.StreamResponse()
    await response.prepare(call)
    for left in reversed(range(request.max_tokens)):
        token, score = await request.outputs.get()
        logprobs = {"token_logprobs": [score], "top_logprobs": [{f"token_id:{token}": score}]}
        finish = None if left else "length"
        await send(
            {"choices": [{"token_ids": [token], "logprobs": logprobs, "finish_reason": finish}]}
        )
    details = {"cached_tokens": request.cached}
    await send({"choices": [], "usage": {"prompt_tokens_details": details}})
    return response


if __name__ == "__main__":
    asyncio.run(Server(sys.argv[1]).run())
