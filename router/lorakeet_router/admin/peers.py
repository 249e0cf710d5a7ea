"""Asks every router, since each knows only the requests that it served."""

import asyncio

import aiohttp

from lorakeet_core.codec import validator
from lorakeet_router.fleet import Fleet
from lorakeet_router.journal.journal import Findings, Inquiry, Journal

PEER_PATH = "/admin/peer/v1"
PATIENCE_SECONDS = 2.0


class Peers:
    def __init__(self, fleet: Fleet, journal: Journal, token: str | None) -> None:
        self._fleet, self.journal = fleet, journal
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    async def ask(self, inquiry: Inquiry) -> tuple[list[Findings], list[str]]:
        """What was found, and the routers that did not answer."""
        own, catalog = self.journal.answer(inquiry), self._fleet.catalog
        others = dict(catalog.routers) if catalog else {}
        others.pop(self.journal.router, None)
        if own.explanation or not others:
            return [own], []
        body, timeout = (
            validator(Inquiry).dump_json(inquiry),
            aiohttp.ClientTimeout(PATIENCE_SECONDS),
        )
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
