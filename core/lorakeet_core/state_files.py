"""Small state kept on disk as versioned JSON, written whole or not at all."""

import json
import logging
import os
from pathlib import Path
from typing import TypeVar

from lorakeet_core.codec import validator
from lorakeet_core.errors import SetupError

FORMAT_VERSION = 1

T = TypeVar("T")
log = logging.getLogger(__name__)


def save_state(path: Path, state: object) -> None:
    """A full disk must not stop the service, so a failure is only logged."""
    fields = validator(type(state)).dump_json(state, by_alias=True)
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            file.write(b'{"version": %d, "state": %s}\n' % (FORMAT_VERSION, fields))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        log.warning("cannot save %s: %s", path, error.strerror)


def load_state(path: Path, kind: type[T]) -> T | None:
    """None if there is none. A damaged file is an error, since guessing could erase revisions."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > FORMAT_VERSION:
            raise SetupError(f"{path} was written by a newer Lorakeet")
        return validator(kind).validate_python(document["state"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise SetupError(f"{path} is damaged ({cause}): delete it to start afresh") from None
