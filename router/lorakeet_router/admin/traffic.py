"""What the routers have served, put together."""
# MERGED Asks every router, since each knows only the requests that it served.

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

import aiohttp

from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.fleet.directory import CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.telemetry.request_history import (
    STEP_SECONDS,
    Findings,
    Inquiry,
    Listing,
    RequestHistory,
)
from lorakeet_router.telemetry.traffic_stats import TrafficCounts, total

PEER_PATH = "/admin/peer/v1"
PATIENCE_SECONDS = 2.0


class Peers:
    def __init__(self, fleet: Fleet, journal: RequestHistory, token: str | None) -> None:
        self._fleet = fleet
        self.journal = journal
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    async def ask(self, inquiry: Inquiry) -> tuple[list[Findings], list[str]]:
        """What was found, and the routers that did not answer."""
        own = self.journal.answer(inquiry)
        catalog = self._fleet.catalog
        others = dict(catalog.routers) if catalog else {}
        others.pop(self.journal.router, None)
        if own.explanation or not others:
            return [own], []
        body = validator(Inquiry).dump_json(inquiry)
        timeout = aiohttp.ClientTimeout(PATIENCE_SECONDS)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            answers = await asyncio.gather(*(_ask(session, url, body) for url in others.values()))
        silent = [name for name, answer in zip(others, answers, strict=True) if answer is None]
        return [own, *filter(None, answers)], sorted(silent)


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> Findings | None:
    try:
        async with session.post(url + PEER_PATH, data=body, allow_redirects=False) as response:
            if response.status != 200:
                return None
            return validator(Findings).validate_json(await response.read())
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None


async def over_time(peers: Peers, since: float) -> Json:
    findings, missing = await peers.ask(Inquiry(traffic_since=since))
    points: list[Json] = []
    overall: dict[str, TrafficCounts] = defaultdict(TrafficCounts)
    for start in sorted({start for found in findings for start in found.traffic}):
        shares = [found.traffic[start] for found in findings if start in found.traffic]
        agents = {agent for share in shares for agent in share}
        step = {a: total(share[a] for share in shares if a in share) for a in sorted(agents)}
        points.append({"time": start} | _by_agent(step))
        for agent, tally in step.items():
            overall[agent] = total((overall[agent], tally))
        await asyncio.sleep(0)  # Tokens flow meanwhile.
    return {
        "now": time.time(),
        "step": STEP_SECONDS,
        "points": points,
        "total": _by_agent(overall),
        "missingRouters": missing,
    }


async def by_side(peers: Peers, sides: dict[str, RevisionId]) -> Json:
    findings, missing = await peers.ask(Inquiry(sides=sides))
    traffic: Json = {
        "since": peers.journal.sides_since,
        STABLE: TrafficCounts().to_json(),
        CANARY: None,
    }
    for side in sides:
        traffic[side] = total(
            found.sides.get(side, TrafficCounts()) for found in findings
        ).to_json()
    return {"traffic": traffic, "missingRouters": missing}


async def listed(peers: Peers, listing: Listing) -> Json:
    def rank(request: Json) -> float:
        waited: float = request["firstTokenSeconds"] or request["seconds"]
        return waited if listing.show == "slowest" else float(request["time"])

    findings, missing = await peers.ask(Inquiry(listing=listing))
    requests = sorted((each for found in findings for each in found.requests), key=rank)
    return {"requests": requests[::-1][: listing.limit], "missingRouters": missing}


async def explained(peers: Peers, request_id: str) -> Json:
    """It takes a reply's id too, which has a prefix."""
    findings, missing = await peers.ask(Inquiry(request_id=request_id.strip().rpartition("-")[2]))
    if explanation := next((found.explanation for found in findings if found.explanation), None):
        return explanation
    silent = f", and {', '.join(missing)} did not answer" if missing else ""
    raise NotFound(
        f"no router remembers a request {quoted(request_id)}: each keeps its latest, "
        f"slowest and failed ones until it restarts{silent}"
    )


def _by_agent(tallies: Mapping[str, TrafficCounts]) -> Json:
    agents = {agent: tally.to_json() for agent, tally in tallies.items() if agent}
    return total(tallies.values()).to_json() | {"agents": agents}
