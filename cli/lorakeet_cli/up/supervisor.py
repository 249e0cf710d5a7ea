"""Runs agents as child processes, and restarts those that die or hang."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from lorakeet_cli.console import say
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.telemetry.tracing import LAST_EXPORT_SECONDS, is_tracing
from lorakeet_core.validation import validator
from lorakeet_node_agent.launch import FLUSH_SECONDS, VLLM_STOP_SECONDS, Launch, Launched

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
        start_failures: dict[str, str] | None = None,
    ) -> None:
        """Before it calls `on_change`, it notes in `start_failures` why a pool's agent is down."""
        self._start_failures = {} if start_failures is None else start_failures
        self._launches = launches
        self._on_change = on_change
        self._is_answering = is_answering
        self._urls = dict.fromkeys(launches, "")

    async def run(self) -> None:
        """Keep the agents running until cancelled. Raises SetupError if a first start fails."""
        async with asyncio.TaskGroup() as tasks:
            for agent in self._launches:
                tasks.create_task(self._keep_running(agent))

    async def _keep_running(self, agent: AgentAddress) -> None:
        pauses = _restart_pauses()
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
                self._start_failures[agent.pool] = f"{agent.name} {ending}"
            self._set_url(agent, "")
            if time.monotonic() - started > STABLE_SECONDS:
                pauses = _restart_pauses()
            pause = next(pauses)
            say(f"{agent.name} {ending}; restarting it" + (f" in {pause:g} s" if pause else ""))
            await asyncio.sleep(pause)

    async def _run_once(self, agent: AgentAddress) -> str:
        started = time.monotonic()
        launch = self._launches[agent]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "lorakeet_node_agent"),
            # The token goes down a pipe, since any process can read another's arguments.
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            # Ctrl-C must reach only this process, which then ends the agents.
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
                f"(pid {process.pid}, {launch.threads} thread{'s' if launch.threads > 1 else ''})"
            )
            self._start_failures.pop(agent.pool, None)
            self._set_url(agent, launched.url)
            try:
                return await self._watch(process, replace(agent, url=launched.url))
            except asyncio.CancelledError:
                await _stop_gracefully(process, launch)
                raise
        finally:
            # Killing is safe, since the agent's files survive a crash, and it ends one that hangs.
            with suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            await process.wait()

    async def _watch(self, process: asyncio.subprocess.Process, agent: AgentAddress) -> str:
        # Checks are counted, not timed, so that a suspended machine does not look like a hang.
        missed = 0
        while missed < HUNG_CHECKS:
            with suppress(TimeoutError):
                async with asyncio.timeout(HUNG_SECONDS / HUNG_CHECKS):
                    return _ending(await process.wait())
            missed = 0 if self._is_answering(agent) else missed + 1
        return "has stopped answering"

    def _set_url(self, agent: AgentAddress, url: str) -> None:
        self._urls[agent] = url
        self._on_change([AgentAddress(a.name, a.pool, url) for a, url in self._urls.items()])


async def _stop_gracefully(process: asyncio.subprocess.Process, launch: Launch) -> None:
    """Give an agent time to save its KV, send its last spans and end its vLLM, if it has any."""
    pool = PoolSettings.model_validate(launch.settings)
    # A disk that is configured as off may have been switched on since.
    has_disks = bool(pool.kv.fast.path or pool.kv.cold.path)
    has_own_vllm = pool.engine == "vllm" and not pool.vllm.url
    seconds = FLUSH_SECONDS if has_disks else 0
    seconds += VLLM_STOP_SECONDS if has_own_vllm else 0
    seconds += LAST_EXPORT_SECONDS if is_tracing() else 0
    if not seconds:
        return
    with suppress(ProcessLookupError, TimeoutError):
        process.terminate()
        async with asyncio.timeout(seconds + 1):
            await process.wait()


def _restart_pauses() -> Iterator[float]:
    yield 0.0
    yield from backoff(0.5, MAX_RESTART_PAUSE)


def _ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
