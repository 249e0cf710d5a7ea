"""Kubernetes Events. They come from comparing two stored statuses, so a new leader repeats none."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from lorakeet_core.errors import Unreachable
from lorakeet_core.protocol.adapter import SUSPENDED
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import API_VERSION, EVENTS, Api
from lorakeet_operator.kube.status import MAX_MESSAGE, AdapterObject, timestamp
from lorakeet_operator.kube.status_schema import StatusFields
from lorakeet_operator.planner.status import PENDING, PIN_SHORTFALLS

# Beyond this many, Events are dropped. The status says the same.
MAX_WAITING = 2000

log = logging.getLogger(__name__)


def transitions(old: StatusFields, new: StatusFields) -> Iterator[tuple[str, str, str]]:
    """Yield the type, reason and message of each Event that a change of status calls for."""
    ready = new.condition("Ready")
    pinned = new.condition("Pinned")
    was_ready = old.condition("Ready")
    was_pinned = old.condition("Pinned")
    assert ready and pinned
    if new.is_suspended and not old.is_suspended:
        yield "Normal", SUSPENDED, "its requests get a 403"
    elif old.is_suspended and not new.is_suspended:
        yield "Normal", "Resumed", "it is no longer suspended"
    is_new_reason = not was_ready or was_ready.reason != ready.reason
    if ready.status == "True":
        if is_new_reason and ready.message:
            yield "Warning", ready.reason, ready.message
    elif ready.reason not in (*PENDING, SUSPENDED) and (
        is_new_reason or old.observed_generation != new.observed_generation
    ):
        yield "Warning", "Refused", f"{ready.reason}: {ready.message}"
    if old.revision and new.revision not in (None, old.revision):
        yield "Normal", "NewRevision", f"{new.short_revision} replaces {old.short_revision}"
    if new.canary and (not old.canary or old.canary.revision != new.canary.revision):
        yield "Normal", "NewCanary", f"{short_digest(new.canary.revision)} is the canary"
    if not was_pinned or was_pinned.reason != pinned.reason:
        if pinned.status == "True":
            yield "Normal", "Pinned", f"pinned on {', '.join(new.pinned_agents)}"
        elif pinned.reason == "Outranked" and old.pinned_replicas:
            yield "Warning", "Preempted", pinned.message
        elif pinned.reason in PIN_SHORTFALLS:
            yield "Warning", "NotPinned", pinned.message


class EventRecorder:
    """Posts Events in the background. One that fails is logged and not tried again."""

    def __init__(self, api: Api, identity: str) -> None:
        self._api = api
        self._identity = identity
        self._waiting: asyncio.Queue[Json] = asyncio.Queue(MAX_WAITING)

    def record(self, before: AdapterObject, after: AdapterObject) -> None:
        for kind, reason, message in transitions(before.status, after.status):
            log.info("%s/%s: %s: %s", after.namespace, after.name, reason, message)
            with suppress(asyncio.QueueFull):
                self._waiting.put_nowait(self._event(after, kind, reason, message))

    async def run(self) -> None:
        while True:
            event = await self._waiting.get()
            try:
                await self._api.call("POST", EVENTS.path(event["metadata"]["namespace"]), event)
            except Unreachable as error:
                log.warning("an Event was not posted: %s", error)

    def _event(self, adapter: AdapterObject, kind: str, reason: str, message: str) -> Json:
        now = timestamp()
        return {
            "metadata": {"namespace": adapter.namespace, "generateName": "adapter-"},
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": "Adapter",
                "namespace": adapter.namespace,
                "name": adapter.name,
                "uid": adapter.desired.uid,
            },
            "type": kind,
            "reason": reason,
            "message": message[:MAX_MESSAGE],
            "source": {"component": "lorakeet-operator"},
            "reportingInstance": self._identity,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
