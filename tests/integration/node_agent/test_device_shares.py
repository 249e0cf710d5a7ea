"""The built-in engine's steps are shared out, and the shares reach the router."""

import asyncio

import pytest


async def test_the_requests_shares_add_up_to_the_steps_and_few_outputs_carry_one(
    start, known, monkeypatch
):
    async def outputs_of(revision, count):
        return [each async for each in one.outputs(one.request(revision, count)) if each.tokens]

    async with start() as one:
        await one.desire(*known.values())
        steps = []
        monkeypatch.setattr(one.engine._timer, "record", lambda *step: steps.append(step[2]))
        replies = await asyncio.gather(outputs_of(None, 100), outputs_of(known["a"], 3))
    assert sum(reply[-1].device_seconds for reply in replies) == pytest.approx(sum(steps))
    reported = [number for number, each in enumerate(replies[0], 1) if each.device_seconds]
    assert reported == [1, 4, 16, 48, 80, 100]
