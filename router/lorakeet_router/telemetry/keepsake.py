"""A request that has ended, packed into a few objects.

A record is made of some fifty. Thousands of those, each freed long after it was last touched, cost
a busy router 4% of its time in cache misses and collections.
"""

import marshal
from typing import Any

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import TenantLimits
from lorakeet_core.protocol.generate import Timings
from lorakeet_router.fleet.directory import Target
from lorakeet_router.inference.request_record import Attempt, RequestRecord, Usage
from lorakeet_router.routing.cost import Backlog, Candidate
from lorakeet_router.routing.policies import RoutingContext
from lorakeet_router.tenants.auth import Caller


class Keepsake:
    __slots__ = ("_data", "_shared", "candidates", "id", "model", "time", "waited_seconds")

    def __init__(self, record: RequestRecord) -> None:
        self.id = record.id
        self.time = record.time
        self.model = record.model
        self.waited_seconds = record.waited_seconds
        self.candidates = 0
        self._shared: tuple[Any, ...] = ()
        """Each attempt's prices and routing, which many requests have in common."""
        attempts = []
        for attempt in record.attempts:
            question = attempt.question
            self._shared += question.prices, question.routing
            self.candidates += len(question.candidates)
            rows = [
                (
                    c.agent,
                    c.hit_tokens,
                    c.restore,
                    c.adapter_level,
                    b.requests,
                    b.queue,
                    b.slot_wait,
                    b.passable,
                    b.passable_seconds,
                    b.stall_weight,
                )
                for c in question.candidates
                if (b := c.backlog)
            ]
            course = attempt.sent, attempt.ended, attempt.failure, attempt is record.answered
            attempts.append((rows, question.prompt_tokens, attempt.chosen.agent, course))
        caller = record.caller
        target = record.target
        usage = record.usage
        fields: Any = (
            (record.outcome, record.status, record.error, record.trace_id),
            (record.started, record.ended, record.first_token_seconds),
            (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            caller and caller.tenant,
            target and (target.pool, target.side, target.revision and target.revision.digest),
            record.timings and vars(record.timings),
            attempts,
        )
        self._data = marshal.dumps(fields, 2)  # Later versions look for repeats, and take longer.

    def unpack(self) -> RequestRecord:
        """With all that an explanation reads."""
        ending, times, usage, tenant, target, timings, attempts = marshal.loads(self._data)
        record = RequestRecord(self.id, time=self.time, usage=Usage(*usage))
        record.outcome, record.status, record.error, record.trace_id = ending
        record.started, record.ended, record.first_token_seconds = times
        record.caller = tenant and Caller(tenant, None, TenantLimits())
        record.timings = timings and Timings(**timings)
        if target and self.model:
            pool, side, digest = target
            record.target = Target(pool, digest and RevisionId(self.model, digest), side=side)
        for number, (rows, prompt_tokens, agent, (*course, answered)) in enumerate(attempts):
            candidates = [Candidate(row[0], Backlog(*row[4:]), *row[1:4]) for row in rows]
            shared = self._shared[2 * number : 2 * number + 2]
            question = RoutingContext(candidates, prompt_tokens, "", 0, *shared)
            chosen = next(candidate for candidate in candidates if candidate.agent == agent)
            record.attempts.append(attempt := Attempt(question, chosen, *course))
            record.answered = attempt if answered else record.answered
        return record
