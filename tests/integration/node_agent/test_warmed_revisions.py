"""A pinned adapter's next revision keeps a slot between its load and the switch. No other does."""

from dataclasses import replace

import pytest

from support.waiting import until


@pytest.mark.parametrize(("slots", "is_kept"), [(3, True), (2, False)])
async def test_it_keeps_its_slot_unless_that_is_the_last_for_others(start, known, slots, is_kept):
    old, new, *others = known.values()
    async with start(slots=slots, maxPinned=1) as one:
        await one.desire(*known.values(), pin=(old.id,), warm=(new.id,))
        await until(lambda: one.state.holding(old.id).pinned and one.state.holding(new.id).warmed)
        for other in others:
            await one.generate(other)
        await until(lambda: others[-1].id in one.state.resident)
        assert (new.id in one.state.resident) == is_kept
        assert not one.state.holding(new.id).pinned


async def test_it_gives_up_its_slot_if_the_rollout_is_called_off(start, known):
    old, new, *others = known.values()
    async with start(slots=3, maxPinned=1) as one:
        await one.desire(*known.values(), pin=(old.id,), warm=(new.id,))
        await until(lambda: one.state.holding(new.id).warmed)
        await one.desire(*known.values(), pin=(old.id,))
        for other in others:
            await one.generate(other)
        await until(lambda: set(one.state.resident) == {old.id, *(other.id for other in others)})


async def test_trials_leave_the_pin_and_no_slot_taken(start, known):
    pin, *others = known.values()
    trials = tuple(other.id for other in others)
    holders = [replace(each, holders=("one",)) for each in known.values()]
    async with start(slots=2, maxPinned=1) as one:
        await one.desire(*holders, pin=(pin.id,), warm=trials, trials=trials)
        await until(lambda: all(one.state.holding(each).warmed for each in trials))
        await until(lambda: one.state.holding(pin.id).pinned)
        assert set(one.state.resident) == {pin.id}
