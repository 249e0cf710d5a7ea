"""Tells how likely a conversation is to come back, even if its blocks are long gone."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.block_keys import BLOCK_TOKENS, RevisionId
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
    rest: Sequence[int]
    """The tokens after its last full block."""
    turn: int
    was_continued: bool


class History:
    """A request follows the latest one whose whole prompt it begins with."""

    def __init__(self) -> None:
        self._by_last_key: OrderedDict[bytes, _Prompt] = OrderedDict()

    def record(
        self, keys: Sequence[bytes], prompt: Sequence[int], owner: RevisionId | None, now: float
    ) -> Use:
        keys = keys[: len(prompt) // BLOCK_TOKENS]
        turn, known, was_continued = 1, 0, False
        if earlier := next(filter(None, map(self._by_last_key.get, reversed(keys))), None):
            known = earlier.blocks
            # A prompt that many go on from is a shared preamble, and no turn of theirs.
            turn = earlier.turn + (not earlier.was_continued)
            if known < len(keys):
                earlier.was_continued = True
                # Two users' prompts may differ in their last few tokens alone.
                earlier.use.superseded |= _after(prompt, known, len(earlier.rest)) == earlier.rest
            else:
                was_continued = earlier.was_continued
        use = Use(owner, now, promise(turn, len(keys) - known))
        if keys:
            rest = _after(prompt, len(keys), BLOCK_TOKENS)
            self._by_last_key[keys[-1]] = _Prompt(use, len(keys), rest, turn, was_continued)
            self._by_last_key.move_to_end(keys[-1])
            if len(self._by_last_key) > REMEMBERED_PROMPTS:
                self._by_last_key.popitem(last=False)
        return use


def _after(prompt: Sequence[int], blocks: int, tokens: int) -> Sequence[int]:
    return prompt[blocks * BLOCK_TOKENS : blocks * BLOCK_TOKENS + tokens]
