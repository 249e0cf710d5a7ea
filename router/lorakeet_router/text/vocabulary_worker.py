"""The worker that runs a tenant's own tokenizer, and the tokenising that it shares with us."""

import resource
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorakeet_core.errors import ContextTooLong
from lorakeet_core.text.vocabulary import decoder_of
from lorakeet_router.text.cuts import Cuts
from lorakeet_router.text.word_ends import word_ends_of

_SLICE_CHARACTERS = 65_536
_TOKENS_LOST_AT_A_CUT = 256
_USUAL_CHARACTERS_A_TOKEN = 8


def encode_pieces(backend: Tokenizer, pieces: Sequence[str], limit: int) -> list[list[int]]:
    """Return each piece's tokens, or raise ContextTooLong if there are over `limit` in all."""
    if sum(map(len, pieces)) > _SLICE_CHARACTERS + _USUAL_CHARACTERS_A_TOKEN * limit:
        _count_in_slices(backend, "".join(pieces), limit)
    # Unlike `encode`, the batch form releases the GIL.
    encodings = backend.encode_batch_fast(pieces, add_special_tokens=False)
    if (count := sum(map(len, encodings))) > limit:
        raise ContextTooLong(
            f"a prompt of {count} tokens or more cannot fit the {limit}-token context"
        )
    return [encoding.ids for encoding in encodings]


def _count_in_slices(backend: Tokenizer, text: str, limit: int) -> None:
    """Raise ContextTooLong a slice at a time: tokenising a huge text whole would take gigabytes."""
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        part = text[start : start + _SLICE_CHARACTERS]
        (encoding,) = backend.encode_batch_fast([part], add_special_tokens=False)
        count += len(encoding) - _TOKENS_LOST_AT_A_CUT
        if count > limit:
            raise ContextTooLong(
                f"a prompt of {len(text)} characters cannot fit the {limit}-token context"
            )


@dataclass(frozen=True)
class TokenTable:
    """What decoding needs, flat, so that the router receives it with just two copies."""

    texts: str
    starts: Sequence[int]
    added: dict[str, int]
    special_tokens: set[int]
    longest_token: int
    decoder: dict[str, Any] | None
    cuts: Cuts

    def text_of(self, token: int) -> str:
        is_known = token + 1 < len(self.starts)
        return self.texts[self.starts[token] : self.starts[token + 1]] if is_known else ""


class TokenizerWorker:
    def __init__(self, tokenizer_json: bytes) -> None:
        self._tokenizer = Tokenizer.from_buffer(tokenizer_json)

    def table(self) -> TokenTable:
        tokenizer = self._tokenizer
        ids = range(max(tokenizer.get_vocab().values()) + 1)
        texts = [tokenizer.id_to_token(token) or "" for token in ids]
        added = tokenizer.get_added_tokens_decoder()
        return TokenTable(
            "".join(texts),
            array("I", accumulate(map(len, texts), initial=0)),
            {details.content: token for token, details in added.items()},
            {token for token, details in added.items() if details.special},
            max(map(len, texts)),
            decoder_of(tokenizer),
            Cuts(added.values(), word_ends_of(tokenizer)),
        )

    def memory(self) -> int:
        """Return the bytes of RAM that this process holds."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux the peak would be the router's, which a child inherits.
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def encode(self, pieces: Sequence[str], limit: int) -> list[list[int]]:
        return encode_pieces(self._tokenizer, pieces, limit)
