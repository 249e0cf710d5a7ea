"""Serves chats on the admin port, which is all that the dashboard's page can reach."""

from dataclasses import dataclass

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import Forbidden, Unauthorized
from lorakeet_core.types import Json
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.fleet.directory import Directory
from lorakeet_router.http.large_json import EncodedArray
from lorakeet_router.tenants.auth import identify

KEY_HEADER = b"x-lorakeet-api-key"


class _AdminTokenNeeded(Unauthorized):
    """Tells the page that its own token was refused, and not the playground's API key."""

    code = "admin_token_needed"


@dataclass
class Playground:
    generation: ASGIApp
    guard: AdminAuth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = self._client_headers(Request(scope))
        chat = {**scope, "path": "/v1/chat/completions", "headers": list(headers.items())}
        await self.generation(chat, receive, send)

    async def models(self, request: Request, directory: Directory) -> Json:
        """List, by their full names, the models that a chat with the same headers may call."""
        caller = identify(directory.catalog.access, self._client_headers(request))
        names = EncodedArray()
        async for cards in directory.models(caller):
            names.extend([card.name for card in cards if card.name == card.root])
        return {"tenant": caller.tenant, "models": names}

    def _client_headers(self, request: Request) -> dict[bytes, bytes]:
        """Return the headers that a client would have sent to the client port."""
        try:
            viewer = self.guard.identify(request)
        except Unauthorized as error:
            raise _AdminTokenNeeded(str(error)) from None
        if viewer.role == "reader":
            raise Forbidden("the read-only token runs no chats")
        headers = dict(request.scope["headers"])
        key = headers.pop(KEY_HEADER, b"")
        # A tenant chats as itself. The admin token gives no right to call a tenant's adapter.
        if viewer.tenant is None:
            headers[b"authorization"] = b"Bearer " + key
        return headers
