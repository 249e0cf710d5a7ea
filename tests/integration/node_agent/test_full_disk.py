"""A disk that fills before the store reaches `adapters.diskSize`."""

import errno
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.desired_state import ResolveRequest
from lorakeet_node_agent.reconcile import resolver
from support.waiting import until


def full_disk():
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return mock.patch.object(shutil, "copyfile", side_effect=error)


async def test_the_source_is_not_blamed_and_is_read_soon_after_room_returns(
    start, known, monkeypatch
):
    monkeypatch.setattr(resolver, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(resolver, "FOLDER_POLL_SECONDS", 0.01)
    async with start() as one:
        with full_disk():
            await one.desire(resolve=(ResolveRequest("o", known["a"].uri, name="t/a"),))
            await until(lambda: "o" in one.state.resolutions)
            assert one.state.resolutions["o"].failure.code == "StoreFull"
        await until(lambda: one.state.resolutions["o"].digest == known["a"].id.digest)


async def test_a_revision_that_cannot_be_written_is_not_called_lost(start, known):
    async with start() as one:
        with full_disk():
            await one.desire(a := replace(known["a"], holders=()))
            with pytest.raises(Unavailable, match="store is full"):
                await one.generate(a)
        await one.generate(a)
