"""Remembers when the hub's rate limit resets, so that no source asks it again before then."""

import re
import time

from lorakeet_core.errors import SourceFault

# The hub's window is five minutes, so a far longer wait is a mistake.
MAX_WAIT_SECONDS = 3600.0
# In `"api";r=0;t=55`, no request remains, and the window resets in 55 s.
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,6})")


class RateLimits:
    """The hub counts each token apart, and so does this: no tenant waits for another's limit."""

    def __init__(self) -> None:
        self._resets: dict[str | None, float] = {}

    def note(self, authorization: str | None, header: str) -> None:
        """Take in the RateLimit header of a 429."""
        if used_up := _USED_UP.search(header):
            now = time.monotonic()
            self._resets = {key: at for key, at in self._resets.items() if at > now}
            # The header's seconds are rounded down.
            self._resets[authorization] = now + min(int(used_up[1]) + 1, MAX_WAIT_SECONDS)

    def refuse_if_used_up(self, authorization: str | None, label: str) -> None:
        if (seconds := self._resets.get(authorization, 0) - time.monotonic()) > 0:
            remedy = "" if authorization else ". A token has a higher limit"
            message = f"{label} must wait until the hub's rate limit resets (429){remedy}"
            raise SourceFault("SourceUnavailable", message, seconds)
