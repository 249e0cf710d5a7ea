"""Tells how likely a conversation is to come back, even if its blocks are long gone."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.block_keys import RevisionId
from lorakeet_node_agent.kv.recency import Use

REMEMBERED_PROMPTS = 65_536
# Adding this much to a conversation, 4,096 tokens, halves its promise.
LARGE_ADDITION_BLOCKS = 256


def promise(turn: int, new_blocks: int) -> float:
    """A late turn that adds little is a chat in full swing. A large addition is seldom followed."""
    return turn / (1 + (new_blocks / LARGE_ADDITION_BLOCKS) ** 2)


@dataclass(slots=True)
class _Prompt:
    use: Use
    blocks: int
    turn: int
    was_continued: bool


class History:
    """A request follows the latest one whose whole prompt it begins with."""

    def __init__(self) -> None:
        self._by_last_key: OrderedDict[bytes, _Prompt] = OrderedDict()

    def record(self, keys: Sequence[bytes], owner: RevisionId | None, now: float) -> Use:
        """`keys` are the prompt's."""
        turn, known, was_continued = 1, 0, False
        if earlier := next(filter(None, map(self._by_last_key.get, reversed(keys))), None):
            known = earlier.blocks
            # A prompt that many go on from is a shared preamble, and no turn of theirs.
            turn = earlier.turn + (not earlier.was_continued)
            if known < len(keys):
                earlier.was_continued = earlier.use.superseded = True
            else:
                was_continued = earlier.was_continued
        use = Use(owner, now, promise(turn, len(keys) - known))
        if keys:
            self._by_last_key[keys[-1]] = _Prompt(use, len(keys), turn, was_continued)
            self._by_last_key.move_to_end(keys[-1])
            if len(self._by_last_key) > REMEMBERED_PROMPTS:
                self._by_last_key.popitem(last=False)
        return use
