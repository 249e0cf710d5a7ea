"""A chat by way of the admin port, which is all that the dashboard's page can reach."""

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import Unauthorized
from lorakeet_router.admin.guard import Guard

KEY_HEADER = b"x-lorakeet-api-key"


class _AdminTokenNeeded(Unauthorized):
    """Here the page must know which of two credentials to ask for."""

    code = "admin_token_needed"


class Playground:
    def __init__(self, generation: ASGIApp, guard: Guard) -> None:
        self._generation, self._guard = generation, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._guard.for_reading(Request(scope))
        except Unauthorized as error:
            raise _AdminTokenNeeded(str(error)) from None
        # Prometheus has the admin token too, so that gives no right to call a tenant's adapter.
        headers = dict(scope["headers"])
        headers[b"authorization"] = b"Bearer " + headers.pop(KEY_HEADER, b"")
        chat = {**scope, "path": "/v1/chat/completions", "headers": list(headers.items())}
        await self._generation(chat, receive, send)
