"""JSON files that users bring."""

import json
from pathlib import Path
from typing import Any

from lorakeet_core.quantities import format_size

MAX_CONFIG_BYTES = 16 * 1024**2


def read_json_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """In any Unicode encoding, with or without a BOM. Raises ValueError, naming the file."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"{path.name} is larger than {format_size(limit)}")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} should hold a JSON object")
    return content
