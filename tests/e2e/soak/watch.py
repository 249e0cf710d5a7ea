"""Samples pins, the tiers' counts and each process's memory."""

import contextlib
import itertools
import re
import time
from collections import Counter

import httpx
import psutil

from e2e.soak.history import MemorySample, PinSample

PIN_SECONDS = 0.2
MEMORY_SECONDS = 2


class Watch:
    def __init__(self, release, history):
        self.agents = {}
        """What each agent last reported, as a router heard it."""
        self._release = release
        self._history = history
        self._headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
        # An agent counts from its start, so each process has its own.
        self._tiers = {}
        self.loops = [self._follow_agents, self._follow_memory, self._follow_pauses]

    def pins_on(self, agent):
        return frozenset(self.agents.get(agent.name, {}).get("pinned", ()))

    def _follow_agents(self, stop):
        for turn in itertools.count():
            if stop.wait(PIN_SECONDS):
                return
            struck = {fault.pod for fault in self._history.faults if fault.ended > time.monotonic()}
            if routers := [pod for pod in self._release.routers() if pod.name not in struck]:
                with contextlib.suppress(httpx.TransportError):
                    self._ask(routers[turn % len(routers)])

    def _ask(self, router):
        history = self._history
        asked = time.monotonic()
        url = f"http://{router.ip}:8001/admin/state"
        state = self._release.http.get(url, headers=self._headers, timeout=2).json()
        agents = {agent["name"]: agent for agent in state["agents"]}
        self.agents = agents
        pins = {name: set(a["pinned"]) if a["ready"] else None for name, a in agents.items()}
        history.pins.append(PinSample(asked, time.monotonic(), pins))
        self._tiers |= {a["pid"]: a["tiers"] for a in agents.values() if a["ready"]}
        hits = Counter()
        faults = Counter()
        for tiers in self._tiers.values():
            for name, tier in tiers.items():
                hits[name] += tier["hitTokens"]
                faults.update(tier["faults"])
        # One router may have heard less than the other, and a count never falls.
        history.hit_tokens = history.hit_tokens | hits
        history.disk_faults = history.disk_faults | faults

    def _follow_pauses(self, stop):
        while not stop.wait(MEMORY_SECONDS):
            for pod in self._release.kubelet.pods("agent"):
                with contextlib.suppress(httpx.TransportError):
                    pid = pod.process.pid
                    metrics = self._release.http.get(f"http://{pod.ip}:8100/metrics", timeout=2)
                    count = re.search(r"(?m)^lorakeet_agent_pauses_total\S* (\S+)$", metrics.text)
                    pauses = self._history.pauses
                    pauses[pid] = max(pauses.get(pid, 0), round(float(count[1])))

    def _follow_memory(self, stop):
        while not stop.wait(MEMORY_SECONDS):
            for pod in self._release.kubelet.pods():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pod.process.pid)
                    family = [process, *process.children(recursive=True)]
                    used = sum(member.memory_info().rss for member in family)
                    component = pod.labels["app.kubernetes.io/component"]
                    sample = MemorySample(time.monotonic(), component, pod.name, process.pid, used)
                    self._history.memory.append(sample)
