"""The S3 archive: `v1/<namespace>/<name>/<digest>/` under its uri holds a revision's files."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import obstore
from obstore.store import S3Store

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.buckets import bucket_errors, open_bucket, split_bucket_uri
from lorakeet_core.digests import (
    ADAPTER_CONFIG,
    REVISION_FILES,
    digest_from_hex,
    hex_of,
    is_digest,
    revision_files,
)
from lorakeet_core.source_secrets import S3_KEYS, Secrets, find_secret
from lorakeet_core.source_uris import S3, archive_folder


@dataclass(frozen=True)
class Archive:
    """Its methods raise AdapterRefused."""

    uri: str
    bucket: S3Store

    @classmethod
    async def open(cls, uri: str, secret_name: str | None, secrets: Secrets) -> "Archive":
        secret = find_secret(secrets, secret_name, S3_KEYS) if secret_name else {}
        return cls(uri, await open_bucket(split_bucket_uri(uri)[0], secret, may_borrow=True))

    def uri_of(self, revision: RevisionId) -> str:
        return archive_folder(self.uri, revision.name, hex_of(revision.digest))

    async def write(self, revision: RevisionId, folder: Path) -> None:
        """Only the files that are not there. The config is last, so it marks a whole copy."""
        there, key = await self._sizes(revision), self._key(revision)
        for path in sorted(revision_files(folder), key=lambda path: path.name == ADAPTER_CONFIG):
            if there.get(f"{key}/{path.name}") != path.stat().st_size:
                with bucket_errors(self.uri):
                    await obstore.put_async(
                        self.bucket, f"{key}/{path.name}", path, max_concurrency=4
                    )

    async def erase(self, revision: RevisionId) -> None:
        keys = [key for key in await self._sizes(revision) if key.endswith(REVISION_FILES)]
        for key in sorted(keys, key=lambda key: not key.endswith(ADAPTER_CONFIG)):
            with bucket_errors(self.uri), suppress(FileNotFoundError):
                await obstore.delete_async(self.bucket, key)

    async def revisions(self) -> set[RevisionId]:
        root, found = split_bucket_uri(archive_folder(self.uri))[1], set()
        with bucket_errors(self.uri):
            async for page in obstore.list(self.bucket, root, chunk_size=1000):
                for stored in page:
                    match stored["path"].removeprefix(f"{root}/").split("/"):
                        case [namespace, name, folder, _] if is_digest(digest_from_hex(folder)):
                            found.add(RevisionId(f"{namespace}/{name}", digest_from_hex(folder)))
        return found

    def _key(self, revision: RevisionId) -> str:
        return self.uri_of(revision).removeprefix(S3).partition("/")[2]

    async def _sizes(self, revision: RevisionId) -> dict[str, int]:
        with bucket_errors(self.uri):
            listing = await obstore.list_with_delimiter_async(self.bucket, self._key(revision))
        return {stored["path"]: stored["size"] for stored in listing["objects"]}
