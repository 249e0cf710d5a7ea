"""Whether a request goes to an adapter's canary or to its stable revision."""

from collections.abc import Iterable

from lorakeet_core.digests import hash_fields
from lorakeet_core.errors import BadRequest, quoted

HEADER = "x-lorakeet-side"
STABLE, CANARY = "stable", "canary"


def parse_side(value: bytes | None) -> str | None:
    header = (value or b"").decode("latin-1")
    if (side := header.strip().lower()) not in ("", STABLE, CANARY):
        raise BadRequest(f"the header {HEADER} is {CANARY} or {STABLE}, not {quoted(header)}")
    return side or None


def side_of(adapter: str, tenant: str, opening: Iterable[tuple[str, str]], percent: int) -> str:
    """Every router agrees, and a higher percent takes no conversation from the canary."""
    fields = (("adapter", adapter), ("tenant", tenant), *opening)
    mark = hash_fields((label, text.encode()) for label, text in fields)
    return CANARY if int.from_bytes(mark[:8]) % 100 < percent else STABLE
