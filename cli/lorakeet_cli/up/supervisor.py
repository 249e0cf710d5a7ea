"""Runs agents as child processes, and starts again those that die."""

import asyncio
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from lorakeet_cli.console import say
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.telemetry.tracing import LAST_EXPORT_SECONDS, is_tracing
from lorakeet_core.validation import validator
from lorakeet_node_agent.launch import FLUSH_SECONDS, Launch, Launched

MAX_RESTART_PAUSE = 30.0
# An agent that lived this long was not in a crash loop.
STABLE_SECONDS = 10.0
# An agent that has stopped answering is killed after this long: soon enough that its successor is
# up while the router still waits for one.
HUNG_SECONDS = 10.0
HUNG_CHECKS = 10


class Supervisor:
    def __init__(
        self,
        launches: Mapping[AgentAddress, Launch],
        on_change: Callable[[list[AgentAddress]], None],
        is_answering: Callable[[AgentAddress], bool],
    ) -> None:
        self._launches = launches
        self._on_change = on_change
        self._is_answering = is_answering
        self._urls = dict.fromkeys(launches, "")

    async def run(self) -> None:
        """Until cancelled. Raises SetupError if an agent's first start fails."""
        async with asyncio.TaskGroup() as tasks:
            for agent in self._launches:
                tasks.create_task(self._keep_running(agent))

    async def _keep_running(self, agent: AgentAddress) -> None:
        pause = 0.0
        has_run = False
        while True:
            started = time.monotonic()
            try:
                ending = await self._run_once(agent)
                has_run = True
            except (SetupError, OSError) as error:
                if not has_run:
                    raise SetupError(f"{agent.name} cannot start: {error}") from None
                ending = f"cannot start: {error}"
            self._announce(agent, "")
            if time.monotonic() - started > STABLE_SECONDS:
                pause = 0.0
            say(f"{agent.name} {ending}; restarting it" + (f" in {pause:g} s" if pause else ""))
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.5, MAX_RESTART_PAUSE)

    async def _run_once(self, agent: AgentAddress) -> str:
        started = time.monotonic()
        launch = self._launches[agent]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "lorakeet_node_agent"),
            # The token goes down a pipe, since arguments are there for all to see.
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            # Ctrl-C is for us alone: we end the agents.
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(validator(Launch).dump_json(launch) + b"\n")
            if not (answer := await process.stdout.readline()):
                raise SetupError(f"it {_ending(await process.wait())} while loading the model")
            launched = validator(Launched).validate_json(answer)
            if launched.error:
                raise SetupError(launched.error)
            say(
                f"{agent.name} is up after {time.monotonic() - started:.1f} s "
                f"(pid {process.pid}, {launch.threads} thread{'s' * (launch.threads > 1)})"
            )
            self._announce(agent, launched.url)
            try:
                return await self._watch(process, replace(agent, url=launched.url))
            except asyncio.CancelledError:
                await _let_it_save(process, launch)
                raise
        finally:
            # All its files are crash-safe, and this works on one that hangs.
            with suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            await process.wait()

    async def _watch(self, process: asyncio.subprocess.Process, agent: AgentAddress) -> str:
        missed = 0  # Counted, so that time in which we were suspended too is not held against it.
        while missed < HUNG_CHECKS:
            with suppress(TimeoutError):
                async with asyncio.timeout(HUNG_SECONDS / HUNG_CHECKS):
                    return _ending(await process.wait())
            missed = 0 if self._is_answering(agent) else missed + 1
        return "has stopped answering"

    def _announce(self, agent: AgentAddress, url: str) -> None:
        self._urls[agent] = url
        self._on_change([AgentAddress(a.name, a.pool, url) for a, url in self._urls.items()])


async def _let_it_save(process: asyncio.subprocess.Process, launch: Launch) -> None:
    """Its KV and its last spans, and to end its vLLM. One with none need not be waited for."""
    pool = PoolSettings.model_validate(launch.settings)
    # A disk that is configured as off may have been switched on since.
    has_disks = bool(pool.kv.fast.path or pool.kv.cold.path)
    is_slow = has_disks or (pool.engine == "vllm" and not pool.vllm.url)
    if not (seconds := is_slow * FLUSH_SECONDS + is_tracing() * LAST_EXPORT_SECONDS):
        return
    with suppress(ProcessLookupError, TimeoutError):
        process.terminate()
        async with asyncio.timeout(seconds + 1):
            await process.wait()


def _ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
