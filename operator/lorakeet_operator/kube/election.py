"""Elects one leader with a Lease, and gives each leader a higher term than the last."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from lorakeet_core.errors import Unreachable
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import Api, ApiRefusal, ResourceKind

LEASES = ResourceKind("coordination.k8s.io", "v1", "leases")
TERM_ANNOTATION = "lorakeet.dev/term"
DURATION_SECONDS = 15
# A leader that cannot renew stops well before another may start.
RENEWAL_DEADLINE_SECONDS = 10.0
RENEW_SECONDS = 2.0
POLL_SECONDS = 1.0
CALL_SECONDS = 3.0

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self.contact: float | None = None
        """When the API server last answered."""
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._path = LEASES.path(namespace, name)
        self._held: Json | None = None
        self._renewed = 0.0
        self._outage = OutageLog(log, "the call for the Lease")

    async def acquire(self) -> int:
        """The new term. Expiry is timed by our own clock, so clocks need not agree."""
        seen = None
        seen_at = 0.0
        while True:
            try:
                lease = await self._api.get(self._path)
                self.contact = time.monotonic()
                self._outage.ends()
                spec = lease.get("spec", {}) if lease else {}
                if spec != seen:
                    seen = spec
                    seen_at = time.monotonic()
                # Under our own name, it is that of this pod's last process, which is dead.
                is_free = spec.get("holderIdentity") in (None, "", self._identity)
                if is_free or time.monotonic() - seen_at > DURATION_SECONDS:
                    return await self._take(lease)
            except Unreachable as error:
                if not _is_lost_race(error):
                    self._outage.begins(error)
            await asyncio.sleep(POLL_SECONDS)

    async def has_holder(self) -> bool:
        lease = await self._api.get(self._path)
        return bool(lease and lease.get("spec", {}).get("holderIdentity"))

    async def hold(self) -> str:
        """Until it is lost. Returns how."""
        while True:
            try:
                async with asyncio.timeout(
                    self._renewed + RENEWAL_DEADLINE_SECONDS - time.monotonic()
                ):
                    await self._renew()
            except TimeoutError:
                return f"the Lease was not renewed for {RENEWAL_DEADLINE_SECONDS:g} s"
            except Unreachable:
                self._held = None
                return "the Lease was taken or changed"

    async def release(self) -> None:
        """So that a standby need not wait for it to expire."""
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
                if _is_lost_race(error):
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
        method, path = ("PUT", self._path) if lease else ("POST", LEASES.path(self._namespace))
        await self._write(method, path, {"metadata": metadata, "spec": spec})
        return term

    async def _write(self, method: str, path: str, lease: Json, **changes: str) -> None:
        started = time.monotonic()
        body = lease | {"spec": lease["spec"] | {"renewTime": _now()} | changes}
        self._held = await self._api.call(method, path, body, seconds=CALL_SECONDS)
        self._renewed = self.contact = started


def _is_lost_race(error: Unreachable) -> bool:
    return isinstance(error, ApiRefusal) and error.status in (404, 409)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
