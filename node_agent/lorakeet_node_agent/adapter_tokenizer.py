"""Tells whether the tokenizer files in an adapter's folder differ from the base model's.

Trainers write a copy anew beside most adapters, so it compares meaning, not bytes.
"""

import asyncio
import json
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_core import tokenizer_files
from lorakeet_core.digests import TOKENIZER_FILES, digest_fields, hash_file
from lorakeet_core.user_files import read_json_object
from lorakeet_core.wire import TokenizerBundle

COMPARE_SECONDS = 120.0


class TokenizerCheck:
    """Compares in a child process: parsing holds the GIL, which would stall the engine."""

    def __init__(self, base: TokenizerBundle) -> None:
        self._base = base
        self._verdicts: dict[str, str | None] = {digest_fields([]): None}

    async def difference(self, folder: Path) -> str | None:
        """What differs, in words; None if serving with the base's tokenizer changes nothing."""
        files = await asyncio.to_thread(_files_digest, folder)
        if files not in self._verdicts:
            try:
                self._verdicts[files] = await self._compare(folder)
            except (TimeoutError, ChildProcessError):
                return "tokenizer files that cannot be loaded"  # Not kept: the fault may pass.
        return self._verdicts[files]

    async def _compare(self, folder: Path) -> str | None:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            async with asyncio.timeout(COMPARE_SECONDS):
                verdict, _ = await child.communicate(pickle.dumps((folder, self._base)))
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if child.returncode:
            raise ChildProcessError
        return verdict.decode() or None


def _files_digest(folder: Path) -> str:
    paths = (folder / name for name in TOKENIZER_FILES)
    return digest_fields((path.name, hash_file(path)) for path in paths if path.is_file())


def _difference(folder: Path, base: TokenizerBundle) -> str | None:
    if tokenizer_files.read_chat_template(folder) not in (None, base.chat_template):
        return "its own chat template"
    special_tokens = tokenizer_files.read_special_tokens(folder)
    for name in ("bos_token", "eos_token"):
        if special_tokens.get(name) not in (None, base.special_tokens.get(name)):
            return f"its own {name}"
    if not tokenizer_files.read_stop_tokens(folder) <= set(base.stop_tokens):
        return "its own stop tokens"
    if (folder / "tokenizer.json").is_file():
        own = json.dumps(tokenizer_files.read_tokenizer(folder))
        return None if _meaning(own) == _meaning(base.tokenizer_json) else "its own tokenizer"
    vocabulary = Tokenizer.from_str(base.tokenizer_json).get_vocab()
    for name in ("added_tokens.json", "vocab.json"):
        tokens = read_json_object(folder / name) if (folder / name).is_file() else {}
        if not tokens.items() <= vocabulary.items():
            return "its own vocabulary"
    if (folder / "tokenizer.model").is_file():
        return "a tokenizer.model with no tokenizer.json to compare"
    return None


def _meaning(tokenizer_json: str) -> dict[str, object]:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    canonical = json.loads(tokenizer.to_str())
    return {
        "vocabulary": tokenizer.get_vocab(),
        "merges": canonical["model"].get("merges"),
        "normalizer": canonical["normalizer"],
        "pre_tokenizer": canonical["pre_tokenizer"],
        "frame": tokenizer.encode("").ids,
    }


if __name__ == "__main__":
    os.nice(5)
    try:
        print(_difference(*pickle.load(sys.stdin.buffer)) or "", end="")
    except ValueError as error:
        print(f"tokenizer files that cannot be loaded ({str(error)[:200]!a})", end="")
