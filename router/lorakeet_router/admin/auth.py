"""Guards the admin port. It takes no cookie, so a browser never vouches for another site.

A route is for the admin alone, unless it is marked with `readers_may_call` or `tenants_may_call`.
"""

import hmac
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from fastapi import Depends, Request

from lorakeet_core.errors import BadRequest, Forbidden, RateLimited, SetupError, Unauthorized
from lorakeet_core.protocol.catalog import Access
from lorakeet_router.tenants.auth import bearer_of, key_of

Role = Literal["admin", "reader", "tenant", "anonymous"]
"""The anonymous have no token, and are let in only while the port is open."""

Endpoint = TypeVar("Endpoint")

# A page of the dashboard makes only a few at once.
MAX_TENANT_READS = 16

_OWN_SITE = (None, "same-origin", "none")
_NEEDS_TOKEN = "the admin port needs its token, as `Authorization: Bearer TOKEN`"
_REFUSALS = {
    "reader": "this needs the admin token, and the read-only token was given",
    "tenant": "an API key opens only its own tenant's adapters and requests",
}


@dataclass(frozen=True)
class Viewer:
    role: Role
    tenant: str | None = None
    """If this is set, a reply must hold nothing of any other tenant."""


def readers_may_call(endpoint: Endpoint) -> Endpoint:
    """Open a route that changes nothing to those who may see every tenant."""
    vars(endpoint)["roles"] = ("reader", "anonymous")
    return endpoint


def tenants_may_call(endpoint: Endpoint) -> Endpoint:
    """Open a route to tenants as well as readers. It must narrow its reply to the `Viewer`."""
    vars(endpoint)["roles"] = ("reader", "anonymous", "tenant")
    return endpoint


async def _admitted(request: Request) -> Viewer:
    viewer: Viewer = request.state.viewer
    return viewer


Admitted = Annotated[Viewer, Depends(_admitted)]
"""A route's parameter of this type is the viewer that `AdminAuth.admit` let in."""


@dataclass(frozen=True)
class AdminAuth:
    token: str | None = None
    """With no token, anyone may read, and nobody may change anything."""
    reads_are_open: bool = False
    """If True, reading needs no token for as long as clients need no API key."""
    read_token: str | None = None
    access: Callable[[], Access] = Access
    """Returns the API keys as they are now, so that a revoked one stops working at once."""

    def __post_init__(self) -> None:
        if self.read_token is not None and self.token in (None, self.read_token):
            raise SetupError(
                "LORAKEET_READ_TOKEN needs a LORAKEET_ADMIN_TOKEN that differs from it"
            )

    async def admit(self, request: Request) -> None:
        """Let a request through to its route if the route is marked for the caller's role."""
        if (roles := getattr(request.scope["endpoint"], "roles", None)) is None:
            request.state.viewer = await self.for_changing(request)
            return
        viewer = self.identify(request)
        if viewer.role not in ("admin", *roles):
            raise Forbidden(_REFUSALS[viewer.role])
        request.state.viewer = viewer

    async def for_changing(self, request: Request) -> Viewer:
        viewer = self.identify(request)
        if self.token is None:
            raise Forbidden("this needs an admin token: set LORAKEET_ADMIN_TOKEN on the router")
        if viewer.role == "anonymous":
            raise Unauthorized(_NEEDS_TOKEN)
        if viewer.role != "admin":
            raise Forbidden(_REFUSALS[viewer.role])
        return viewer

    def identify(self, request: Request) -> Viewer:
        _require_own_site(request)
        offered = bearer_of(dict(request.scope["headers"]).get(b"authorization"))
        if _is_token(offered, self.token):
            return Viewer("admin")
        if _is_token(offered, self.read_token):
            return Viewer("reader")
        access = self.access()
        if access.requires_keys and (key := key_of(access, offered)):
            return Viewer("tenant", key.tenant)
        if self.token is None or (self.reads_are_open and not access.requires_keys):
            return Viewer("anonymous")
        if access.requires_keys:
            raise Unauthorized(f"{_NEEDS_TOKEN}, or an API key that has not been revoked")
        raise Unauthorized(_NEEDS_TOKEN)


class TenantReads:
    """Limits the reads that each tenant has under way.

    A read goes through every tenant's records on every router, and takes a turn of the event loop
    between any two tokens. So very many at once would stall all the replies.
    """

    def __init__(self) -> None:
        self._under_way: Counter[str] = Counter()

    async def count(self, viewer: Admitted) -> AsyncIterator[None]:
        if (tenant := viewer.tenant) is None:
            yield
            return
        if self._under_way[tenant] >= MAX_TENANT_READS:
            raise RateLimited(f"tenant {tenant} already has {MAX_TENANT_READS} reads under way")
        self._under_way[tenant] += 1
        try:
            yield
        finally:
            self._under_way[tenant] -= 1
            if not self._under_way[tenant]:
                del self._under_way[tenant]


def _is_token(offered: bytes, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(offered, token.encode())


def _require_own_site(request: Request) -> None:
    if request.method != "GET" and request.headers.get("sec-fetch-site") not in _OWN_SITE:
        raise Forbidden("the admin port takes no order from a page of another site")
    # Any page can post a form, but a browser asks us before it posts JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and media_type != "application/json":
        raise BadRequest("the body needs `Content-Type: application/json`")
