"""The worker that runs a tenant's own tokenizer, and the cutting of text that it shares with us."""

import re
import resource
import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lorakeet_core.errors import ContextTooLong
from lorakeet_core.text.vocabulary import decoder_of

# Each piece costs a look-up, so short ones are not worth it.
MIN_PIECE_CHARACTERS = 48
_SHAPES = {"<": r"<[^<>\[\s]{1,64}>", "[": r"\[[^\[\]<\s]{1,64}\]"}
_ANY_SHAPE = re.compile("|".join(_SHAPES.values()))
_SLICE_CHARACTERS = 65_536
_TOKENS_LOST_AT_A_CUT = 256
_USUAL_CHARACTERS_A_TOKEN = 8


class Markers:
    """Cuts text where a tokenizer would anyway, so that the pieces' tokens are those of the whole.

    A tokenizer first splits text at its added tokens, so a cut is safe before a marker: an added
    token that is found wherever its text stands. Each piece but the first starts with its marker,
    since some tokenizers treat the very start of a text otherwise.
    """

    def __init__(self, added: Iterable[AddedToken]) -> None:
        found = set()
        openers = set(_SHAPES)
        for token in added:
            if token.normalized:
                continue  # These are looked for later, within the parts.
            text = token.content
            # This token might be found across a marker's start, or in a marker's place.
            openers -= set(text[1:])
            if match := _ANY_SHAPE.match(text):
                if match.end() < len(text):
                    openers.discard(text[0])
                elif not (token.lstrip or token.single_word):
                    found.add(text)
        self.texts = frozenset(marker for marker in found if marker[0] in openers)
        # One shape alone is found several times faster.
        self._shape = re.compile("|".join({_SHAPES[marker[0]] for marker in self.texts}))

    def cut(self, text: str) -> list[str]:
        """Return the pieces of a text. Adding to the text changes none of them but the last."""
        pieces = []
        start = 0
        for match in self._shape.finditer(text) if self.texts else ():
            if (at := match.start()) - start >= MIN_PIECE_CHARACTERS and match[0] in self.texts:
                pieces.append(text[start:at])
                start = at
        pieces.append(text[start:])
        return pieces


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
    markers: Markers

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
            Markers(added.values()),
        )

    def memory(self) -> int:
        """Return the bytes of RAM that this process holds."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux the peak would be the router's, which a child inherits.
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def encode(self, pieces: Sequence[str], limit: int) -> list[list[int]]:
        return encode_pieces(self._tokenizer, pieces, limit)
