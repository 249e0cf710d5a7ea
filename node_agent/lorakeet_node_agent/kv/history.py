"""Tells which turn of its conversation a request is, even if the blocks are long gone."""

from collections import OrderedDict
from collections.abc import Sequence

from lorakeet_core.block_keys import RevisionId
from lorakeet_node_agent.kv.recency import Use

REMEMBERED_PROMPTS = 65_536


class History:
    """A request follows the latest one whose whole prompt it begins with."""

    def __init__(self) -> None:
        self._by_prompt_end: OrderedDict[bytes, Use] = OrderedDict()

    def record(
        self, keys: Sequence[bytes], prompt_blocks: int, owner: RevisionId | None, now: float
    ) -> Use:
        prompt = keys[:prompt_blocks]
        use = Use(owner, now, prompt_blocks=len(prompt))
        if earlier := next(filter(None, map(self._by_prompt_end.get, reversed(prompt))), None):
            goes_on = earlier.prompt_blocks < len(prompt)
            # A prompt that many go on from is a shared preamble, and no turn of theirs.
            use.turn = earlier.turn + (goes_on and not earlier.was_continued)
            use.was_continued = earlier.was_continued and not goes_on
            earlier.was_continued |= goes_on
            earlier.superseded |= goes_on
        if prompt:
            self._by_prompt_end[prompt[-1]] = use
            self._by_prompt_end.move_to_end(prompt[-1])
            if len(self._by_prompt_end) > REMEMBERED_PROMPTS:
                self._by_prompt_end.popitem(last=False)
        return use
