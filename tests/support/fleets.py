"""A router's view of a pool, whose agents' reports a test writes itself."""

import random

from lorakeet_core.protocol.agent_state import apply_update
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, is_landmark
from lorakeet_core.protocol.catalog import AgentAddress, Routing
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Rates, StateUpdate
from lorakeet_router.routing.agent import healthy_of
from lorakeet_router.routing.pool import PoolView, Work

RATES = Rates(step=0.03, decode_token=0.004, prefill_token=0.002, fetch=1.0, read=0.1, copy=0.01)
INFO = AgentInfo(1, "model", "tokenizer", 384, 100_000, 32, 8, 4)


def chain(name, blocks, after=()):
    return [*after, *(f"{name} {at}".encode() for at in range(len(after), blocks))]


def landmarks_of(keys):
    return tuple(key for at, key in enumerate(keys) if is_landmark(at))


class FedPool:
    def __init__(self, names, **routing):
        self.view = PoolView("us", random.Random(0))
        self.routing = Routing(**routing)
        self.now = 0.0
        self._states = {}
        for name in names:
            self.start(name)

    def start(self, name, info=INFO, **fields):
        self._apply(
            name, StateUpdate("epoch", 0, Gauges(spare_slots=8, rates=RATES), info, **fields)
        )

    def report(self, name, gauges=None, **fields):
        state = self._states[name]
        gauges = Gauges(**vars(state.gauges) | (gauges or {}))
        self._apply(name, StateUpdate("epoch", state.sequence + 1, gauges, **fields))

    def _apply(self, name, update):
        state = self._states[name] = apply_update(self._states.get(name), update)
        self.view.apply(AgentAddress(name, "default"), state, update, self.now)

    def assign(self, keys, revision=None, reply=200, to=None, tenant="tenant"):
        work = Work(
            revision, tenant, len(keys) * BLOCK_TOKENS + 1, SamplingParams(reply), lambda _: keys
        )
        agents = [self.view.agents[to]] if to else healthy_of(self.view.open, self.now)
        return self.view.assign(work, agents, self.routing, self.now)

    def ask(self, keys, revision=None, to=None):
        """Return the agent and the blocks hit for a prompt, without adding any load."""
        call = self.assign(keys, revision, to=to)
        self.view.release(call, self.now)
        return call.agent.name, call.hit_tokens // BLOCK_TOKENS
