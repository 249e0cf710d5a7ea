"""HTTP for one source. It follows redirects itself, and no error shows a query or a credential."""
# MERGED Tries a call again when a server fails in a way that may pass.

import asyncio
import json
import random
import re
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import aiohttp
from yarl import URL

from lorakeet_core.errors import AdapterRefused, SourceFault

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.5
# A server that asks for a longer pause is reported, and not waited for.
MAX_PAUSE_SECONDS = 30.0

T = TypeVar("T")

MAX_REDIRECTS = 10
MAX_JSON_BYTES = 32 * 1024**2
CHUNK_BYTES = 1024**2
SILENCE_SECONDS = 30.0
_REDIRECTS = (301, 302, 303, 307, 308)


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    for failures in range(ATTEMPTS - 1):
        try:
            return await call()
        except SourceFault as fault:
            if fault.retry_after > MAX_PAUSE_SECONDS:
                raise
            pause = FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.75, 1.25)
            await asyncio.sleep(max(pause, fault.retry_after))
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
    """Raises ValueError. What is already percent-encoded stays as it is."""
    with suppress(IndexError):  # yarl's answer to brackets before an empty host.
        url = URL(text, encoded=re.fullmatch(r"[!-~]*", text) is not None)
        if url.raw_host and url.port:
            return url
    raise ValueError("no host")


def shown(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path}"[:300]


class Web:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        home: URL,
        authorization: str | None,
        may_follow: Callable[[URL], bool],
    ) -> None:
        """The authorization goes only to the host and port of `home`."""
        self._session = session
        self._home = home
        self._authorization = authorization
        self._may_follow = may_follow

    def is_home(self, url: URL) -> bool:
        home = self._home
        return (url.scheme, url.raw_host, url.port) == (home.scheme, home.raw_host, home.port)

    async def headers(self, url: URL, place: str) -> dict[str, str]:
        async with self._request("HEAD", url, place, {}) as response:
            return {name.lower(): value for name, value in response.headers.items()}

    async def json(self, url: URL, place: str) -> tuple[Any, URL | None]:
        """With the next page's address, if there is one."""

        async def read() -> tuple[Any, URL | None]:
            async with self._request("GET", url, place, {}) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > MAX_JSON_BYTES:
                        break
                try:
                    content = json.loads(body)
                    link = response.links.get("next")
                except (ValueError, RecursionError):
                    raise SourceFault("SourceUnavailable", f"{place} answers no JSON") from None
                return content, self._next(response.url, str(link["url"]), place) if link else None

        return await with_retries(read)

    async def download(
        self,
        url: URL,
        place: str,
        target: Path,
        allow: Callable[[int], None],
        make_room: Callable[[int], None] = lambda size: None,
    ) -> None:
        """`allow` is also told the size that is only announced. A cut download is resumed."""
        etag = ""

        async def fetch_the_rest(file: BinaryIO) -> None:
            nonlocal etag
            can_resume = file.tell() and etag.startswith('"')
            headers = {"Range": f"bytes={file.tell()}-", "If-Range": etag} if can_resume else {}
            async with self._request("GET", url, place, headers) as response:
                was = etag
                etag = response.headers.get("ETag", "")
                if response.status == 206:
                    start = f"bytes {file.tell()}-"
                    if etag != was or not response.headers.get("Content-Range", "").startswith(
                        start
                    ):
                        etag = ""
                        raise SourceFault("SourceUnavailable", f"{place} sent the wrong part")
                else:
                    file.truncate(file.seek(0))
                allow(file.tell() + (response.content_length or 0))
                async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                    allow(size := file.tell() + len(chunk))
                    make_room(size)
                    await asyncio.to_thread(file.write, chunk)

        with target.open("wb") as file:
            await with_retries(lambda: fetch_the_rest(file))

    @asynccontextmanager
    async def _request(
        self, method: str, url: URL, place: str, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for _ in range(MAX_REDIRECTS + 1):
            own = self._authorization if self.is_home(url) else None
            try:
                async with self._session.request(
                    method,
                    url,
                    headers=headers | ({"Authorization": own} if own else {}),
                    allow_redirects=False,
                    proxy=_proxy_for(url),
                ) as response:
                    if response.status in _REDIRECTS and "Location" in response.headers:
                        url = self._next(url, response.headers["Location"], place)
                        continue
                    _refuse_unless_ok(response, place)
                    yield response
                    return
            except aiohttp.ClientConnectorCertificateError:
                message = f"the certificate of {url.raw_host} is not trusted"
                raise AdapterRefused("SourceUnreadable", message) from None
            except aiohttp.ClientConnectorError:
                raise SourceFault(
                    "SourceUnavailable", f"{url.raw_host} cannot be reached"
                ) from None
            except (aiohttp.ClientError, TimeoutError):
                raise SourceFault("SourceUnavailable", f"{place} was cut short") from None
        raise AdapterRefused("SourceUnreadable", f"{place} redirects over {MAX_REDIRECTS} times")

    def _next(self, url: URL, location: str, place: str) -> URL:
        try:
            target = parse_url(str(url.join(URL(location, encoded=True))))
        except (ValueError, IndexError):
            raise AdapterRefused("SourceUnreadable", f"{place} redirects to no valid uri") from None
        is_as_safe = (
            target.scheme in ("https", self._home.scheme) and "@" not in target.raw_authority
        )
        if not (is_as_safe and self._may_follow(target)):
            raise AdapterRefused(
                "SourceNotAllowed",
                f"{place} redirects to {shown(target)}, which this namespace may not read",
            )
        return target


def _proxy_for(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    return None if not proxy or urllib.request.proxy_bypass(url.raw_host or "") else proxy


def _refuse_unless_ok(response: aiohttp.ClientResponse, place: str) -> None:
    if (status := response.status) in (200, 206):
        return
    # The hub names the cause in one word.
    word = re.fullmatch(r"[A-Za-z]{1,40}", response.headers.get("X-Error-Code", ""))
    answer = f"{place} answers {status}{f' {word[0]}' if word else ''}"
    if status in (401, 403):
        raise AdapterRefused("SourceDenied", f"{answer}: check its name and the credentials")
    if status in (404, 410):
        raise AdapterRefused("SourceNotFound", answer)
    if status in (408, 429) or status >= 500:
        asked = re.fullmatch(r"[0-9]{1,6}", response.headers.get("Retry-After", ""))
        raise SourceFault("SourceUnavailable", answer, float(asked[0]) if asked else 0.0)
    raise AdapterRefused("SourceUnreadable", answer)
