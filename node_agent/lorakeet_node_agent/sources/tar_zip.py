"""A source that is a tar or zip file on the web."""

import base64
from contextlib import suppress
from urllib.parse import unquote

import aiohttp

from lorakeet_core.config.secrets import Secret
from lorakeet_core.errors import AdapterRefused, Failure, OverLimit, Unavailable
from lorakeet_core.runtime.worker import Worker
from lorakeet_core.source_uris import is_under
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.sources.base import FileInfo, Listing, refuse_over_limit
from lorakeet_node_agent.sources.http import HttpClient, parse_url, redacted
from lorakeet_node_agent.sources.unpacker import Unpacker

MEMORY_BYTES = 1024**3
# bzip2, the slowest format, unpacks about 20 MB a second.
CPU_SECONDS = 60.0
CPU_SECONDS_PER_BYTE = 2e-7


class PackedSource:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        uri: str,
        secret: Secret,
        prefixes: tuple[str, ...] | None,
        max_size: int,
    ) -> None:
        address, _, folder = uri.partition("#")
        try:
            self._url = parse_url(address)
        except ValueError:
            raise AdapterRefused("InvalidSource", "the uri has no valid host or port") from None
        if "@" in self._url.raw_authority:
            raise AdapterRefused(
                "InvalidSource",
                "a uri holds no password: put `username` and `password` in a Secret",
            )
        self._label = redacted(self._url)
        self._folder = unquote(folder)
        self._max_size = max_size
        self._http = HttpClient(
            session,
            self._url,
            _authorization(secret),
            lambda url: prefixes is None or is_under(str(url), prefixes),
        )

    async def list_files(self) -> Listing:
        headers = {}
        # A signed uri is often good only for GET, which will name any real trouble.
        with suppress(AdapterRefused):
            headers = await self._http.headers(self._url, self._label)
        marks = (headers.get(name, "") for name in ("etag", "last-modified", "content-length"))
        return {"": FileInfo(0, " ".join(marks))}

    async def copy(self, listing: Listing, draft: Draft) -> None:
        packed = draft.folder / "packed"
        limit = self._max_size
        await self._http.download(
            self._url,
            self._label,
            packed,
            lambda size: refuse_over_limit(size, limit),
            draft.reserve,
        )
        size = packed.stat().st_size
        # It is unpacked in a worker, since a small archive can take any time and memory to read.
        worker = Worker(Unpacker, packed, memory=MEMORY_BYTES)
        seconds = CPU_SECONDS + size * CPU_SECONDS_PER_BYTE
        whole, needed = await self._call(worker, seconds, "survey", self._folder, limit)
        refuse_over_limit(max(whole, needed), limit)
        draft.reserve(size + needed)
        await self._call(worker, seconds, "extract", draft.folder)
        packed.unlink()

    async def _call(
        self, worker: Worker, seconds: float, method: str, *arguments: object
    ) -> tuple[int, int]:
        try:
            result: tuple[int, int] | Failure = await worker.call(
                method, *arguments, cpu_seconds=seconds
            )
        except OverLimit as error:
            result = Failure("InvalidArchive", f"cannot be unpacked: that {error}")
        except ValueError as error:
            result = Failure("InvalidArchive", f"is truncated or damaged: {error}")
        except Unavailable as error:
            result = Failure("SourceUnreadable", f"cannot be unpacked: {error}")
        if isinstance(result, Failure):
            raise AdapterRefused(result.code, f"{self._label} {result.message}")
        return result


def _authorization(secret: Secret) -> str | None:
    if token := secret.get("token"):
        return f"Bearer {token}"
    if not secret:
        return None
    pair = f"{secret.get('username', '')}:{secret.get('password', '')}"
    return f"Basic {base64.b64encode(pair.encode()).decode()}"
