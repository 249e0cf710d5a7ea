"""Finds how much of a prompt each agent has cached. An agent is a bit, and a set of them a mask."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, landmarks
from lorakeet_core.protocol.common import DEVICE, TIERS
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_router.routing.agent import AgentView

# With more shards, changes miss the CPU's caches more often. With fewer, each step takes longer.
SHARDS = 64
# 60 bits of a key's hash make an int a third of the key's size. A clash only misleads a guess.
_DROPPED_BITS = 4
# This shift leaves the top 6 bits. They are signed, which indexes the shards from both ends.
_SHARD_SHIFT = 54


class BlockIndex:
    """Maps one tier's blocks to their holders, in shards so that growing or sweeping is brief."""

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def holders(self, key: bytes) -> int:
        short = hash(key) >> _DROPPED_BITS
        return self._shards[short >> _SHARD_SHIFT].get(short, 0)

    def add(self, keys: Iterable[bytes], agent: int) -> None:
        shards = self._shards
        for whole in map(hash, keys):
            short = whole >> _DROPPED_BITS
            shard = shards[short >> _SHARD_SHIFT]
            # Most blocks have one holder, and then share its int.
            if (others := shard.setdefault(short, agent)) != agent:
                shard[short] = others | agent

    def drop(self, keys: Iterable[bytes], agent: int) -> None:
        shards = self._shards
        for whole in map(hash, keys):
            short = whole >> _DROPPED_BITS
            shard = shards[short >> _SHARD_SHIFT]
            if (held := shard.pop(short, agent)) != agent:
                shard[short] = held & ~agent

    def sweep(self, agents: int) -> Iterator[None]:
        """Drop all that `agents` hold, yielding after each shard."""
        for shard in self._shards:
            for short in [short for short, holders in shard.items() if holders & agents]:
                if others := shard.pop(short) & ~agents:
                    shard[short] = others
            yield


def prefixes(holders: Callable[[int], int], length: int, agents: int) -> Iterator[tuple[int, int]]:
    """Yield each group of agents that holds the same number of leading positions, with that number.

    An agent holds a block only with all its parents, so one binary search serves them all, and
    forks where they differ.
    """
    searches = [(agents & holders(0), 1, length)] if length else []
    while searches:
        group, least, most = searches.pop()
        while group and least < most:
            middle = (least + most) // 2
            if not (having := group & holders(middle)):
                most = middle
                continue
            if having != group:
                searches.append((group ^ having, least, middle))
            group = having
            least = middle + 1
        if group:
            yield group, least


@lru_cache(maxsize=4096)  # The same groups of agents come up again and again.
def numbers(mask: int) -> tuple[int, ...]:
    found = []
    while mask:
        found.append(number := mask.bit_length() - 1)
        mask ^= 1 << number
    return tuple(found)


class PrefixIndex:
    """The blocks that agents report in each tier, and provisional ones for work just sent."""

    def __init__(self) -> None:
        self.tiers = {tier: BlockIndex() for tier in TIERS}
        self._device = self.tiers[DEVICE]
        self._provisional: dict[bytes, int] = {}
        self._agents_by_span: dict[int, int] = {}
        """The agents that have landmarks, by how many of our blocks one of their engine's spans."""

    def apply(self, update: StateUpdate, agent: AgentView) -> None:
        self._device.drop(update.dropped_blocks, agent.bit)
        self._device.add(update.blocks, agent.bit)
        for tier in update.dropped_landmarks.keys() & self.tiers.keys():
            self.tiers[tier].drop(update.dropped_landmarks[tier], agent.bit)
        for tier in update.landmarks.keys() & self.tiers.keys():
            self.tiers[tier].add(update.landmarks[tier], agent.bit)
            span = max(agent.block_tokens // BLOCK_TOKENS, 1)
            self._agents_by_span[span] = self._agents_by_span.get(span, 0) | agent.bit

    def sweep(self, agents: int) -> Iterator[None]:
        spans = self._agents_by_span.items()
        self._agents_by_span = {span: left for span, mask in spans if (left := mask & ~agents)}
        for index in self.tiers.values():
            yield from index.sweep(agents)

    def add_provisional(
        self, keys: Sequence[bytes], agent: AgentView, hits: int
    ) -> Sequence[bytes]:
        """Count a prompt's blocks as on the agent's device. Return those it has not reported."""
        holders = self._device.holders
        counts = agent.provisional
        bit = agent.bit
        if hits and not holders(keys[hits - 1]) & bit:
            hits = bisect_left(keys, True, hi=hits, key=lambda key: not holders(key) & bit)
        new = keys[hits:]
        for key in new:
            counts[key] = counts.get(key, 0) + 1
            self._provisional[key] = self._provisional.get(key, 0) | bit
        return new

    def remove_provisional(self, keys: Sequence[bytes], agent: AgentView) -> None:
        for key in keys:
            if (left := agent.provisional.pop(key, 0) - 1) > 0:
                agent.provisional[key] = left
            elif left == 0 and (others := self._provisional.pop(key) ^ agent.bit):
                self._provisional[key] = others

    def clear_provisional(self, agent: AgentView) -> None:
        agent.provisional = dict.fromkeys(agent.provisional, 1)
        self.remove_provisional(list(agent.provisional), agent)

    def match(
        self, keys: Sequence[bytes], reusable: int, among: int, agents: Mapping[int, AgentView]
    ) -> tuple[dict[int, int], dict[int, float]]:
        """Return, by agent number, the blocks that would hit and the seconds to restore them."""
        blocks: dict[int, int] = {}
        restores: dict[int, float] = {}
        holders = self._device.holders
        provisional = self._provisional.get
        on_device = prefixes(
            lambda at: holders(keys[at]) | provisional(keys[at], 0), reusable, among
        )
        for group, count in on_device:
            for number in numbers(group):
                blocks[number] = count
        if not self._agents_by_span:
            return blocks, restores
        # As on the agent, each tier adds only what the nearer ones lack.
        for tier in TIERS[1:]:
            for group, end in self._match_tier(tier, keys, among):
                end = min(end, reusable)
                for number in numbers(group):
                    if (gain := end - blocks.get(number, 0)) <= 0:
                        continue
                    if (rate := agents[number].restore_rates.get(tier)) is not None:
                        blocks[number] = end
                        restores[number] = restores.get(number, 0) + gain * rate
        return blocks, restores

    def _match_tier(self, tier: str, keys: Sequence[bytes], among: int) -> list[tuple[int, int]]:
        """Return groups of agents and their blocks in a lower tier, judged by its landmarks."""
        holders = self.tiers[tier].holders

        def match(positions: Sequence[int], agents: int) -> Iterator[tuple[int, int]]:
            found = prefixes(lambda at: holders(keys[positions[at]]), len(positions), agents)
            return ((group, positions[count - 1] + 1) for group, count in found)

        hits: list[tuple[int, int]] = []
        for span, agents in self._agents_by_span.items():
            hits += match(landmarks(len(keys), span), among & agents)
        return hits
