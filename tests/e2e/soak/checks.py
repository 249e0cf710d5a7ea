"""Judges a history. The README beside this file gives each rule in words."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

MIB = 2**20
COMPONENTS = ("agent", "router", "operator", "redis")
TIERS = ("device", "ram", "fast", "cold")
# Memory is judged only after this share of a run.
WARM_UP = 0.4
# A short run is all warm-up, so only a gross leak can show in it.
GROWTH_BYTES = 8 * MIB
GROWTH_BYTES_IF_SHORT = 64 * MIB
AGENT_OUTAGES = ("kill_agent", "pause_agent", "hang_agent")
# A router tries a silent agent again at intervals, so the operator may hear of it this much sooner.
HEARING_SECONDS = 1


def is_long(seconds):
    return seconds >= 300


def wrong_replies(history):
    return [request for request in history.requests if request.wrong]


def _states_during(request, history):
    """Yield each change whose result the request may have met, after the change before it."""
    changes = [change for change in history.changes if change.model == request.model]
    for before, change, after in zip([None, *changes], changes, [*changes[1:], None], strict=False):
        if change.began <= request.ended and request.sent <= (after.done if after else math.inf):
            yield before, change


def stale_replies(history):
    """Return the requests served by a revision that was no longer, or never, their model's."""
    return [
        request
        for request in history.requests
        if request.status == 200
        and request.revision not in {c.revision for _, c in _states_during(request, history)}
    ]


def excuse(request, history):
    """Return why the request's error is a right answer, or None if it is not."""
    if request.error == "connection" and any(
        fault.kind == "kill_router"
        and fault.pid == request.router_pid
        and fault.began <= request.ended
        for fault in history.faults
    ):
        return "cut: its router was killed"
    answer = request.status, request.error
    for before, change in _states_during(request, history):
        if answer == (404, "model_not_found") and change.revision is None:
            return "404: its adapter was deleted"
        is_new = before is not None and before.revision is None
        if answer == (503, "model_not_ready") and is_new and request.sent <= change.done:
            return "503: its adapter was created again, and not yet Ready"
    return None


def failed_requests(history):
    return [r for r in history.requests if r.error and not excuse(r, history)]


def _outages_during(sample, history):
    return [
        fault
        for fault in history.faults
        if fault.kind in AGENT_OUTAGES
        and fault.began <= sample.answered
        and sample.asked <= fault.ended
    ]


def judged_pin_samples(history):
    """Leave out samples of a router that had just started or woken, and missed a sound agent."""
    return [
        sample
        for sample in history.pins
        if {agent for agent, pins in sample.pins.items() if pins is None}
        <= {fault.pod for fault in _outages_during(sample, history)}
    ]


def _had_no_room_for(name, sample, history):
    """Return whether an agent lacks the pin during an update that met that agent's full disk."""
    updates = [c for c in history.changes if c.model == name]
    return any(
        fault.kind == "fill_disk"
        and name not in (sample.pins.get(fault.pod) or ())
        and fault.began <= update.done
        and update.began <= fault.ended
        for update in updates
        if update.began <= sample.answered and sample.asked <= update.done
        for fault in history.faults
    )


def _was_handed_over(name, sample, history):
    """Return whether an agent that the router could not hear had the pin just after."""
    unheard = [agent for agent, pins in sample.pins.items() if pins is None]
    soon = (s for s in history.pins if 0 < s.asked - sample.asked <= HEARING_SECONDS)
    return any(name in (later.pins.get(agent) or ()) for later in soon for agent in unheard)


def lost_pins(history, replicas):
    lost = []
    for sample in judged_pin_samples(history):
        outages = _outages_during(sample, history)
        for name, wanted in replicas.items():
            held = sum(name in (pins or ()) for pins in sample.pins.values())
            is_struck = any(name in fault.pins for fault in outages)
            excused = 1 if is_struck or _had_no_room_for(name, sample, history) else 0
            if held < wanted and not excused and _was_handed_over(name, sample, history):
                held += 1
            if held < wanted - excused:
                lost.append((name, sample))
    return lost


def longest_pin_gap(history, names):
    """Return the most seconds for which a pin was seen in no agent's slot, excused or not."""
    longest = 0.0
    since = {}
    for sample in judged_pin_samples(history):
        longest = max([longest, *(sample.answered - time for time in since.values())])
        held = {name for pins in sample.pins.values() for name in pins or ()}
        since = {name: since.get(name, sample.asked) for name in names if name not in held}
    return longest


@dataclass
class Life:
    """A process's resident bytes in the first and last quarter of the time after warm-up."""

    component: str
    pod: str
    first: float
    last: float


def lives(history, seconds):
    """Return the memory of each process that ran from the end of warm-up to the end."""
    # In a short run, one that was started again may still be loading its libraries.
    killed = {fault.pod for fault in history.faults if fault.kind.startswith("kill")}
    too_young = () if is_long(seconds) else killed
    start = history.began + WARM_UP * (history.ended - history.began)
    quarter = (history.ended - start) / 4
    by_process = defaultdict(list)
    for sample in history.memory:
        by_process[sample.component, sample.pod, sample.pid].append(sample)
    found = []
    for (component, pod, _), samples in sorted(by_process.items()):
        first = [s.bytes for s in samples if start <= s.time <= start + quarter]
        last = [s.bytes for s in samples if s.time >= history.ended - quarter]
        if samples[0].time <= start and first and last and pod not in too_young:
            found.append(Life(component, pod, statistics.median(first), statistics.median(last)))
    return found


def memory_faults(history, seconds):
    found = lives(history, seconds)
    most = GROWTH_BYTES if is_long(seconds) else GROWTH_BYTES_IF_SHORT
    wanted = COMPONENTS if is_long(seconds) else ("agent", "router")
    unjudged = set(wanted) - {life.component for life in found}
    return [life for life in found if life.last - life.first > most] + [
        f"no {component} lived long enough to be judged" for component in sorted(unjudged)
    ]


def untested(history, kinds):
    """Return what the run lacked of the events that it needs for a pass to mean anything."""
    requests = history.requests
    done = {f.kind for f in history.faults if f.ended < math.inf}
    had = {kind: kind in done for kind in kinds}
    had |= {f"a hit in {tier}": history.hit_tokens[tier] for tier in TIERS}
    had["a checked reply"] = any(request.tokens for request in requests)
    had["a client that hung up"] = any(request.has_hung_up for request in requests)
    had["a paused reply"] = any(history.pauses.values())
    had["pins in sight"] = len(judged_pin_samples(history)) > len(history.pins) / 2
    return [what for what, happened in had.items() if not happened]


def violations(history, replicas, kinds, seconds):
    """Return the cases that break each check. The result is empty if the soak passes."""
    found = {
        "the test's own threads": history.crashes,
        "wrong replies": wrong_replies(history),
        "stale replies": stale_replies(history),
        "failed requests": failed_requests(history),
        "lost pins": lost_pins(history, replicas),
        "memory": memory_faults(history, seconds),
        "never happened": untested(history, kinds),
    }
    return {check: cases for check, cases in found.items() if cases}
