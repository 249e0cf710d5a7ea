"""Text for a trace's blocks, in which equal ids are equal text."""

import secrets
from hashlib import shake_128

from lorakeet_cli.traffic.trace import Request

# Each is one token in the usual vocabularies, so no tokenizer is needed.
_COMMON = """the of and to in is you that it he was for on are as with his they at be this have from
or one had by word but not what all were we when your can said there use an each which she do how
their if will up other about out many then them these so some her would make like him"""
WORDS = [f" {word}" for word in _COMMON.split()]
_BY_BYTE = [WORDS[byte % len(WORDS)] for byte in range(256)]


class Prompts:
    """Each instance has other text, so no run finds the last one's in a cache."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens, self._salt = block_tokens, secrets.token_hex(8)

    def text_of(self, request: Request) -> str:
        noise = b"".join(
            shake_128(f"{self._salt} {block}".encode()).digest(self._block_tokens)
            for block in request.blocks
        )
        return "".join(map(_BY_BYTE.__getitem__, noise[: request.input_length]))
