"""One request as JSON: what was predicted for each agent, and what came to pass."""

from pydantic.alias_generators import to_camel

from lorakeet_router.journal.verdicts import choice, verdict
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.routing.cost import Candidate
from lorakeet_router.tenants.record import Attempt, RequestRecord

# Those that are both predicted and measured.
_TERMS = {
    to_camel(term): term for term in ("queue", "slot_wait", "adapter_load", "restore", "prefill")
}


def summary(record: RequestRecord, router: str) -> Json:
    target, usage, attempt = record.target, record.usage, record.deciding_attempt
    revision = target.revision if target else None
    return {
        "id": record.id,
        "time": record.time,
        "router": router,
        "tenant": record.caller and record.caller.tenant,
        "model": record.model,
        "pool": target and target.pool,
        "side": target.side if target and revision else None,
        "revision": revision and revision.digest,
        "agent": attempt and attempt.chosen.agent,
        "outcome": "running" if record.ended is None else record.outcome,
        "promptTokens": usage.prompt_tokens,
        "cachedTokens": usage.cached_tokens,
        "outputTokens": usage.completion_tokens,
        "firstTokenSeconds": record.first_token_seconds,
        "predictedSeconds": record.predicted_seconds,
        "seconds": record.seconds,
    }


def explanation(record: RequestRecord, router: str) -> Json:
    attempt = record.deciding_attempt
    told = summary(record, router) | {
        "error": record.error,
        "traceId": record.trace_id,
        "attempts": [_attempt(each, record.started) for each in record.attempts],
        "predicted": attempt and _candidate(attempt.chosen, attempt),
        "actual": _actual(record),
    }
    why = attempt and choice(_attempt(attempt, record.started))
    return told | {"verdict": verdict(told), "choice": why}


def _attempt(attempt: Attempt, started: float) -> Json:
    candidates = [_candidate(candidate, attempt) for candidate in attempt.question.candidates]
    return {
        "agent": attempt.chosen.agent,
        "policy": attempt.question.routing.policy,
        "sentAfter": attempt.sent - started,
        "failure": attempt.failure,
        "candidates": sorted(candidates, key=lambda c: (c["cost"], not c["chosen"], c["agent"])),
    }


def _candidate(candidate: Candidate, attempt: Attempt) -> Json:
    terms = attempt.question.terms(candidate)
    return {
        "agent": candidate.agent,
        "chosen": candidate is attempt.chosen,
        "requests": candidate.backlog.requests,
        "hitTokens": candidate.hit_tokens,
        "adapterLevel": candidate.adapter_level,
        **{key: getattr(terms, term) for key, term in _TERMS.items()},
        "firstToken": terms.first_token,
        "addedWork": terms.added_work,
        "cost": terms.first_token + terms.added_work,
    }


def _actual(record: RequestRecord) -> Json | None:
    attempt, seconds, timings = record.deciding_attempt, record.first_token_seconds, record.timings
    if attempt is None or seconds is None:
        return None
    on_agent: Json = {key: timings and getattr(timings, term) for key, term in _TERMS.items()}
    first_sent, since_sent = record.attempts[0].sent, record.started + seconds - attempt.sent
    return {
        "router": first_sent - record.started,
        "retries": attempt.sent - first_sent,
        "network": timings and max(since_sent - sum(on_agent.values()), 0.0),
        **on_agent,
        "firstToken": seconds,
        "adapterLevel": timings and timings.adapter_level,
        "hitTokens": record.usage.cached_tokens,
        "hitsByTier": timings.hit_tokens if timings else {},
    }
