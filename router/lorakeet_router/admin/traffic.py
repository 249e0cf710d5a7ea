"""Puts together the traffic of all routers, since each knows only the requests that it served."""

import asyncio
import io
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import aiohttp

from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.runtime.batches import batches
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.fleet.directory import CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.large_json import EncodedArray
from lorakeet_router.telemetry.request_history import (
    STEP_SECONDS,
    HistoryQuery,
    HistoryResult,
    Listing,
    RequestHistory,
    own_id_in,
)
from lorakeet_router.telemetry.traffic_stats import TrafficCounts, total

PEER_PATH = "/admin/peer/v1"
PEER_TIMEOUT_SECONDS = 2.0


class Traffic:
    def __init__(self, fleet: Fleet, history: RequestHistory, token: str | None) -> None:
        self._fleet = fleet
        self._history = history
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    async def over_time(self, since: float) -> Json:
        results, missing = await self._ask_all(HistoryQuery(traffic_since=since))
        points = EncodedArray()
        overall: dict[str, TrafficCounts] = defaultdict(TrafficCounts)
        starts = sorted({start for result in results for start in result.traffic})
        async for (start,) in batches(starts, 1):
            shares = [result.traffic.pop(start) for result in results if start in result.traffic]
            agents = {agent for share in shares for agent in share}
            step = {a: total(share[a] for share in shares if a in share) for a in sorted(agents)}
            points.extend([{"time": start} | _by_agent(step)])
            for agent, counts in step.items():
                overall[agent].include(counts)
        return {
            "now": time.time(),
            "step": STEP_SECONDS,
            "points": points,
            "total": _by_agent(overall),
            "missingRouters": missing,
        }

    async def by_side(self, sides: dict[str, RevisionId]) -> Json:
        results, missing = await self._ask_all(HistoryQuery(sides=sides))
        since = self._history.by_revision.oldest(time.time())
        traffic: Json = {"since": since, STABLE: TrafficCounts().to_json(), CANARY: None}
        for side in sides:
            traffic[side] = total(r.sides[side] for r in results if side in r.sides).to_json()
        return {"traffic": traffic, "missingRouters": missing}

    async def requests(self, listing: Listing) -> Json:
        def rank(request: Json) -> float:
            waited: float = request["firstTokenSeconds"] or request["seconds"]
            return waited if listing.show == "slowest" else float(request["time"])

        results, missing = await self._ask_all(HistoryQuery(listing=listing))
        requests = sorted((each for result in results for each in result.requests), key=rank)
        return {"requests": requests[::-1][: listing.limit], "missingRouters": missing}

    async def explain(self, request_id: str) -> Json:
        """Explain a request by its own id, by its reply's, or by the one that its client gave."""
        results, missing = await self._ask_all(HistoryQuery(request_id=request_id.strip()))
        own = own_id_in(request_id.strip())
        if found := [result.explanation for result in results if result.explanation]:
            # A client may have named its request after another's.
            return max(found, key=lambda each: (each["id"] == own, each["time"]))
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
        if own.explanation or not others:
            return [own], []
        body = validator(HistoryQuery).dump_json(query)
        timeout = aiohttp.ClientTimeout(PEER_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            answers = await asyncio.gather(*(_ask(session, url, body) for url in others.values()))
        silent = [name for name, answer in zip(others, answers, strict=True) if answer is None]
        return [own, *filter(None, answers)], sorted(silent)


async def lines_for_peer(result: HistoryResult) -> list[bytes]:
    """Encode a result as lines of JSON: all but its traffic, and then each step of that."""
    encode = validator(HistoryResult).dump_json
    lines = [encode(replace(result, traffic={})) + b"\n"]
    async for step in batches(result.traffic.items(), 1):
        lines.append(encode(HistoryResult(dict(step))) + b"\n")
    return lines


async def read_peer_lines(body: bytes) -> HistoryResult:
    decode = validator(HistoryResult).validate_json
    lines = io.BytesIO(body)
    result: HistoryResult = decode(lines.readline())
    async for (line,) in batches(lines, 1):
        result.traffic |= decode(line).traffic
    return result


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> HistoryResult | None:
    try:
        async with session.post(url + PEER_PATH, data=body, allow_redirects=False) as response:
            if response.status != 200:
                return None
            return await read_peer_lines(await response.read())
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None


def _by_agent(counts: Mapping[str, TrafficCounts]) -> Json:
    agents = {agent: own.to_json() for agent, own in counts.items() if agent}
    return total(counts.values()).to_json() | {"agents": agents}
