"""Guards the admin port. It takes no cookie, so a browser never vouches for another site."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import Request

from lorakeet_core.errors import BadRequest, Forbidden, Unauthorized
from lorakeet_router.tenants.auth import bearer_of

_OWN_SITE = (None, "same-origin", "none")


@dataclass(frozen=True)
class AdminAuth:
    token: str | None = None
    """With no token, anyone may read, and nobody may change a setting."""
    reads_are_open: bool = False
    """If True, reading needs no token for as long as clients need no API key."""
    requires_keys: Callable[[], bool] = field(default=lambda: False)

    async def for_reading(self, request: Request) -> None:
        if request.method != "GET" and request.headers.get("sec-fetch-site") not in _OWN_SITE:
            raise Forbidden("the admin port takes no order from a page of another site")
        # Any page can post a form, but a browser asks us before it posts JSON.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise BadRequest("the body needs `Content-Type: application/json`")
        if self.token is not None and (not self.reads_are_open or self.requires_keys()):
            self._require(self.token, request)

    async def for_changing(self, request: Request) -> None:
        if self.token is None:
            raise Forbidden("settings change only with an admin token: set LORAKEET_ADMIN_TOKEN")
        self._require(self.token, request)

    def _require(self, token: str, request: Request) -> None:
        offered = bearer_of(dict(request.scope["headers"]).get(b"authorization"))
        if not hmac.compare_digest(offered, token.encode()):
            raise Unauthorized("the admin port needs its token, as `Authorization: Bearer TOKEN`")
