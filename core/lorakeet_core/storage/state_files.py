"""Keeps small state as versioned JSON. A file is written whole or not at all."""

import json
import os
from pathlib import Path
from typing import TypeVar

from lorakeet_core.errors import SetupError
from lorakeet_core.validation import validator

FORMAT_VERSION = 1

T = TypeVar("T")


def dump_state(state: object) -> bytes:
    fields = validator(type(state)).dump_json(state, by_alias=True)
    return b'{"version": %d, "state": %s}\n' % (FORMAT_VERSION, fields)


def parse_state(data: bytes, kind: type[T], where: object) -> T:
    """Parse a state file. A damaged one raises SetupError, since guessing could erase revisions."""
    try:
        document = json.loads(data)
        if document["version"] > FORMAT_VERSION:
            raise SetupError(f"{where} was written by a newer Lorakeet")
        return validator(kind).validate_python(document["state"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _damaged(where, error) from None


def write_state(path: Path, state: object) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(dump_state(state))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    # Without this, a power cut may bring the old file back.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def load_state(path: Path, kind: type[T]) -> T | None:
    """Return the state in a file, or None if there is no such file."""
    try:
        return parse_state(path.read_bytes(), kind, path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _damaged(path, error) from None


def _damaged(where: object, error: Exception) -> SetupError:
    cause = str(error).splitlines()[0]
    return SetupError(f"{where} is damaged ({cause}): delete it to start afresh")
