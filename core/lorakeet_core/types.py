"""Type aliases that every package uses."""

from typing import Any

Json = dict[str, Any]
