"""Agents that speak the operator's protocol, have no files, and do at once what they are told."""

import asyncio
import contextlib
import itertools
import random
from hashlib import sha256

from aiohttp import web

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.protocol.common import DESIRED_PATH, HEARTBEAT_SECONDS, STATE_PATH
from lorakeet_core.protocol.desired_state import DesiredChange, DesiredState
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Resolution,
    RevisionState,
    StateUpdate,
)

SLOTS = 32


def digest_of(uri: str) -> str:
    return f"sha256:{sha256(uri.encode()).hexdigest()}"


class InstantAgent:
    def __init__(self, name: str, host: str) -> None:
        self.name = name
        self.host = host
        self.desired = DesiredState()
        self._stored: dict[RevisionId, None] = {}
        self._slots: list[RevisionId] = []
        self._resolutions: dict[str, Resolution] = {}
        self._unsent: set[RevisionId] = set()
        self._due = asyncio.Event()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.put(DESIRED_PATH, self._put),
            web.patch(DESIRED_PATH, self._patch),
            web.get(STATE_PATH, self._state),
        ]

    def store(self, revision: RevisionId) -> None:
        if revision not in self._stored:
            self._stored[revision] = None
            self._unsent.add(revision)

    def change_a_slot(self, rng: random.Random) -> None:
        """Load any adapter that is on disk, in place of the one that was loaded longest ago."""
        self._slots.append(rng.choice(list(self._stored)))
        self._unsent.update(self._slots[:1], self._slots[-1:])
        del self._slots[: -SLOTS // 2]
        self._due.set()

    async def _put(self, request: web.Request) -> web.Response:
        self._follow(decode(DesiredState, await request.read()))
        return web.Response(status=204)

    async def _patch(self, request: web.Request) -> web.Response:
        self._follow(decode(DesiredChange, await request.read()).state)
        return web.Response(status=204)

    def _follow(self, desired: DesiredState) -> None:
        for known in desired.revisions:
            # As a real agent with free room does, it keeps a spare copy of what is in demand.
            if self.name in known.holders or known.in_demand:
                self.store(known.id)
        self._unsent |= set(desired.pin) ^ set(self.desired.pin)
        self._unsent |= set(desired.warm) ^ set(self.desired.warm)
        self.desired = desired
        before = self._resolutions
        self._resolutions = {r.id: Resolution(r.id, digest_of(r.uri)) for r in desired.resolve}
        if self._unsent or self._resolutions != before:
            self._due.set()

    def _holding(self, revision: RevisionId) -> RevisionState:
        is_pinned = revision in self.desired.pin
        is_warm = revision in self.desired.warm
        level = "slot" if is_pinned or is_warm or revision in self._slots else "disk"
        return RevisionState(revision, level, is_pinned, is_warm, vocab_size=1)

    async def _state(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        info = AgentInfo(1, "model", "tokenizer", 1, 2, 1, SLOTS, SLOTS // 2, self.name)
        self._unsent = set(self._stored)
        copied: set[str] = set()
        answered: dict[str, Resolution] = {}
        for sequence in itertools.count():
            self._due.clear()
            holdings = tuple(map(self._holding, self._unsent))
            copies = {held.id.digest for held in holdings} - copied
            answers = None if answered == self._resolutions else tuple(self._resolutions.values())
            update = StateUpdate(
                self.name,
                sequence,
                Gauges(),
                info=None if sequence else info,
                holdings=holdings,
                resolutions=answers,
                copies=dict.fromkeys(copies, True),
            )
            self._unsent = set()
            copied |= copies
            answered = self._resolutions
            await response.write(encode(update))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), HEARTBEAT_SECONDS)
        return response
