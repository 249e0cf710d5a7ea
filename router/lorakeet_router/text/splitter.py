"""A tenant's whole tokenizer, as its worker process runs it."""

import resource
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorakeet_core.text.vocabularies import decoder_of
from lorakeet_router.text.pieces import Markers, encode_pieces


@dataclass(frozen=True)
class TokenTable:
    """What decoding needs, in a form that the router takes in with two copies."""

    texts: str
    starts: Sequence[int]
    special_tokens: set[int]
    longest_token: int
    decoder: dict[str, Any] | None
    markers: Markers

    def text_of(self, token: int) -> str:
        is_known = token + 1 < len(self.starts)
        return self.texts[self.starts[token] : self.starts[token + 1]] if is_known else ""


class Splitter:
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
            {token for token, details in added.items() if details.special},
            max(map(len, texts)),
            decoder_of(tokenizer),
            Markers(added.values()),
        )

    def memory(self) -> int:
        """The bytes of RAM that this process holds."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # There the peak would be the router's, which a child inherits.
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def encode(self, pieces: Sequence[str], limit: int) -> list[list[int]]:
        return encode_pieces(self._tokenizer, pieces, limit)
