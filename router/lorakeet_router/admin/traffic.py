"""What the routers have served, put together."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.errors import NotFound, quoted
from lorakeet_router.admin.peers import Peers
from lorakeet_router.journal.journal import STEP_SECONDS, Inquiry, Listing
from lorakeet_router.journal.tally import Tally, total
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.sides import CANARY, STABLE


async def over_time(peers: Peers, since: float) -> Json:
    findings, missing = await peers.ask(Inquiry(traffic_since=since))
    points: list[Json] = []
    overall: dict[str, Tally] = defaultdict(Tally)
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
    traffic: Json = {"since": peers.journal.sides_since, STABLE: Tally().to_json(), CANARY: None}
    for side in sides:
        traffic[side] = total(found.sides.get(side, Tally()) for found in findings).to_json()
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


def _by_agent(tallies: Mapping[str, Tally]) -> Json:
    agents = {agent: tally.to_json() for agent, tally in tallies.items() if agent}
    return total(tallies.values()).to_json() | {"agents": agents}
