"""From a changed source to a switch of revision. The old one serves until the new one can."""

import zlib
from dataclasses import replace

from lorakeet_core.adapter import AdapterSpec
from lorakeet_core.errors import Failure
from lorakeet_operator.planner.model import (
    Agents,
    Origin,
    Record,
    Revision,
    Rollout,
    Wish,
    revision_id,
)
from lorakeet_operator.planner.rules import Rules


def take_wish(name: str, wish: Wish, record: Record | None, now: float) -> Record:
    """Start a rollout if the source has changed, or drop one if it has changed back."""
    if record is None or record.uid != wish.uid:
        record = Record(created=wish.created or now, file=wish.file, uid=wish.uid)
    if wish.file != record.file:
        record = replace(record, file=wish.file)
    if wish.spec is None:
        return record
    is_same = wish.spec is record.spec or wish.spec == record.spec
    if is_same and wish.generation in (None, record.generation):
        return record
    generation = wish.generation or record.generation + 1
    origin, rollout = Origin.of(wish.spec), record.rollout
    if record.serving and record.serving.origin == origin:
        rollout = None
    elif not rollout or rollout.origin != origin:
        # The last part tells this order from one for a deleted adapter of the same name.
        rollout = Rollout(origin, order=f"{name}@{generation}@{wish.uid or repr(now)}")
    return replace(record, spec=wish.spec, generation=generation, rollout=rollout)


def follow_resolution(name: str, record: Record, agents: Agents, rules: Rules) -> Record:
    """Have one agent read the source, and note what it found."""
    rollout = record.rollout
    if rollout is None or record.spec is None:
        return record
    if record.candidate is None and agents:
        resolver = rollout.resolver
        if resolver is None or resolver not in agents:
            resolver = list(agents)[zlib.crc32(name.encode()) % len(agents)]
            rollout = replace(rollout, resolver=resolver)
        found = agents[resolver].resolutions.get(rollout.order)
        if found and found.digest:
            failure = found.tokenizer_failure
            if found.own_tokenizer and not agents[resolver].info.serves_own_tokenizers:
                failure = Failure("OwnTokenizer", "its own tokenizer needs agents of this release")
            revision = Revision(
                found.digest, rollout.origin, found.own_tokenizer, failure, found.base_model
            )
            rollout = Rollout(rollout.origin, rollout.order, resolver, revision)
        elif found and (rollout.revision or rollout.refusal != found.failure):
            rollout = replace(rollout, revision=None, refusal=found.failure)
    if rollout.revision:
        refusal = rules.bar_revision(rollout.revision) or tokenizer_refusal(
            rollout.revision, record.spec
        )
        rollout = rollout if refusal == rollout.refusal else replace(rollout, refusal=refusal)
    return record if rollout is record.rollout else replace(record, rollout=rollout)


def halt_rollout(record: Record) -> Record:
    """Back to its start, where it stays for as long as the source may not be read."""
    if (rollout := record.rollout) is None:
        return record
    return replace(record, rollout=Rollout(rollout.origin, rollout.order))


def switch_if_placed(name: str, record: Record, agents: Agents) -> Record:
    """Switch once each holder has had its try, and each pin has the revision loaded."""
    if (candidate := record.candidate) is None:
        return record
    placement = record.placement(candidate)
    stored = False
    for agent in placement.holders:
        holding = agents[agent].holding(revision_id(name, candidate))
        if holding.failure:
            continue
        if holding.level == "absent" or (agent in placement.pins and not holding.warmed):
            return record
        stored = True
    return follow_tokenizer(replace(record, serving=candidate, rollout=None)) if stored else record


def follow_tokenizer(record: Record) -> Record:
    """A spec for a new source leaves the old revision with the tokenizer that it had."""
    serving, spec = record.serving, record.spec
    if not serving or not spec or serving.tokenizer == spec.tokenizer:
        return record
    if serving.origin != Origin.of(spec) or tokenizer_refusal(serving, spec):
        return record
    return replace(record, serving=replace(serving, tokenizer=spec.tokenizer))


def tokenizer_refusal(revision: Revision, spec: AdapterSpec) -> Failure | None:
    return revision.tokenizer_failure if spec.tokenizer == "adapter" else None
