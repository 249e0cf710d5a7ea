"""Explains one request as JSON: each agent's predicted cost, the measured times, and a verdict."""

from pydantic.alias_generators import to_camel

from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.quantities import format_seconds
from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import Attempt, RequestRecord
from lorakeet_router.routing.cost import Candidate

_SOURCES = {"absent": " from a peer or its source", "disk": " from disk", "ram": " from RAM"}
_PLACES = {"slot": "in a slot", "ram": "in RAM"}
# These parts of the time to the first token are both predicted and measured.
_TERMS = {
    to_camel(term): term for term in ("queue", "slot_wait", "adapter_load", "restore", "prefill")
}
# These waits run side by side, so only the longest delays the first token.
_WAITS = ("queue",), ("slotWait", "adapterLoad"), ("restore",)


def summary(record: RequestRecord, router: str) -> Json:
    return {
        "id": record.id,
        "clientRequestId": record.client_id,
        "time": record.time,
        "router": router,
        "tenant": record.tenant,
        "model": record.model,
        "pool": record.pool,
        "side": record.target.side if record.target and record.target.revision else None,
        "revision": record.digest,
        "agent": record.agent,
        "lastAgent": record.attempts[-1].chosen.agent if record.attempts else None,
        "outcome": "running" if record.ended is None else record.outcome,
        "promptTokens": record.usage.prompt_tokens,
        "cachedTokens": record.usage.cached_tokens,
        "outputTokens": record.usage.completion_tokens,
        "firstTokenSeconds": record.first_token_seconds,
        "predictedSeconds": record.predicted_seconds,
        "seconds": record.seconds,
    }


def explanation(record: RequestRecord, router: str) -> Json:
    attempt = record.deciding_attempt
    facts = summary(record, router) | {
        "error": record.error,
        "deviceSeconds": record.usage.device_seconds,
        "traceId": record.trace_id,
        "attempts": [_attempt(each, record.started) for each in record.attempts],
        "predicted": _candidate(attempt.chosen, attempt) if attempt else None,
        "actual": _actual(record),
    }
    choice = _why_chosen(_attempt(attempt, record.started)) if attempt else None
    return facts | {"verdict": _verdict(facts, _losses(record)), "choice": choice}


def _attempt(attempt: Attempt, started: float) -> Json:
    candidates = [_candidate(candidate, attempt) for candidate in attempt.context.candidates]
    return {
        "agent": attempt.chosen.agent,
        "policy": attempt.context.routing.policy,
        "sentAfter": attempt.sent - started,
        "failure": attempt.failure,
        "candidates": sorted(candidates, key=lambda c: (c["cost"], not c["chosen"], c["agent"])),
    }


def _candidate(candidate: Candidate, attempt: Attempt) -> Json:
    terms = attempt.context.terms(candidate)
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
    """Return the measured parts of the time to the first token, or None if no token has come."""
    attempt = record.deciding_attempt
    seconds = record.first_token_seconds
    timings = record.timings
    if attempt is None or seconds is None:
        return None
    on_agent: Json = {key: getattr(timings, term, None) for key, term in _TERMS.items()}
    first_sent = record.attempts[0].sent
    since_sent = record.started + seconds - attempt.sent
    return {
        "router": first_sent - record.started,
        "retries": attempt.sent - first_sent,
        "network": max(since_sent - sum(on_agent.values()), 0.0) if timings else None,
        **on_agent,
        "firstToken": seconds,
        "adapterLevel": timings.adapter_level if timings else None,
        "hitTokens": record.usage.cached_tokens,
        "hitsByTier": timings.hit_tokens if timings else {},
    }


def _losses(record: RequestRecord) -> str:
    """Tell of the agents that failed a reply which had begun, if another then took it up."""
    attempts = record.attempts
    first = next((n for n, each in enumerate(attempts) if each is record.answered), len(attempts))
    if len(attempts) - first < 2:
        return ""
    lost, *others, last = attempts[first:]
    when = format_seconds((lost.ended or last.sent) - record.started)
    also = "".join(f", and so did {each.chosen.agent}" for each in others)
    did = "finished it" if record.outcome == "ok" else "took it over"
    return f"After {when}, {lost.chosen.agent} lost the reply{also}. {last.chosen.agent} {did}."


