"""What a tenant may see on the admin port: its own adapters, and the requests made with its keys.

Each reply is cut down to the fields that are listed here, so a new field is hidden from tenants
until someone has decided that it tells nothing of the others.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorakeet_core.names import BASE_MODEL_PREFIX, namespace_of
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.quantities import format_seconds
from lorakeet_core.types import Json

Fields = Mapping[str, "Fields | None"]
"""Maps each field that is kept to the fields kept within it, or to None if it is kept whole."""


def _fields(names: str, **within: Fields) -> Fields:
    return {**dict.fromkeys(names.split()), **within}


ADAPTER = _fields(
    "name pool priority revision ready reason message pin pinnedReplicas deviceBytes activated "
    "pinReason agents aliases sharedWith missingRouters",
    canary=_fields("revision percent"),
    history=_fields("digest uri version time copies"),
    conditions=_fields("type status reason message"),
    # `inUse` would tell when another tenant calls an adapter that is shared with it.
    holdings=_fields("agent side level pinned failure"),
    traffic=_fields("since stable canary"),
)
# The counts within these two, and an adapter's `traffic`, are made from the tenant's requests only.
TRAFFIC = _fields("now step points total missingRouters")
USAGE = _fields("now since completeSince adapters missingRouters")
# Predictions and candidates are left out, since they are made from everyone's load.
_SUMMARY = _fields(
    "id time router tenant model pool side revision agent outcome promptTokens cachedTokens "
    "outputTokens firstTokenSeconds seconds clientRequestId lastAgent"
)
REQUESTS = _fields("hasMore missingRouters", requests=_SUMMARY)
_EXPLANATION = {**_SUMMARY, **_fields("error deviceSeconds traceId")}
_ACTUAL = _fields("router retries network restore prefill firstToken hitTokens hitsByTier")

# The messages of the other reasons for `Pinned` may name a rival, or give its priority.
_OWN_PIN_REASONS = {
    "Pinned",
    "NotRequested",
    "Suspended",
    "NoAgents",
    "NoRevision",
    "Pinning",
    "PinFailed",
    "TooLargeToPin",
    "NamespaceCap",
    "TooFewAgents",
    "PinsDisabled",
}
_CAUSES = {
    "router": "the router, which reads and tokenises it, and waits if no agent is up",
    "retries": "agents that failed it",
    "network": "the way between router and agent",
    "wait": "waiting on its agent",
    "adapterLoad": "loading its adapter",
    "restore": "restoring its prefix",
    "prefill": "the prefill of what no cache gave",
}


def keep(value: Any, fields: Fields | None) -> Any:
    """Return an object, or each object of a list, with only these fields."""
    if fields is None or value is None:
        return value
    if isinstance(value, list):
        return [keep(item, fields) for item in value]
    return {name: keep(value[name], within) for name, within in fields.items() if name in value}


def without_rivals(entry: CatalogEntry) -> CatalogEntry:
    pin = entry.status.pinned
    if pin.reason in _OWN_PIN_REASONS:
        return entry
    pin = replace(pin, message="the pool cannot pin all its replicas now")
    return replace(entry, status=replace(entry.status, pinned=pin))


def explanation(whole: Json) -> Json:
    """Cut a request's explanation down to what was measured of that request itself."""
    told: Json = keep(whole, _EXPLANATION)
    model = told["model"] or BASE_MODEL_PREFIX
    is_lent = not model.startswith(BASE_MODEL_PREFIX) and namespace_of(model) != told["tenant"]
    # An agent's error about an adapter may name its source, which only its owner may know.
    if is_lent and told["error"]:
        told["error"] = "the adapter is another tenant's, so only the client was told why"
    told["actual"] = whole["actual"] and _actual(whole["actual"], is_lent=is_lent)
    return told | {"verdict": _verdict(told)}


def _actual(whole: Json, *, is_lent: bool) -> Json:
    """Add up as `wait` the terms that would tell who fills the batch, and who holds the slots."""
    told: Json = keep(whole, _ACTUAL)
    waits = ["queue", "slotWait"]
    if is_lent:
        waits.append("adapterLoad")
    else:
        told |= keep(whole, _fields("adapterLoad adapterLevel"))
    is_measured = whole["prefill"] is not None
    return told | {"wait": sum(whole[term] for term in waits) if is_measured else None}


def _verdict(request: Json) -> str:
    """Say how a request went, from nothing but the fields that its tenant is shown."""
    sentences = []
    if actual := request["actual"]:
        sentences.append(f"The first token took {format_seconds(actual['firstToken'])}.")
        if actual["prefill"] is not None:
            term = max(_CAUSES, key=lambda term: actual.get(term, 0))
            part = format_seconds(actual[term])
            sentences.append(f"The largest part, {part}, went to {_CAUSES[term]}.")
        if request["lastAgent"] != request["agent"]:
            sentences.append(f"{request['agent']} lost it, and {request['lastAgent']} took over.")
    lasted = format_seconds(request["seconds"])
    outcome = request["outcome"]
    endings = {
        "ok": f"It finished after {lasted}.",
        "running": f"It is still running, after {lasted}.",
        "aborted": f"Its client left after {lasted}.",
    }
    failed = f"It ended with {outcome} after {lasted}: {request['error']}."
    return " ".join([*sentences, endings.get(outcome, failed)])
