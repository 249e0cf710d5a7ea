"""Reads Adapter objects, and converts between a stored status and the planner's record.

A leader has only the statuses to start from. So `restore_record` must get back from what
`status_fields` writes all that the planner cannot learn again from the spec and the agents.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pydantic import ValidationError

from lorakeet_core.errors import Failure
from lorakeet_core.names import adapter_name
from lorakeet_core.protocol.adapter import AdapterSpec, AdapterStatus, Condition, PastRevision
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.types import Json
from lorakeet_core.validation import explain
from lorakeet_operator.kube.status_schema import (
    CandidateFields,
    FirstReadFields,
    RecallFields,
    RefusalFields,
    SourceFields,
    StatusFields,
)
from lorakeet_operator.planner.model import (
    DesiredAdapter,
    Origin,
    Placement,
    Record,
    Revision,
    Rollout,
    Track,
)
from lorakeet_operator.planner.rollout import resolve_request_id

MAX_MESSAGE = 1000


@dataclass(frozen=True, slots=True)
class AdapterObject:
    """An Adapter as the API server stores it."""

    namespace: str
    name: str
    resource_version: str
    desired: DesiredAdapter
    status: StatusFields


def parse_adapter(body: Json) -> AdapterObject:
    metadata = body["metadata"]
    spec = None
    problem = ""
    try:
        spec = AdapterSpec.model_validate(body.get("spec"))
    except ValidationError as error:
        problem = f"spec: {explain(error)}"
    try:
        status = StatusFields.model_validate(body.get("status") or {})
    except ValidationError:
        status = StatusFields()
    created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
    desired = DesiredAdapter(spec, problem, "", metadata["uid"], metadata["generation"], created)
    return AdapterObject(
        metadata["namespace"], metadata["name"], metadata["resourceVersion"], desired, status
    )


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def status_fields(record: Record, status: AdapterStatus, old: StatusFields) -> StatusFields:
    """Return the status to store. The schema takes the fields that it has, and ignores the rest."""
    fields = vars(status) | _store_revision(record.serving) | _store_rollout(record.stable)
    fields["agents"] = sorted(status.agents)
    fields["pinned_agents"] = sorted(status.pinned_agents)
    fields["replicas"] = min(len(status.agents), record.spec.replicas if record.spec else 1)
    fields["activated"] = status.activated or None
    if record.serving:
        fields["extras_bytes"] = (record.serving.footprint or ONE_SLOT).extras_bytes or None
        fields["short_revision"] = short_digest(record.serving.digest)
        fields["outranked_by"] = record.placement(record.serving).outranked_by
    canary = _store_revision(record.canary.serving) | _store_rollout(record.canary)
    if record.canary.serving:
        fields["canary"] = canary | {"percent": record.canary_percent}
    else:
        fields["canary_candidate"] = canary.get("candidate")
    fields["canary_first_read"] = canary.get("first_read")
    fields["history"] = [
        vars(past) | {"time": datetime.fromtimestamp(past.time, UTC), "copies": copies}
        for past, copies in zip(record.history, status.history_copies, strict=True)
    ]
    fields["conditions"] = [
        _store_condition(kind, condition, status.observed_generation, old)
        for kind, condition in status.conditions.items()
    ]
    return StatusFields.model_validate(fields)


def _store_revision(revision: Revision | None) -> Json:
    if revision is None:
        return {"revision": None}
    source = vars(revision) | vars(revision.origin)
    source["tokenizer_refusal"] = revision.tokenizer_failure
    source["has_no_effect"] = revision.has_no_effect or None
    return {"revision": revision.digest, "source": source}


def _store_rollout(track: Track) -> Json:
    if track.candidate:
        return {"candidate": _store_revision(track.candidate)}
    fields: Json = {}
    rollout = track.rollout
    if rollout and (rollout.first_digest or rollout.is_final):
        refusal = rollout.refusal if rollout.is_final or rollout.revision else None
        first_read = {"digest": rollout.first_digest, "refusal": refusal}
        fields["first_read"] = first_read | {"wanted_by": rollout.origin}
    if rollout and rollout.recall:
        # Once a promoted canary has ended, nothing else says which files it had.
        fields["recall"] = vars(rollout.recall) | {"wanted_by": rollout.origin}
    return fields


def _store_condition(kind: str, condition: Condition, generation: int, old: StatusFields) -> Json:
    status = str(condition.holds)
    last = old.condition(kind)
    since = last.last_transition_time if last and last.status == status else timestamp()
    return {
        "type": kind,
        "status": status,
        "reason": condition.reason,
        "message": condition.message[:MAX_MESSAGE],
        "observed_generation": generation,
        "last_transition_time": since,
    }


def restore_record(adapter: AdapterObject) -> Record:
    """Return the record that the last leader stored in the status. The planner adds the spec."""
    status = adapter.status
    serving = None
    placements = {}
    if status.revision and status.source:
        serving = replace(
            _restore_revision(status.revision, status.source),
            footprint=_restore_footprint(status),
            is_activated=bool(status.activated),
        )
        placements[status.source.pool] = Placement(
            tuple(status.agents), tuple(status.pinned_agents), outranked_by=status.outranked_by
        )
    canary = status.canary
    canary_candidate = canary.candidate if canary else status.canary_candidate
    return Record(
        created=adapter.desired.created or 0.0,
        ready_generation=status.observed_generation if status.holds("Ready") else 0,
        serving=serving,
        rollout=_restore_rollout(adapter, "", status.candidate, status.first_read, status.recall),
        placements=placements,
        uid=adapter.desired.uid,
        canary=Track(
            _restore_revision(canary.revision, canary.source) if canary else None,
            _restore_rollout(adapter, "@canary", canary_candidate, status.canary_first_read),
        ),
        canary_percent=canary.percent if canary else 0,
        history=tuple(
            PastRevision(past.digest, past.uri, past.version, past.secret, past.time.timestamp())
            for past in status.history
        ),
        is_suspended=status.is_suspended,
    )


def _restore_revision(digest: str, source: SourceFields) -> Revision:
    named_by = source.named_by
    return Revision(
        digest,
        Origin(source.pool, source.uri, source.version),
        source.own_tokenizer,
        _restore_failure(source.tokenizer_refusal),
        source.base_model,
        source.tokenizer,
        Origin(source.pool, named_by.uri, named_by.version, digest) if named_by else None,
        source.secret,
        has_no_effect=bool(source.has_no_effect),
    )


def _restore_footprint(status: StatusFields) -> Footprint | None:
    if not status.device_bytes:
        return None
    extras = status.extras_bytes or 0
    return Footprint.of_adapter(status.device_bytes - extras, extras)


def _restore_rollout(
    adapter: AdapterObject,
    id_suffix: str,
    candidate: CandidateFields | None,
    first_read: FirstReadFields | None,
    recall: RecallFields | None = None,
) -> Rollout | None:
    uid = adapter.desired.uid
    generation = adapter.desired.generation or 0
    if candidate:
        revision = _restore_revision(candidate.revision, candidate.source)
        request_id = f"restored@{uid}{id_suffix}"
        # If the candidate is refused after all, `recall` has these same files checked again.
        return Rollout(revision.requested, request_id, revision=revision, recall=revision.as_past())
    if recall:
        past = PastRevision(recall.digest, recall.uri, recall.version, recall.secret)
        return Rollout(
            Origin(**vars(recall.wanted_by)), f"restored@{uid}@{generation}", recall=past
        )
    if first_read:
        name = adapter_name(adapter.namespace, adapter.name)
        return Rollout(
            Origin(**vars(first_read.wanted_by)),
            resolve_request_id(name, generation, uid) + id_suffix,
            refusal=_restore_failure(first_read.refusal),
            first_digest=first_read.digest,
            is_final=first_read.refusal is not None,
        )
    return None


def _restore_failure(refusal: RefusalFields | None) -> Failure | None:
    return Failure(refusal.reason, refusal.message) if refusal else None


def with_last_switch(record: Record, published: CatalogEntry | None) -> Record:
    """Promote each candidate that the last leader had switched to, but died before storing."""
    if published is None:
        return record
    stable = record.candidate
    if stable and stable.matches(published.pool, published.status.revision):
        record = record.with_stable(Track(replace(stable, tokenizer=published.tokenizer)))
    canary = record.canary.candidate
    entry = published.canary
    if canary and entry and canary.matches(entry.pool, entry.revision):
        track = Track(replace(canary, tokenizer=entry.tokenizer))
        record = replace(record, canary=track, canary_percent=entry.percent)
    return record
