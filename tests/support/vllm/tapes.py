"""Records what real vLLM answers and publishes, and plays it back.

A tape has a line for each exchange. Paths and the random part of salts are placeholders in it.
"""

import asyncio
import contextlib
import json
import os
import re
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import aiohttp
import msgpack
import zmq
import zmq.asyncio
from aiohttp import web

from support.vllm.server import PYTHON, QUICK_ARGUMENT, real_vllm

TAPES = Path(__file__).parents[2] / "integration/vllm/tapes"
EPOCH = re.compile(r'(?<=\.)[0-9a-f]{16}(?=")')
ADAPTERS = re.compile(r"/[-\w./]+/vllm(?=/lorakeet-)")
SOCKETS = re.compile(r"(?<=ipc://)[-\w./]+(?=/\w+\")")


@contextlib.contextmanager
def taped_vllm(name, model, settings, *more, **options):
    """Yields a URL: of the tape, or under `make test-vllm` of real vLLM."""
    if not PYTHON:
        with Player(name, model) as player:
            yield player.url
        return
    # A tape cannot hold the connector's sockets, so this is a server that was started without it.
    settings = settings | {"kv": settings["kv"] | {"ram": {"enabled": False}}}
    with real_vllm(model, settings, QUICK_ARGUMENT, *more, **options) as url:
        if os.environ.get("LORAKEET_RECORD_VLLM"):
            with Recorder(name, model, url) as recorder:
                yield recorder.url
        else:
            yield url


class Site:
    """On a thread of its own, so that any test can call it."""

    port = 0

    def __init__(self, name, model):
        self.tape = TAPES / f"{name}.jsonl"
        self.model = str(model)
        self.context = zmq.asyncio.Context()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self.call(self._open())
        return self

    def __exit__(self, *failure):
        self.call(self.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open(self):
        await self.prepare()
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self.answer)
        self.server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self.server.setup()
        await web.TCPSite(self.server, "127.0.0.1", self.port).start()
        self.url = f"http://127.0.0.1:{self.server.addresses[0][1]}"

    async def close(self):
        await self.server.cleanup()
        self.context.destroy(linger=0)

    def with_placeholders(self, text):
        text = ADAPTERS.sub("<adapters>", text.replace(self.model, "<model>"))
        return SOCKETS.sub("<sockets>", EPOCH.sub("<epoch>", text))


class Recorder(Site):
    def __init__(self, name, model, real_url):
        super().__init__(name, model)
        self._real_url = real_url
        self._lines = []
        self._reading = asyncio.Lock()

    async def prepare(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        self._events = self.context.socket(zmq.SUB)
        self._events.subscribe(b"")
        async with self._session.get(f"{self._real_url}/kv_event_sources") as response:
            for source in (await response.json()).values():
                self._events.connect(source["endpoint"])

    async def close(self):
        await self._session.close()
        await super().close()
        lines = [json.dumps(line, separators=(",", ":")) for line in self._lines]
        self.tape.write_text(self.with_placeholders("\n".join(lines)) + "\n")

    async def answer(self, request):
        body = await request.read()
        line = {"path": request.path, "request": json.loads(body or "null"), "reply": ""}
        async with self._session.request(
            request.method, self._real_url + request.path, data=body, headers=request.headers
        ) as real:
            line |= {"status": real.status, "was_aborted": True, "batches": []}
            if request.path != "/health" or all(x["path"] != "/health" for x in self._lines):
                self._lines.append(line)
            await (response := web.StreamResponse(status=real.status)).prepare(request)
            async for text in real.content:
                # The rest of /metrics is 50 kB of histograms.
                if request.path != "/metrics" or b"_info" in text:
                    line["reply"] += self.with_placeholders(text.decode())
                await response.write(text)
        line["was_aborted"] = False
        # Two replies that end together would both see one batch, and one would wait for ever.
        async with self._reading:
            while request.path == "/v1/completions" and await self._events.poll(50):
                line["batches"].append(msgpack.unpackb((await self._events.recv_multipart())[-1]))
        return response


class Player(Site):
    """A request gets the answers recorded for it in turn, and then the last one again."""

    def __init__(self, name, model):
        super().__init__(name, model)
        self.overrides = {}
        """By path, a function from the recorded status and text to others."""
        self.batches = []
        self.withholds = 0
        """So many of the next batches reach no subscriber."""
        self.replays_from = 0
        self._lines = defaultdict(list)
        for line in map(json.loads, self.tape.read_text().splitlines()):
            self._lines[line["path"], json.dumps(line["request"], sort_keys=True)].append(line)

    async def prepare(self):
        self._sockets = tempfile.TemporaryDirectory()
        self._events, self._replays = (self.context.socket(k) for k in (zmq.PUB, zmq.ROUTER))
        self._events.bind(f"ipc://{self._sockets.name}/events")
        self._replays.bind(f"ipc://{self._sockets.name}/replay")
        self._replaying = asyncio.create_task(self._replay())

    async def close(self):
        self._replaying.cancel()
        await super().close()
        self._sockets.cleanup()

    async def answer(self, request):
        body = await request.text()
        asked = json.dumps(json.loads(self.with_placeholders(body) or "null"), sort_keys=True)
        if not (lines := self._lines.get((request.path, asked))):
            missing = f"{request.path} {asked[:300]} is not on the tape: run `make record-vllm`"
            return web.json_response({"error": {"message": missing}}, status=418)
        line = lines.pop(0) if len(lines) > 1 else lines[0]
        for batch in line["batches"]:
            filled = json.dumps(batch).replace("<epoch>", "".join(EPOCH.findall(body)))
            await self.publish(json.loads(filled))
        text = line["reply"].replace("<model>", self.model).replace("<sockets>", self._sockets.name)
        status, text = self.overrides.get(request.path, lambda *same: same)(line["status"], text)
        await (response := web.StreamResponse(status=status)).prepare(request)
        await response.write(text.encode())
        if line["was_aborted"]:
            await asyncio.Event().wait()
        return response

    async def publish_at(self, address, binds):
        (self._events.bind if binds else self._events.connect)(address)

    async def publish(self, batch):
        self.batches.append([b"", len(self.batches).to_bytes(8), msgpack.packb(batch)])
        if self.withholds:
            self.withholds -= 1
        else:
            await self._events.send_multipart(self.batches[-1])

    async def _replay(self):
        while True:
            client, _, first = await self._replays.recv_multipart()
            end = [b"", (-1).to_bytes(8, signed=True), b""]
            for frames in (*self.batches[max(int.from_bytes(first), self.replays_from) :], end):
                await self._replays.send_multipart([client, b"", *frames])
