"""HTTP for one source, with retries and redirects. No error shows a query or a credential."""

import asyncio
import json
import random
import re
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import aiohttp
from yarl import URL

from lorakeet_core.errors import AdapterRefused, SourceFault
from lorakeet_core.runtime.backoff import backoff
from lorakeet_node_agent.sources.rate_limits import RateLimits

T = TypeVar("T")

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.5
# A server that asks for a longer pause is reported, and not waited for.
MAX_PAUSE_SECONDS = 30.0
MAX_REDIRECTS = 10
MAX_JSON_BYTES = 32 * 1024**2
CHUNK_BYTES = 1024**2
SILENCE_SECONDS = 30.0
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(eq=False, repr=False)
class HttpClient:
    """Follows redirects itself, so that the authorization goes only to the origin of `_home`."""

    _session: aiohttp.ClientSession
    _home: URL
    _authorization: str | None
    _may_follow: Callable[[URL], bool]
    _rate_limits: RateLimits | None = None

    def is_home(self, url: URL) -> bool:
        home = self._home
        return (url.scheme, url.raw_host, url.port) == (home.scheme, home.raw_host, home.port)

    async def headers(self, url: URL, label: str) -> dict[str, str]:
        async with self._request("HEAD", url, label, {}) as response:
            return {name.lower(): value for name, value in response.headers.items()}

    async def json(self, url: URL, label: str) -> tuple[Any, URL | None]:
        """Return a page's JSON, and the next page's address if there is one."""

        async def read() -> tuple[Any, URL | None]:
            async with self._request("GET", url, label, {}) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_JSON_BYTES:
                        break
                try:
                    content = json.loads(body)
                    link = response.links.get("next")
                except (ValueError, RecursionError):
                    raise SourceFault("SourceUnavailable", f"{label} answers no JSON") from None
                return content, self._next(response.url, str(link["url"]), label) if link else None

        return await with_retries(read)

    async def download(
        self,
        url: URL,
        label: str,
        target: Path,
        check_size: Callable[[int], None],
        make_room: Callable[[int], None] = lambda size: None,
    ) -> None:
        """Download a file, resuming if cut. `check_size` also sees sizes that are announced."""
        etag = ""

        async def fetch_the_rest(file: BinaryIO) -> None:
            nonlocal etag
            can_resume = file.tell() and etag.startswith('"')
            headers = {"Range": f"bytes={file.tell()}-", "If-Range": etag} if can_resume else {}
            async with self._request("GET", url, label, headers) as response:
                was = etag
                etag = response.headers.get("ETag", "")
                if response.status == 206:
                    part = response.headers.get("Content-Range", "")
                    if etag != was or not part.startswith(f"bytes {file.tell()}-"):
                        etag = ""
                        raise SourceFault("SourceUnavailable", f"{label} sent the wrong part")
                else:
                    file.truncate(file.seek(0))
                check_size(file.tell() + (response.content_length or 0))
                async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                    size = file.tell() + len(chunk)
                    check_size(size)
                    make_room(size)
                    await asyncio.to_thread(file.write, chunk)

        with target.open("wb") as file:
            await with_retries(lambda: fetch_the_rest(file))

    @asynccontextmanager
    async def _request(
        self, method: str, url: URL, label: str, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for _ in range(MAX_REDIRECTS + 1):
            own = self._authorization if self.is_home(url) else None
            limits = self._rate_limits if self.is_home(url) else None
            if limits:
                limits.refuse_if_used_up(own, label)
            try:
                async with self._session.request(
                    method,
                    url,
                    headers=headers | ({"Authorization": own} if own else {}),
                    allow_redirects=False,
                    proxy=_proxy_for(url),
                ) as response:
                    if response.status in _REDIRECTS and "Location" in response.headers:
                        url = self._next(url, response.headers["Location"], label)
                        continue
                    if limits and response.status == 429:
                        limits.note(own, response.headers.get("RateLimit", ""))
                        limits.refuse_if_used_up(own, label)
                    _refuse_unless_ok(response, label)
                    yield response
                    return
            except aiohttp.ClientConnectorCertificateError:
                message = f"the certificate of {url.raw_host} is not trusted"
                raise AdapterRefused("SourceUnreadable", message) from None
            except aiohttp.ClientConnectorError:
                message = f"{url.raw_host} cannot be reached"
                raise SourceFault("SourceUnavailable", message) from None
            except (aiohttp.ClientError, TimeoutError):
                raise SourceFault("SourceUnavailable", f"{label} was cut short") from None
        raise AdapterRefused("SourceUnreadable", f"{label} redirects over {MAX_REDIRECTS} times")

    def _next(self, url: URL, location: str, label: str) -> URL:
        try:
            target = parse_url(str(url.join(URL(location, encoded=True))))
        except (ValueError, IndexError):
            raise AdapterRefused("SourceUnreadable", f"{label} redirects to no valid uri") from None
        is_downgrade = target.scheme not in ("https", self._home.scheme)
        if is_downgrade or "@" in target.raw_authority or not self._may_follow(target):
            raise AdapterRefused(
                "SourceNotAllowed",
                f"{label} redirects to {redacted(target)}, which this namespace may not read",
            )
        return target


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    """Make a call, and retry it while the server fails in a way that may pass."""
    for pause in islice(backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS), ATTEMPTS - 1):
        try:
            return await call()
        except SourceFault as fault:
            if fault.retry_after > MAX_PAUSE_SECONDS:
                raise
            await asyncio.sleep(max(pause * random.uniform(0.75, 1.25), fault.retry_after))
    return await call()


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity", "User-Agent": "lorakeet"},
        read_bufsize=CHUNK_BYTES,
        # A signature covers the uri as it was written.
        requote_redirect_url=False,
        timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
    )


def parse_url(text: str) -> URL:
    """Parse a URL, or raise ValueError. What is already percent-encoded stays as it is."""
    with suppress(IndexError):  # yarl raises it for brackets before an empty host.
        url = URL(text, encoded=re.fullmatch(r"[!-~]*", text) is not None)
        if url.raw_host and url.port:
            return url
    raise ValueError("no host")


def redacted(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path}"[:300]


def _proxy_for(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    return None if not proxy or urllib.request.proxy_bypass(url.raw_host or "") else proxy


def _refuse_unless_ok(response: aiohttp.ClientResponse, label: str) -> None:
    if (status := response.status) in (200, 206):
        return
    # The hub names the cause in one word.
    word = re.fullmatch(r"[A-Za-z]{1,40}", response.headers.get("X-Error-Code", ""))
    answer = f"{label} answers {status}{f' {word[0]}' if word else ''}"
    if status in (401, 403):
        raise AdapterRefused("SourceDenied", f"{answer}: check its name and the credentials")
    if status in (404, 410):
        raise AdapterRefused("SourceNotFound", answer)
    if status in (408, 429) or status >= 500:
        asked = re.fullmatch(r"[0-9]{1,6}", response.headers.get("Retry-After", ""))
        raise SourceFault("SourceUnavailable", answer, float(asked[0]) if asked else 0.0)
    raise AdapterRefused("SourceUnreadable", answer)