def _verdict(request: Json, losses: str) -> str:
    """Say in plain sentences how the request went."""
    lasted = format_seconds(request["seconds"])
    outcome = request["outcome"]
    actual = request["actual"]
    where = f" on {request['agent']}" if request["agent"] else ", and has gone to no agent"
    if outcome == "running":
        ending = "It is still running." if actual else f"It has waited {lasted}{where}."
    elif outcome == "aborted":
        ending = f"Its client left after {lasted}" + ("." if actual else ", before any token.")
    elif outcome != "ok":
        ending = f"It ended with {outcome} after {lasted}: {request['error']}."
    elif (more := request["outputTokens"] - 1) > 0 and actual:
        rest = format_seconds(request["seconds"] - actual["firstToken"])
        moved = ", which includes the move" if losses else ""
        ending = f"The rest of the reply, {_tokens(more)}, took {rest}{moved}."
    else:
        ending = ""
    return " ".join(filter(None, (losses, actual and _first_token(request), ending)))


def _why_chosen(attempt: Json) -> str:
    (chosen,) = (each for each in attempt["candidates"] if each["chosen"])
    name = chosen["agent"]
    policy = attempt["policy"]
    if (rival := next((c for c in attempt["candidates"] if c is not chosen), None)) is None:
        return f"{name} was the only agent that could take it."
    costs = f"{format_seconds(chosen['cost'])} against {format_seconds(rival['cost'])}"
    if policy != "lorakeet":
        return f"The policy {policy} took {name}, at a cost of {costs} on {rival['agent']}."
    if chosen["cost"] == rival["cost"]:
        return f"{name} cost the same as {rival['agent']}, and had no more requests."
    advantages = {
        "queue": "its queue was shorter",
        "slotWait": "it had a slot to spare sooner",
        "adapterLoad": "it had the adapter " + _PLACES.get(chosen["adapterLevel"], "on its disk"),
        "restore": "it had less KV to restore",
        "prefill": f"it held {_tokens(chosen['hitTokens'])} of the prompt",
    }
    # A wait that a longer one hid on the rival's side added nothing to its cost.
    waits = max(_WAITS, key=lambda terms: _seconds(rival, terms))
    sooner = _seconds(rival, waits) - max(_seconds(chosen, terms) for terms in _WAITS)
    term = max(waits, key=lambda term: rival[term] - chosen[term])
    if rival["prefill"] - chosen["prefill"] > sooner:
        term = "prefill"
    # Added work follows the other terms, so it is the cause only if they do not explain the choice.
    is_sooner = chosen["firstToken"] < rival["firstToken"]
    cause = advantages[term] if is_sooner else "it added less to the time of other requests"
    return f"{name} cost least, {costs} on {rival['agent']}: {cause}."


def _seconds(candidate: Json, terms: tuple[str, ...]) -> float:
    return float(sum(candidate[term] for term in terms))


def _first_token(request: Json) -> str:
    actual = request["actual"]
    took = (
        f"The first token took {format_seconds(actual['firstToken'])}, against "
        f"{format_seconds(request['predictedSeconds'])} predicted."
    )
    if actual["prefill"] is None:
        return took
    tiers = " and ".join(tier for tier in actual["hitsByTier"] if tier != DEVICE)
    uncached = max(request["promptTokens"] - request["cachedTokens"], 1)
    # An agent counts as queue any time that has no other name, so an idle one has some too.
    was_busy = request["predicted"]["requests"] > 0
    idle = "getting started on its agent, which was idle when it was chosen"
    causes = {
        "router": "the router, which reads and tokenises it, and waits if no agent is up",
        "retries": "agents that failed it",
        "network": "the way between router and agent",
        "queue": "waiting behind other requests" if was_busy else idle,
        "slotWait": "waiting for an adapter slot, all being pinned or in use",
        "adapterLoad": "loading its adapter" + _SOURCES.get(actual["adapterLevel"], ""),
        "restore": "restoring its prefix" + (f" from {tiers}" if tiers else ""),
        "prefill": f"the prefill of {_tokens(uncached)} that no cache gave",
    }
    term = max(causes, key=actual.__getitem__)
    return f"{took} The largest part, {format_seconds(actual[term])}, went to {causes[term]}."


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"
