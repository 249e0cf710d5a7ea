"""How an agent's process ends."""

import asyncio
import contextlib

from lorakeet_core.runtime.tasks import spawn
from lorakeet_node_agent import main
from lorakeet_node_agent.launch import Launch


def test_no_task_is_left_to_call_an_engine_that_is_being_closed(tiny_model, tmp_path, monkeypatch):
    open_engine = main.open_engine
    left = []

    @contextlib.asynccontextmanager
    async def watched(*arguments):
        async with open_engine(*arguments) as engine:
            yield engine
            left.append(asyncio.all_tasks() - {asyncio.current_task()})

    async def start_another_when_cancelled():
        """As a request does when it gives up its slot."""
        try:
            await asyncio.Event().wait()
        finally:
            spawn(asyncio.Event().wait())

    async def stop_at_once(*_):
        spawn(start_another_when_cancelled())

    monkeypatch.setattr(main, "open_engine", watched)
    monkeypatch.setattr(main, "_until_stopped", stop_at_once)
    monkeypatch.setattr(main.gc, "freeze", lambda: None)
    launch = Launch("one", {"model": "tiny"}, str(tiny_model), str(tmp_path), "token", 1)
    main.serve(launch, lambda url: None)
    assert left == [set()]
