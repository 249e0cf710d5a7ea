"""The tokens that `allowed_tokens` and `bad_sequences` keep a reply from drawing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lorakeet_core.errors import BadRequest
from lorakeet_core.protocol.block_keys import pack_tokens
from lorakeet_core.protocol.generate import LogitsParams

NO_TOKEN_LEFT = BadRequest(
    "allowed_token_ids or bad_words leave the reply no token to go on with: "
    "allow more, or drop the schema or min_tokens that rules out the rest"
).failure
_TOKEN_BYTES = len(pack_tokens([0]))


class Bans:
    """Finds bad sequences by all but their last two tokens, which are called their stem.

    On a GPU, a reply's latest token is still unknown to the host when its next step is launched.
    """

    def __init__(self, params: LogitsParams) -> None:
        self.always = {sequence[0] for sequence in params.bad_sequences if len(sequence) == 1}
        self._longest_stem = max(map(len, params.bad_sequences), default=0) - 2
        self._endings: dict[bytes, dict[bytes, list[tuple[int, int]]]] = defaultdict(dict)
        """Each sequence's last two tokens, by its stem's last token, and then by its stem."""
        for sequence in params.bad_sequences:
            if len(sequence) > 1:
                stem = pack_tokens(sequence[:-2])
                endings = self._endings[stem[-_TOKEN_BYTES:]].setdefault(stem, [])
                endings.append((sequence[-2], sequence[-1]))

    def endings(self, tokens: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield the pairs that may not follow the reply `tokens[start:end]`."""
        if not self._endings:
            return
        tail = pack_tokens(tokens[max(start, end - self._longest_stem) : end])
        for key in {b"", tail[-_TOKEN_BYTES:]}:
            for stem, endings in self._endings.get(key, {}).items():
                if tail.endswith(stem):
                    yield from endings
