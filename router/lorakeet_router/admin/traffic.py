"""Puts together the traffic of all routers, since each knows only the requests that it served."""

import asyncio
import io
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import aiohttp

from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.runtime.batches import batches
from lorakeet_core.transport.tls import Tls, request_options
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.fleet.directory import ADAPTERS_AT_A_TIME, CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.large_json import EncodedArray, encode_each
from lorakeet_router.telemetry.adapter_usage import counted_since
from lorakeet_router.telemetry.request_history import (
    STEP_SECONDS,
    TENANT_STEP_SECONDS,
    HistoryQuery,
    HistoryResult,
    Listing,
    RequestHistory,
    closeness,
    own_id_in,
)
from lorakeet_router.telemetry.traffic_stats import TrafficCounts, total

PEER_PATH = "/admin/peer/v2"
PEER_TIMEOUT_SECONDS = 2.0


class Traffic:
    """Given a `tenant`, each method counts, lists and finds only requests made with its keys."""

    def __init__(
        self, fleet: Fleet, history: RequestHistory, token: str | None, tls: Tls | None = None
    ) -> None:
        self._tls = tls
        self._fleet = fleet
        self._history = history
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    async def over_time(self, since: float, tenant: str | None = None) -> Json:
        """Return the points from `since` on, and the total of all that are kept."""
        results, missing = await self._ask_all(HistoryQuery(traffic_since=since, tenant=tenant))
        points = EncodedArray()
        starts = sorted({start for result in results for start in result.traffic})
        async for (start,) in batches(starts, 1):
            shares = [result.traffic.pop(start) for result in results if start in result.traffic]
            points.extend([{"time": start} | _by_agent(shares)])
        return {
            "now": time.time(),
            "step": STEP_SECONDS if tenant is None else TENANT_STEP_SECONDS,
            "points": points,
            "total": _by_agent([result.totals for result in results]),
            "missingRouters": missing,
        }

    async def by_side(self, sides: dict[str, RevisionId], tenant: str | None = None) -> Json:
        results, missing = await self._ask_all(HistoryQuery(sides=sides, tenant=tenant))
        since: float | None = _counted_since(results)
        if CANARY in sides:
            since = min((r.sides_since for r in results if r.sides_since), default=None)
        traffic: Json = {"since": since, STABLE: TrafficCounts().to_json(), CANARY: None}
        for side in sides:
            traffic[side] = total(r.sides[side] for r in results if side in r.sides).to_json()
        return {"traffic": traffic, "missingRouters": missing}

    async def by_adapter(self, tenant: str | None = None) -> Json:
        """List the figures of each adapter that some router has had a request for."""
        results, missing = await self._ask_all(HistoryQuery(adapters=True, tenant=tenant))

        def describe(name: str) -> Json:
            # Taking the figures out frees them a few at a time.
            whole, *others = (r.adapters.pop(name) for r in results if name in r.adapters)
            for figures in others:
                whole.include(figures)
            return {"name": name, "lastUsed": whole.last_used} | whole.counts.to_json()

        names = dict.fromkeys(chain.from_iterable(result.adapters for result in results))
        return {
            "now": time.time(),
            "since": _counted_since(results),
            "completeSince": max(result.started for result in results),
            "adapters": await encode_each(batches(names, ADAPTERS_AT_A_TIME), describe),
            "missingRouters": missing,
        }

    async def requests(self, listing: Listing, tenant: str | None = None) -> Json:
        def rank(request: Json) -> float:
            waited: float = request["firstTokenSeconds"] or request["seconds"]
            return waited if listing.show == "slowest" else float(request["time"])

        one_more = replace(listing, limit=listing.limit + 1)
        results, missing = await self._ask_all(HistoryQuery(listing=one_more, tenant=tenant))
        requests = sorted((each for result in results for each in result.requests), key=rank)
        return {
            "requests": requests[::-1][: listing.limit],
            "hasMore": len(requests) > listing.limit,
            "missingRouters": missing,
        }

    async def explain(self, request_id: str, tenant: str | None = None) -> Json:
        """Explain a request by its own id or its reply's, their start, or its client's id."""
        text = request_id.strip()
        results, missing = await self._ask_all(HistoryQuery(request_id=text, tenant=tenant))
        if found := [result.explanation for result in results if result.explanation]:
            return max(
                found, key=lambda r: (closeness(text, r["id"], r["clientRequestId"]), r["time"])
            )
        silent = f", and {', '.join(missing)} did not answer" if missing else ""
        raise NotFound(
            f"no router remembers a request {quoted(request_id)}: each keeps its latest, "
            f"slowest and failed ones until it restarts{silent}"
        )

    async def _ask_all(self, query: HistoryQuery) -> tuple[list[HistoryResult], list[str]]:
        """Return the routers' results, and the names of those that did not answer."""
        own = await self._history.answer(query)
        others = dict(self._fleet.catalog.routers) if self._fleet.catalog else {}
        others.pop(self._history.router, None)
        is_found = own.explanation and own.explanation["id"] == own_id_in(query.request_id or "")
        if is_found or not others:
            return [own], []
        body = validator(HistoryQuery).dump_json(query)
        timeout = aiohttp.ClientTimeout(PEER_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            calls = [request_options(url + PEER_PATH, self._tls) for url in others.values()]
            answers = await asyncio.gather(*(_ask(session, call, body) for call in calls))
        silent = [name for name, answer in zip(others, answers, strict=True) if answer is None]
        return [own, *filter(None, answers)], sorted(silent)


async def lines_for_peer(result: HistoryResult) -> list[bytes]:
    """Encode a result as lines of JSON: first what is small, then its steps and its adapters."""
    encode = validator(HistoryResult).dump_json
    lines = [encode(replace(result, traffic={}, adapters={})) + b"\n"]
    async for step in batches(result.traffic.items(), 1):
        lines.append(encode(HistoryResult(dict(step))) + b"\n")
    async for some in batches(result.adapters.items(), ADAPTERS_AT_A_TIME):
        lines.append(encode(HistoryResult(adapters=dict(some))) + b"\n")
    return lines


async def read_peer_lines(body: bytes) -> HistoryResult:
    decode = validator(HistoryResult).validate_json
    lines = io.BytesIO(body)
    result: HistoryResult = decode(lines.readline())
    async for (line,) in batches(lines, 1):
        part = decode(line)
        result.traffic |= part.traffic
        result.adapters |= part.adapters
    return result


async def _ask(session: aiohttp.ClientSession, call: Json, body: bytes) -> HistoryResult | None:
    try:
        async with session.post(**call, data=body, allow_redirects=False) as response:
            if response.status != 200:
                return None
            return await read_peer_lines(await response.read())
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None


def _counted_since(results: list[HistoryResult]) -> float:
    """Return the time from which adapters' requests are counted."""
    return max(counted_since(time.time()), min(result.started for result in results))


def _by_agent(shares: Sequence[Mapping[str, TrafficCounts]]) -> Json:
    """Add up the routers' shares, in all and for each agent."""
    names = sorted({agent for share in shares for agent in share})
    counts = {name: total(share[name] for share in shares if name in share) for name in names}
    agents = {agent: own.to_json() for agent, own in counts.items() if agent}
    return total(counts.values()).to_json() | {"agents": agents}
