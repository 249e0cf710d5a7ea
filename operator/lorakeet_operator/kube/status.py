"""Between Adapter objects and the planner's wishes, records and statuses."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pydantic import ValidationError

from lorakeet_core.errors import Failure
from lorakeet_core.names import adapter_name
from lorakeet_core.protocol.adapter import (
    GROUP,
    VERSION,
    AdapterSpec,
    AdapterStatus,
    Condition,
    PastRevision,
)
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.types import Json
from lorakeet_core.validation import explain
from lorakeet_operator.kube.client import ResourceKind
from lorakeet_operator.kube.status_schema import (
    CanaryFields,
    CandidateFields,
    ConditionFields,
    FirstReadFields,
    HistoryFields,
    NamedByFields,
    RecallFields,
    RefusalFields,
    SourceFields,
    StatusFields,
    WantedByFields,
)
from lorakeet_operator.planner.history import as_past
from lorakeet_operator.planner.model import (
    DesiredAdapter,
    Origin,
    Placement,
    Record,
    Revision,
    Rollout,
    Track,
)
from lorakeet_operator.planner.rollout import order_id

ADAPTERS = ResourceKind(GROUP, VERSION, "adapters")
API_VERSION = f"{GROUP}/{VERSION}"
MAX_MESSAGE = 1000


@dataclass(frozen=True, slots=True)
class AdapterObject:
    namespace: str
    name: str
    resource_version: str
    wish: DesiredAdapter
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
    wish = DesiredAdapter(spec, problem, "", metadata["uid"], metadata["generation"], created)
    return AdapterObject(
        metadata["namespace"], metadata["name"], metadata["resourceVersion"], wish, status
    )


def restore_record(adapter: AdapterObject) -> Record:
    """What the last leader knew. The planner fills in the spec."""
    status = adapter.status
    wish = adapter.wish
    serving = None
    placements = {}
    if status.revision and status.source:
        serving = _revision(status.revision, status.source)
        placements[status.source.pool] = Placement(
            tuple(status.agents), tuple(status.pinned_agents), outranked_by=status.outranked_by
        )
    order = order_id(adapter_name(adapter.namespace, adapter.name), wish.generation or 0, wish.uid)
    tried = status.canary
    canary = Track(
        _revision(tried.revision, tried.source) if tried else None,
        _rollout(
            tried.candidate if tried else status.canary_candidate, f"restored@{wish.uid}@canary"
        )
        or _reading(status.canary_first_read, f"{order}@canary"),
    )
    return Record(
        created=wish.created or 0.0,
        ready_generation=status.observed_generation if status.holds("Ready") else 0,
        serving=serving,
        rollout=_rollout(status.candidate, f"restored@{wish.uid}")
        or _recalling(status.recall, wish)
        or _reading(status.first_read, order),
        placements=placements,
        uid=wish.uid,
        canary=canary,
        canary_percent=tried.percent if tried else 0,
        history=tuple(
            PastRevision(past.digest, past.uri, past.version, past.secret, past.time.timestamp())
            for past in status.history
        ),
    )


def with_last_switch(record: Record, published: CatalogEntry | None) -> Record:
    """A leader may die after a switch, while the status still calls that revision a candidate."""
    if published is None:
        return record
    stable = record.candidate
    if stable and _is_named(stable, published.pool, published.status.revision):
        record = record.with_stable(Track(replace(stable, tokenizer=published.tokenizer)))
    canary = record.canary.candidate
    if canary and (tried := published.canary) and _is_named(canary, tried.pool, tried.revision):
        track = Track(replace(canary, tokenizer=tried.tokenizer))
        record = replace(record, canary=track, canary_percent=tried.percent)
    return record


def _is_named(revision: Revision, pool: str, digest: str | None) -> bool:
    return (revision.origin.pool, revision.digest) == (pool, digest)


def status_fields(record: Record, status: AdapterStatus, old: StatusFields) -> StatusFields:
    serving = record.serving
    return StatusFields(
        observed_generation=status.observed_generation,
        revision=serving.digest if serving else None,
        short_revision=short_digest(serving.digest) if serving else None,
        source=_source(serving) if serving else None,
        candidate=_candidate(record.stable),
        first_read=_first_read(record.stable),
        recall=_recall(record.stable),
        canary=_canary(record),
        canary_candidate=None if record.canary.serving else _candidate(record.canary),
        canary_first_read=_first_read(record.canary),
        history=[
            HistoryFields(**vars(past) | {"time": datetime.fromtimestamp(past.time, UTC)}, copies=n)
            for past, n in zip(record.history, status.history_copies, strict=True)
        ],
        priority=status.priority,
        agents=sorted(status.agents),
        replicas=min(len(status.agents), record.spec.replicas if record.spec else 1),
        pinned_agents=sorted(status.pinned_agents),
        pinned_replicas=status.pinned_replicas,
        outranked_by=record.placement(serving).outranked_by if serving else None,
        conditions=[
            _condition(kind, condition, status.observed_generation, old.condition(kind))
            for kind, condition in status.conditions.items()
        ],
    )


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _condition(
    kind: str, condition: Condition, generation: int, old: ConditionFields | None
) -> ConditionFields:
    is_same = old is not None and old.status == str(condition.holds)
    return ConditionFields(
        type=kind,
        status="True" if condition.holds else "False",
        reason=condition.reason,
        message=condition.message[:MAX_MESSAGE],
        observed_generation=generation,
        last_transition_time=old.last_transition_time if old and is_same else timestamp(),
    )


def _candidate(track: Track) -> CandidateFields | None:
    if not track.candidate:
        return None
    return CandidateFields(revision=track.candidate.digest, source=_source(track.candidate))


def _first_read(track: Track) -> FirstReadFields | None:
    rollout = track.rollout
    if rollout is None or track.candidate or not (rollout.first_digest or rollout.is_final):
        return None
    refusal = rollout.refusal if rollout.is_final or rollout.revision else None
    return FirstReadFields(
        wanted_by=WantedByFields(**vars(rollout.origin)),
        digest=rollout.first_digest,
        refusal=_refusal(refusal),
    )


def _reading(stored: FirstReadFields | None, order: str) -> Rollout | None:
    if stored is None:
        return None
    return Rollout(
        Origin(**vars(stored.wanted_by)),
        order,
        refusal=_failure(stored.refusal),
        first_digest=stored.digest,
        is_final=stored.refusal is not None,
    )


def _refusal(failure: Failure | None) -> RefusalFields | None:
    return RefusalFields(reason=failure.code, message=failure.message) if failure else None


def _failure(refusal: RefusalFields | None) -> Failure | None:
    return Failure(refusal.reason, refusal.message) if refusal else None


def _recall(track: Track) -> RecallFields | None:
    """Once a promoted canary has ended, nothing else says which files it had."""
    if not (track.rollout and (past := track.rollout.recall)) or _candidate(track):
        return None
    return RecallFields(
        digest=past.digest,
        uri=past.uri,
        version=past.version,
        secret=past.secret,
        wanted_by=WantedByFields(**vars(track.rollout.origin)),
    )


def _recalling(stored: RecallFields | None, wish: DesiredAdapter) -> Rollout | None:
    if stored is None:
        return None
    past = PastRevision(stored.digest, stored.uri, stored.version, stored.secret)
    order = f"restored@{wish.uid}@{wish.generation}"
    return Rollout(Origin(**vars(stored.wanted_by)), order, recall=past)


def _canary(record: Record) -> CanaryFields | None:
    if (tried := record.canary.serving) is None:
        return None
    return CanaryFields(
        revision=tried.digest,
        source=_source(tried),
        percent=record.canary_percent,
        candidate=_candidate(record.canary),
    )


def _rollout(stored: CandidateFields | None, order: str) -> Rollout | None:
    if stored is None:
        return None
    revision = _revision(stored.revision, stored.source)
    # If it is refused after all, it is these files that are checked again.
    return Rollout(revision.wish, order, revision=revision, recall=as_past(revision))


def _source(revision: Revision) -> SourceFields:
    origin = revision.origin
    wish = revision.named_by
    return SourceFields(
        pool=origin.pool,
        uri=origin.uri,
        version=origin.version,
        secret=revision.secret,
        named_by=NamedByFields(uri=wish.uri, version=wish.version) if wish else None,
        own_tokenizer=revision.own_tokenizer,
        tokenizer_refusal=_refusal(revision.tokenizer_failure),
        tokenizer=revision.tokenizer,
        base_model=revision.base_model,
    )


def _revision(digest: str, source: SourceFields) -> Revision:
    wish = source.named_by
    return Revision(
        digest,
        Origin(source.pool, source.uri, source.version),
        source.own_tokenizer,
        _failure(source.tokenizer_refusal),
        source.base_model,
        source.tokenizer,
        Origin(source.pool, wish.uri, wish.version, digest) if wish else None,
        source.secret,
    )
