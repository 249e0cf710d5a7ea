"""How far an agent's tiers below the device carry a prompt, by the landmarks that they announce."""

from bisect import bisect_left
from collections.abc import Sequence, Set

from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import BLOCK_TOKENS, landmarks, reusable_blocks
from lorakeet_core.wire import TIERS
from lorakeet_router.cost import Restore


def restores(
    keys: Sequence[bytes], prompt_tokens: int, on_device: int, state: AgentState
) -> tuple[Restore, ...]:
    """As the agent would go about it: each tier adds what the nearer ones lack."""
    positions = landmarks(len(keys))
    found, reached = [], on_device
    for tier in TIERS:
        held, stats = state.landmarks.get(tier), state.gauges.tiers.get(tier)
        if not held or stats is None or stats.restore_token is None:
            continue
        end = min(_held_up_to(keys, positions, reached, held), reusable_blocks(prompt_tokens))
        if (blocks := end - reached) > 0:
            found.append(Restore(blocks * BLOCK_TOKENS, stats.restore_token))
            reached += blocks
    return tuple(found)


def _held_up_to(
    keys: Sequence[bytes], positions: Sequence[int], start: int, held: Set[bytes]
) -> int:
    first = bisect_left(positions, start)
    end = bisect_left(positions, True, first, key=lambda at: keys[at] not in held)
    return positions[end - 1] + 1 if end > first else start
