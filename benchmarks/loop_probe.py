"""Runs `lorakeet router` with a probe that reports the longest turn of its event loop.

A turn is measured in CPU time, so other processes do not lengthen it. The probe keeps the loop
turning only while a client of its socket waits for the answer.
"""

import asyncio
import time
from contextlib import closing
from pathlib import Path

SOCKET = "probe"


async def longest_turn(folder, work):
    """Return the seconds of the longest turn that the router in `folder` takes during `work`."""
    reader, writer = await asyncio.open_unix_connection(Path(folder, SOCKET))
    with closing(writer):
        await reader.readline()
        await work
        writer.write_eof()
        return float(await reader.read())


async def _watch_turns(reader, writer):
    longest = 0.0
    writer.write(b"\n")
    before = time.process_time()
    while not reader.at_eof():
        await asyncio.sleep(0)
        now = time.process_time()
        longest = max(longest, now - before)
        before = now
    writer.write(b"%f" % longest)
    writer.close()


def _run_router():
    from lorakeet_cli.main import main
    from lorakeet_router.router import Router

    run = Router.run

    async def run_with_probe(*arguments):
        async with await asyncio.start_unix_server(_watch_turns, SOCKET):
            await run(*arguments)

    Router.run = run_with_probe
    main()


if __name__ == "__main__":
    _run_router()
