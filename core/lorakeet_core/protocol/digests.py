"""Content digests. Stored data is filed under them, so their definition must not change."""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
DIGEST_PATTERN = "sha256:[0-9a-f]{64}"
GENERATION_CONFIG = "generation_config.json"
TEMPLATES_FOLDER = "additional_chat_templates"
TOOLS_TEMPLATE = f"{TEMPLATES_FOLDER}/tool_use.jinja"
TOKENIZER_FILES = (
    "added_tokens.json",
    TOOLS_TEMPLATE,
    "chat_template.jinja",
    "chat_template.json",
    GENERATION_CONFIG,
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
REVISION_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHTS, *TOKENIZER_FILES)


def hash_fields(fields: Iterable[tuple[str, bytes]]) -> bytes:
    """Return the SHA-256 of labelled values. Length prefixes keep two lists from colliding."""
    digest = hashlib.sha256()
    for label, value in fields:
        for part in (label.encode(), value):
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(part)
    return digest.digest()


def digest_fields(fields: Iterable[tuple[str, bytes]]) -> str:
    return digest_from_hex(hash_fields(fields).hex())


def content_digest(data: bytes) -> str:
    return digest_from_hex(hashlib.sha256(data).hexdigest())


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def adapter_weights(folder: Path) -> Path:
    """Return the weights file. As in PEFT, the pickle counts only if there is no safetensors."""
    return folder / (ADAPTER_WEIGHTS if (folder / ADAPTER_WEIGHTS).is_file() else PICKLED_WEIGHTS)


def tokenizer_files(folder: Path) -> dict[str, Path]:
    return {name: path for name in TOKENIZER_FILES if (path := folder / name).is_file()}


def revision_files(folder: Path) -> dict[str, Path]:
    """Return the files of an adapter folder that affect inference, by their sorted names in it."""
    present = [name for name in REVISION_FILES if (folder / name).is_file()]
    return {name: folder / name for name in sorted(revision_file_names(present))}


def revision_file_names(names: Collection[str]) -> list[str]:
    """Return those of a folder's file names that affect inference."""
    weights = ADAPTER_WEIGHTS if ADAPTER_WEIGHTS in names else PICKLED_WEIGHTS
    return [name for name in (ADAPTER_CONFIG, weights, *TOKENIZER_FILES) if name in names]


def path_to_write(folder: Path, name: str) -> Path:
    """Return where one of `REVISION_FILES` goes in a new copy, and make its subfolder."""
    if name == TOOLS_TEMPLATE:
        (folder / TEMPLATES_FOLDER).mkdir(exist_ok=True)
    return folder / name


def revision_digest(folder: Path) -> str:
    return _digest_of_revision(_hashes(folder))


def trim_to_digest(copy: Path, wanted: str | None) -> str:
    """Return the digest of a new copy, and erase its template for tools if `wanted` leaves it out.

    A revision that was first read without that file must still be found in the same source.
    """
    hashes = _hashes(copy)
    digest = _digest_of_revision(hashes)
    if hashes.pop(TOOLS_TEMPLATE, None) and _digest_of_revision(hashes) == wanted:
        shutil.rmtree(copy / TEMPLATES_FOLDER)
        return wanted
    return digest


def _hashes(folder: Path) -> dict[str, bytes]:
    return {name: hash_file(path) for name, path in revision_files(folder).items()}


def _digest_of_revision(hashes: dict[str, bytes]) -> str:
    return digest_fields([("lorakeet-revision", b"1"), *hashes.items()])


def is_digest(text: str) -> bool:
    return re.fullmatch(DIGEST_PATTERN, text) is not None


def hex_of(digest: str) -> str:
    """Return a digest without its `sha256:`, which is the name of its folder in a store."""
    return digest.removeprefix("sha256:")


def digest_from_hex(text: str) -> str:
    return f"sha256:{text}"


def short_digest(digest: str) -> str:
    return hex_of(digest)[:12]
