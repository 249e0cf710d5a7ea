"""A source on the Hugging Face hub. The hub's own client would follow a redirect anywhere."""

import asyncio
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

import aiohttp
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from yarl import URL

from lorakeet_core.errors import AdapterRefused, SourceFault
from lorakeet_core.protocol.digests import TEMPLATES_FOLDER, hash_file, path_to_write
from lorakeet_core.source_uris import HUB, HUB_URI, is_under
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.sources.base import FileInfo, Listing, choose_files, limit_listing, reserve
from lorakeet_node_agent.sources.http import HttpClient, parse_url
from lorakeet_node_agent.sources.rate_limits import RateLimits

DEFAULT_ENDPOINT = "https://huggingface.co"
MAX_PAGES = 1000
_REPO_IN_PATH = re.compile(r"/api/(?:resolve-cache/)?models/([^/]+/[^/]+)|/([^/]+/[^/]+)/resolve/")


class _Commit(BaseModel):
    sha: str = Field(pattern=r"^\w{1,64}$")


class _LargeFile(BaseModel):
    oid: str


class _Entry(BaseModel):
    type: str
    path: str
    size: int = Field(default=0, ge=0)
    lfs: _LargeFile | None = None


_Page = TypeAdapter(list[_Entry])


def ambient_token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


class HubSource:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        uri: str,
        token: str | None,
        prefixes: tuple[str, ...] | None,
        max_size: int,
        rate_limits: RateLimits | None = None,
    ) -> None:
        parts = HUB_URI.fullmatch(uri)
        if not parts or {".", ".."} & set(re.split("[/@]", unquote(uri))):
            raise AdapterRefused(
                "InvalidSource", "a hub source is hf://ORG/REPO, then any @REVISION and /SUBFOLDER"
            )
        self._uri = uri
        self._prefixes = prefixes
        self._max_size = max_size
        self._repo = parts["repo"]
        self._revision = unquote(parts["revision"] or "main")
        self._after_repo = uri[parts.end("repo") :]
        self._folder = (parts["folder"] or "").strip("/")
        self._hub = parse_url((os.environ.get("HF_ENDPOINT") or DEFAULT_ENDPOINT).rstrip("/"))
        authorization = token and f"Bearer {token}"
        self._http = HttpClient(session, self._hub, authorization, self._may_follow, rate_limits)

    async def list_files(self) -> Listing:
        """List the files. Each tag holds the commit, so that a push meanwhile cannot mix two."""
        api = f"api/models/{self._repo}"
        folder = quote(self._folder)
        try:
            url = self._url(api, "revision", quote(self._revision, safe=""))
            commit = _Commit.model_validate((await self._http.json(url, self._uri))[0]).sha
            named = await self._list(self._url(api, "tree", commit, folder))
            if (found := named.get(TEMPLATES_FOLDER)) and found.type == "directory":
                inner = await self._list(self._url(api, "tree", commit, folder, TEMPLATES_FOLDER))
                named |= {f"{TEMPLATES_FOLDER}/{name}": entry for name, entry in inner.items()}
        except AdapterRefused as error:
            if error.reason == "SourceNotFound" and self._folder.startswith(("tree/", "blob/")):
                raise AdapterRefused(error.reason, f"{error}: write /tree/NAME as @NAME") from None
            raise
        except ValidationError:
            message = f"{self._uri} is not listed as on a hub"
            raise SourceFault("SourceUnavailable", message) from None
        listing = {
            name: FileInfo(entry.size, f"{commit} {entry.lfs.oid if entry.lfs else ''}")
            for name, entry in named.items()
            if entry.type == "file"
        }
        return choose_files(self._uri, listing, named.keys() - listing.keys())

    async def copy(self, listing: Listing, draft: Draft) -> None:
        reserve(draft, listing, self._max_size)
        for name, info in listing.items():
            await self._download(name, info, path_to_write(draft.folder, name))

    async def _list(self, first: URL) -> dict[str, _Entry]:
        entries: list[_Entry] = []
        url: URL | None = first
        for _ in range(MAX_PAGES):
            if url is None:
                return {entry.path.rpartition("/")[2]: entry for entry in entries}
            page, url = await self._http.json(url, self._uri)
            entries += _Page.validate_python(page)
            limit_listing(self._uri, len(entries))
        raise AdapterRefused("SourceTooLarge", f"the listing of {self._uri} has no end")

    async def _download(self, name: str, info: FileInfo, target: Path) -> None:
        commit, _, checksum = info.tag.partition(" ")
        label = f"{name} of {self._uri}"
        url = self._url(self._repo, "resolve", commit, quote(self._folder), name)
        message = f"{label} came with the wrong checksum or size"
        damaged = AdapterRefused("SourceUnavailable", message)

        def check_size(size: int) -> None:
            if size > info.size:
                raise damaged

        await self._http.download(url, label, target, check_size)
        if (await asyncio.to_thread(target.stat)).st_size != info.size:
            raise damaged
        # A gated repository's listing has stars in place of the checksum.
        is_known = re.fullmatch(r"[0-9a-f]{64}", checksum)
        if is_known and (await asyncio.to_thread(hash_file, target)).hex() != checksum:
            raise damaged

    def _url(self, *parts: str) -> URL:
        return parse_url("/".join([str(self._hub).rstrip("/"), *filter(None, parts)]))

    def _may_follow(self, url: URL) -> bool:
        """Allow any redirect to storage, which the hub chooses, but check a moved repository."""
        path = url.raw_path.removeprefix(self._hub.raw_path.rstrip("/"))
        if self._prefixes is None or not self._http.is_home(url):
            return True
        if (moved := _REPO_IN_PATH.match(path)) is None:
            return True
        return is_under(HUB + (moved[1] or moved[2]) + self._after_repo, self._prefixes)
