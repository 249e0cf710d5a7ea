"""The router's CPU time for a turn of a long prompt. See docs/reference/benchmarks.md."""

import argparse
import asyncio
import itertools
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import uvloop

import instant_backend
import long_chats
from chat_load import KEY
from figures import machine, ratios, report
from instant_backend import Backend
from long_chats import Dialect, LongChat, LongCompletion
from router_rig import Rig, once_it_works

CONTEXT = 2**18
ROUNDS = 75
TURNS = 8
COMPLETION_CHARACTERS = 420_000
# One wide character makes Python store all of a text in four bytes a character.
NOT_ASCII = " Grüße, 日本語 🦜"
OTHER_DIALECTS = (
    long_chats.Responses(),
    long_chats.Messages(),
    long_chats.CountTokens(),
    long_chats.Tokenize(),
)


class Client:
    def __init__(self, session, router, options):
        self._session = session
        self._router = router
        self._options = options

    async def send(self, chat):
        url = f"http://127.0.0.1:{self._router.port}{chat.route}"
        async with self._session.post(url, data=chat.next_body()) as response:
            reply = await response.read()
        if response.status != 200:
            raise ValueError(reply)
        return reply

    async def costs(self, *groups):
        """Return each group's milliseconds a turn, for each sample. Its chats take turns."""
        for chat in itertools.chain(*groups):
            await self.send(chat)
        found = [[] for _ in groups]
        cycles = list(map(itertools.cycle, groups))
        for _ in range(self._options.samples):
            for group, chats, costs in zip(groups, cycles, found, strict=True):
                turns = self._options.turns or max(len(group), TURNS)
                costs.append(await self.sample(list(itertools.islice(chats, turns))))
        return found

    async def sample(self, chats):
        before = await self._cpu_seconds()
        for chat in chats:
            await self.send(chat)
        return 1000 * (await self._cpu_seconds() - before) / len(chats)

    async def _cpu_seconds(self):
        """Count the router's workers too, and its reading of what the back ends report."""
        await asyncio.sleep(3 * instant_backend.STEP_SECONDS)
        processes = self._router, *self._router.children()
        # This is Linux's id of a process's CPU clock, which is finer than the ticks in /proc.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


async def measure(client, options):
    seeds = itertools.count()

    def chat(dialect=None, flourish=""):
        return LongChat(dialect or Dialect(), next(seeds), ROUNDS, flourish)

    await once_it_works(lambda: client.send(LongChat(Dialect(), -1, 1)))
    print("CPU time for a turn of about 100,000 tokens")
    for label, one in (
        ("Chat", chat()),
        ("Chat, not ASCII", chat(flourish=NOT_ASCII)),
        ("Completion", LongCompletion(next(seeds), COMPLETION_CHARACTERS)),
    ):
        report(label, *await client.costs([one]), "ms")
    for count in options.open:
        for label, flourish in (("", ""), (", not ASCII", NOT_ASCII)):
            chats = [chat(flourish=flourish) for _ in range(count)]
            report(f"{count} open{label}", *await client.costs(chats), "ms")
    if options.dialects:
        print("CPU time against a chat's")
        own, *others = await client.costs(*([chat(each)] for each in (None, *OTHER_DIALECTS)))
        for dialect, costs in zip(OTHER_DIALECTS, others, strict=True):
            report(dialect.route.removeprefix("/v1"), ratios(costs, own), "x")


async def run(options, rig):
    template = options.template.read_text() if options.template else long_chats.TEMPLATE
    backend = Backend(replace(rig.bundle, chat_template=template))
    backend.info = replace(backend.info, max_model_len=CONTEXT)
    # The back end has every open chat's KV, so that only a turn's own blocks are news.
    instant_backend.BLOCKS_KEPT = max([10, *options.open]) * 7500
    router = await rig.start_router([await backend.serve()])
    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"}) as session:
        await measure(Client(session, router, options), options)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--open", type=int, nargs="*", default=[200, 300], help="chats")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--turns", type=int, help="in a sample; by default, each chat has one")
    parser.add_argument("--template", type=Path, help="a chat template's file")
    parser.add_argument("--dialects", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(machine())
    with Rig() as rig:
        uvloop.run(run(options, rig))


if __name__ == "__main__":
    main()
