"""A source that is a prefix in an S3 bucket."""

import asyncio
from functools import partial
from pathlib import Path

import obstore
from obstore.store import S3Store

from lorakeet_core.errors import AdapterRefused, SourceFault
from lorakeet_core.protocol.digests import TEMPLATES_FOLDER, path_to_write
from lorakeet_core.storage.s3 import bucket_errors, split_bucket_uri
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.sources.base import FileInfo, Listing, choose_files, limit_listing, reserve
from lorakeet_node_agent.sources.http import with_retries

CHUNK_BYTES = 4 * 1024**2
LISTING_SECONDS = 60.0


class BucketSource:
    def __init__(self, bucket: S3Store, uri: str, max_size: int) -> None:
        self._bucket = bucket
        self._uri = uri.rstrip("/")
        self._max_size = max_size
        self._folder = split_bucket_uri(uri)[1]

    async def list_files(self) -> Listing:
        return await with_retries(self._list)

    async def copy(self, listing: Listing, draft: Draft) -> None:
        reserve(draft, listing, self._max_size)
        for name, info in listing.items():
            target = path_to_write(draft.folder, name)
            await with_retries(partial(self._download, name, info, target))
        # An upload that has begun may have replaced one file and not yet the next.
        if await self.list_files() != listing:
            raise AdapterRefused("SourceChanging", f"{self._uri} changed while it was read")

    async def _list(self) -> Listing:
        listing, subfolders = await self._list_folder(self._folder)
        if not listing and not subfolders:
            raise AdapterRefused(
                "SourceNotFound",
                f"there are no objects under {self._uri}/: name the adapter's folder, not a file",
            )
        if TEMPLATES_FOLDER in subfolders:
            inner, _ = await self._list_folder(self._key(TEMPLATES_FOLDER))
            listing |= {f"{TEMPLATES_FOLDER}/{name}": info for name, info in inner.items()}
        return choose_files(self._uri, listing, subfolders)

    async def _list_folder(self, folder: str) -> tuple[dict[str, FileInfo], list[str]]:
        """Return the files and the subfolders that are directly in a folder."""
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                with bucket_errors(self._uri):
                    found = await obstore.list_with_delimiter_async(self._bucket, folder)
        except TimeoutError:
            raise SourceFault("SourceUnavailable", f"listing {self._uri} takes too long") from None
        limit_listing(self._uri, len(found["objects"]))
        listing = {
            stored["path"].rpartition("/")[2]: FileInfo(stored["size"], stored["e_tag"] or "")
            for stored in found["objects"]
            if stored["path"] != folder  # Consoles make such an object to show a folder.
        }
        return listing, [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]]

    def _key(self, name: str) -> str:
        return f"{self._folder}/{name}".lstrip("/")

    async def _download(self, name: str, info: FileInfo, target: Path) -> None:
        label = f"{self._uri}/{name}"
        written = 0
        with target.open("wb") as file, bucket_errors(label):
            reply = await obstore.get_async(self._bucket, self._key(name))
            if reply.meta["size"] != info.size:
                raise AdapterRefused("SourceChanging", f"{label} changed while it was read")
            async for chunk in reply.stream(CHUNK_BYTES):
                written += await asyncio.to_thread(file.write, chunk)
        if written != info.size:
            raise SourceFault("SourceUnavailable", f"{label} was cut short")
