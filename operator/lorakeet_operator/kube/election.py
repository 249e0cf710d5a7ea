"""Elects one leader with a Lease, and gives each leader a higher term than the last."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from lorakeet_core.errors import Unreachable
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import LEASES, Api, has_status

TERM_ANNOTATION = "lorakeet.dev/term"
DURATION_SECONDS = 15
# A leader that cannot renew stops well before another may start.
RENEWAL_DEADLINE_SECONDS = 10.0
RENEW_SECONDS = 2.0
POLL_SECONDS = 1.0
CALL_SECONDS = 3.0
# These answers mean that another operator has changed the Lease first.
_LOST_RACE = (404, 409)

log = logging.getLogger(__name__)


class Lease:
    """One operator's side of the election. The Lease keeps the term in an annotation."""

    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self.last_contact: float | None = None
        """When the API server last answered."""
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._path = LEASES.path(namespace, name)
        self._held: Json | None = None
        self._renewed_at = 0.0
        self._outage = OutageLog(log, "the call for the Lease")

    async def acquire(self) -> int:
        """Wait until the Lease is free or has expired, take it, and return the new term."""
        seen = None
        seen_at = 0.0
        while True:
            try:
                lease = await self._api.get(self._path)
                self.last_contact = time.monotonic()
                self._outage.ends()
                spec = lease.get("spec", {}) if lease else {}
                # Expiry is timed by our own clock, so the clocks of nodes need not agree.
                if spec != seen:
                    seen = spec
                    seen_at = time.monotonic()
                # A Lease in our own name was held by this pod's last process, which is dead.
                is_free = spec.get("holderIdentity") in (None, "", self._identity)
                if is_free or time.monotonic() - seen_at > DURATION_SECONDS:
                    return await self._take(lease)
            except Unreachable as error:
                if not has_status(error, *_LOST_RACE):
                    self._outage.begins(error)
            await asyncio.sleep(POLL_SECONDS)

    async def has_holder(self) -> bool:
        lease = await self._api.get(self._path)
        return bool(lease and lease.get("spec", {}).get("holderIdentity"))

    async def hold(self) -> str:
        """Renew the Lease until it is lost, and return a message that says how."""
        while True:
            deadline = self._renewed_at + RENEWAL_DEADLINE_SECONDS
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._renew()
            except TimeoutError:
                return f"the Lease was not renewed for {RENEWAL_DEADLINE_SECONDS:g} s"
            except Unreachable:
                self._held = None
                return "the Lease was taken or changed"

    async def release(self) -> None:
        """Give the Lease up, so that a standby need not wait for it to expire."""
        if self._held:
            with suppress(Unreachable):
                await self._write("PUT", self._path, self._held, holderIdentity="")

    async def _renew(self) -> None:
        assert self._held
        await asyncio.sleep(RENEW_SECONDS)
        while True:
            try:
                await self._write("PUT", self._path, self._held)
            except Unreachable as error:
                if has_status(error, *_LOST_RACE):
                    raise
                self._outage.begins(error)
                await asyncio.sleep(POLL_SECONDS)
            else:
                return self._outage.ends()

    async def _take(self, lease: Json | None) -> int:
        metadata: Json = lease["metadata"] if lease else {"name": self._name}
        annotations = metadata.get("annotations", {})
        last = annotations.get(TERM_ANNOTATION, "")
        # The clock keeps terms rising even if the Lease is lost while the agents' disks are not.
        term = max(int(last) + 1 if last.isdecimal() else 0, time.time_ns() // 1_000_000)
        metadata = metadata | {"annotations": annotations | {TERM_ANNOTATION: str(term)}}
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION_SECONDS,
            "acquireTime": _now(),
        }
        path = self._path if lease else LEASES.path(self._namespace)
        await self._write("PUT" if lease else "POST", path, {"metadata": metadata, "spec": spec})
        return term

    async def _write(self, method: str, path: str, lease: Json, **changes: str) -> None:
        started = time.monotonic()
        body = lease | {"spec": lease["spec"] | {"renewTime": _now()} | changes}
        self._held = await self._api.call(method, path, body, seconds=CALL_SECONDS)
        self._renewed_at = started
        self.last_contact = started


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
