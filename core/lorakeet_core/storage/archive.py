"""The S3 archive, which has each revision's files in `v1/<namespace>/<name>/<digest>/`.

Each `owners/<number>-<installation>` is a claim to the archive, and the highest number wins. The
names say it all, so that claiming needs no right to delete, and checking no right to read.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import obstore
from obstore.store import S3Store

from lorakeet_core.config.secrets import S3_KEYS, Secrets, find_secret
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import SourcePolicy
from lorakeet_core.protocol.digests import (
    ADAPTER_CONFIG,
    REVISION_FILES,
    digest_from_hex,
    hex_of,
    is_digest,
    revision_files,
)
from lorakeet_core.source_uris import S3, archive_folder
from lorakeet_core.storage.s3 import bucket_errors, open_bucket, split_bucket_uri

FOREIGN = "ForeignArchive"
_CLAIM = re.compile(r"([0-9]{1,9})-([-a-z0-9]{1,63})")


@dataclass(frozen=True)
class Archive:
    """An installation's handle on the archive. Its methods raise AdapterRefused."""

    uri: str
    bucket: S3Store
    installation: str
    adopts: str | None
    """The installation from which this one may take the archive over."""

    @classmethod
    async def open(cls, policy: SourcePolicy, secrets: Secrets) -> "Archive":
        assert policy.archive_uri
        name = policy.archive_secret
        secret = find_secret(secrets, name, S3_KEYS) if name else {}
        bucket = await open_bucket(
            split_bucket_uri(policy.archive_uri)[0], secret, allow_ambient=True
        )
        return cls(policy.archive_uri, bucket, policy.installation, policy.adopts_archive_of)

    async def is_ours(self) -> bool:
        """Return True if we own the archive, and False if we may claim it. Otherwise, raise."""
        return self._is_owner(await self._claims())

    async def claim(self) -> None:
        """Become the owner, if the archive has none or one that we may adopt it from."""
        if not self.installation:
            return
        claims = await self._claims()
        if not self._is_owner(claims):
            number = max((number for number, _ in claims), default=0) + 1
            key = f"{self._owners_key}/{number}-{self.installation}"
            with bucket_errors(self.uri):
                await obstore.put_async(self.bucket, key, self.installation.encode())
            # Another installation may have claimed it at the same moment.
            await self.is_ours()

    def uri_of(self, revision: RevisionId) -> str:
        return archive_folder(self.uri, revision.name, hex_of(revision.digest))

    async def write(self, revision: RevisionId, folder: Path) -> bool:
        """Upload what is missing, and return whether anything was."""
        prefix = self._key(revision)
        there = await self._sizes(prefix)
        was_missing = False
        # The config is written last, so that it marks a whole copy.
        files = revision_files(folder)
        for name in sorted(files, key=lambda name: name == ADAPTER_CONFIG):
            key = f"{prefix}/{name}"
            path = files[name]
            if there.get(key) != path.stat().st_size:
                was_missing = True
                with bucket_errors(self.uri):
                    await obstore.put_async(self.bucket, key, path, max_concurrency=4)
        return was_missing

    async def erase(self, revision: RevisionId) -> None:
        there = await self._sizes(self._key(revision))
        keys = [key for key in there if key.endswith(REVISION_FILES)]
        for key in sorted(keys, key=lambda key: not key.endswith(ADAPTER_CONFIG)):
            with bucket_errors(self.uri), suppress(FileNotFoundError):
                await obstore.delete_async(self.bucket, key)

    async def revisions(self, only_namespace: str | None = None) -> set[RevisionId]:
        root = split_bucket_uri(archive_folder(self.uri))[1]
        prefix = f"{root}/{only_namespace}" if only_namespace else root
        found = set()
        with bucket_errors(self.uri):
            async for page in obstore.list(self.bucket, prefix, chunk_size=1000):
                for stored in page:
                    match stored["path"].removeprefix(f"{root}/").split("/"):
                        case [namespace, name, folder, _, *_] if is_digest(digest_from_hex(folder)):
                            found.add(RevisionId(f"{namespace}/{name}", digest_from_hex(folder)))
        return found

    def _is_owner(self, claims: list[tuple[int, str]]) -> bool:
        if not claims:
            return False
        _, owner = max(claims)
        if owner not in (self.installation, self.adopts):
            raise AdapterRefused(
                FOREIGN,
                f"it belongs to another installation, {owner}. Give this one a sources.archiveUri "
                "of its own or, if that one is gone for good, set sources.adoptArchiveOf to its id",
            )
        return owner == self.installation

    @property
    def _owners_key(self) -> str:
        return f"{split_bucket_uri(self.uri)[1]}/owners".lstrip("/")

    async def _claims(self) -> list[tuple[int, str]]:
        names = (key.rpartition("/")[2] for key in await self._sizes(self._owners_key))
        return [(int(claim[1]), claim[2]) for name in names if (claim := _CLAIM.fullmatch(name))]

    def _key(self, revision: RevisionId) -> str:
        return self.uri_of(revision).removeprefix(S3).partition("/")[2]

    async def _sizes(self, folder: str) -> dict[str, int]:
        with bucket_errors(self.uri):
            listing = await obstore.list(self.bucket, folder).collect_async()
        return {stored["path"]: stored["size"] for stored in listing}
