"""The routes that begin a purge and report on it. The operator does both."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from lorakeet_core.errors import BadRequest, Unavailable
from lorakeet_core.names import check_label
from lorakeet_core.protocol.purges import NOT_HEARD, Confirmation, PurgeReport, PurgeRequest, Purges
from lorakeet_core.types import Json

PATH = "/admin/purges/{namespace:path}"
# This is less than the command waits for an answer.
OPERATOR_SECONDS = 8.0

PurgeOperator = Callable[[PurgeRequest], Awaitable[PurgeReport]]


@dataclass(frozen=True)
class PurgeRoutes:
    router: str
    operator: PurgeOperator
    done_here: Callable[[], Purges]

    def add_to(self, app: FastAPI) -> None:
        """Add the routes. Neither is marked for another role, so both need the admin token."""

        @app.post(PATH)
        async def begin_purge(namespace: str) -> Response:
            return await self._answer(PurgeRequest(namespace, begins=True))

        @app.get(PATH)
        async def get_purge(namespace: str) -> Response:
            return await self._answer(PurgeRequest(namespace))

    async def _answer(self, request: PurgeRequest) -> Response:
        try:
            check_label(request.namespace)
        except ValueError as error:
            raise BadRequest(f"the namespace {error}") from None
        try:
            async with asyncio.timeout(OPERATOR_SECONDS):
                report = await self.operator(request)
        except (Unavailable, TimeoutError) as error:
            cause = str(error) or "it does not answer"
            raise Unavailable(f"a purge needs the operator, so try again: {cause}") from None
        return JSONResponse(self._describe(report), headers={"cache-control": "no-store"})

    def _describe(self, report: PurgeReport) -> Json:
        # Under `lorakeet up`, the operator has no receipt of this router's.
        is_done = self.done_here().ids.get(report.namespace) == report.id
        own = Confirmation("router", self.router, is_done, "" if is_done else NOT_HEARD)
        others = (each for each in report.parties if (each.kind, each.name) != (own.kind, own.name))
        parties = sorted([own, *others], key=lambda each: (each.kind, each.name))
        return {
            "namespace": report.namespace,
            "id": report.id,
            "time": report.time,
            "known": report.is_known,
            "automatic": report.is_automatic,
            "keptAdapters": report.kept_adapters,
            "requiresKeys": report.requires_keys,
            "confirmed": all(each.is_confirmed for each in parties),
            "parties": list(map(_describe_party, parties)),
        }


def _describe_party(party: Confirmation) -> Json:
    return {
        "kind": party.kind,
        "name": party.name,
        "confirmed": party.is_confirmed,
        "message": party.message,
    }
