"""Opens a source as one namespace may: within its prefixes, and with its own credentials."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from lorakeet_core.config.secrets import HTTPS_KEYS, HUB_KEYS, S3_KEYS, Secret, find_secret
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import Credentials, KnownRevision, SourcePolicy
from lorakeet_core.protocol.digests import trim_to_digest
from lorakeet_core.runtime.tasks import Notifier
from lorakeet_core.source_uris import (
    HTTPS,
    HUB,
    S3,
    has_hidden_part,
    is_under,
    local_path,
    may_use_ambient_credentials,
    public_uri,
)
from lorakeet_core.storage.archive import Archive
from lorakeet_core.storage.s3 import default_endpoint, open_bucket, split_bucket_uri
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.sources.base import Listing, SourceReader
from lorakeet_node_agent.sources.http import new_session
from lorakeet_node_agent.sources.hub import HubSource, ambient_token
from lorakeet_node_agent.sources.local import FolderSource
from lorakeet_node_agent.sources.rate_limits import RateLimits
from lorakeet_node_agent.sources.s3 import BucketSource
from lorakeet_node_agent.sources.tar_zip import PackedSource

# A whole read has a limit too, since a server that trickles bytes never times out.
READ_SECONDS = 3600.0
# Some servers give no sign that a file has changed.
REREAD_REMOTE_SECONDS = 3600.0


@dataclass(frozen=True)
class SourceLocation:
    """A source's uri, with the allowed prefixes and the Secret of the adapter that names it."""

    uri: str
    prefixes: tuple[str, ...] | None = None
    adapter: str = ""
    secret: str | None = None

    @classmethod
    def of(cls, revision: KnownRevision) -> "SourceLocation":
        return cls(revision.uri, revision.prefixes, revision.id.name, revision.secret)


class SourceAccess:
    def __init__(self) -> None:
        self.policy = SourcePolicy()
        self._credentials = Credentials()
        self._changed = Notifier()
        self._hub_limits = RateLimits()
        self._overwritten: dict[RevisionId, tuple[Listing, float]] = {}

    def update(self, policy: SourcePolicy, credentials: Credentials) -> None:
        if (policy, credentials) != (self.policy, self._credentials):
            self.policy = policy
            self._credentials = credentials
            self._changed.notify()

    def access_state(self, location: SourceLocation) -> object:
        """Return a value that changes when a refusal to read this source may no longer hold."""
        secrets = self._credentials.secrets
        policy = self.policy
        own = secrets.get(location.secret or ""), self._whole_uri(location)
        return own, policy, secrets.get(policy.archive_secret or "")

    async def pause(self, location: SourceLocation, access_state: object, seconds: float) -> bool:
        """Wait up to `seconds` for `access_state` to change, and return whether it has."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.access_state(location) == access_state:
                    await self._changed.wait()
                return True
        return False

    @asynccontextmanager
    async def open(self, location: SourceLocation) -> AsyncIterator[SourceReader]:
        """Yield a reader of the source. Failures, also inside the block, raise AdapterRefused."""
        try:
            async with asyncio.timeout(READ_SECONDS):
                if location.uri.startswith((HUB, HTTPS)):
                    async with new_session() as session:
                        yield await self._web_source(session, location)
                else:
                    yield await self._folder_or_bucket_source(location)
        except TimeoutError:
            message = f"its source was not read within {READ_SECONDS / 60:.0f} minutes"
            raise AdapterRefused("SourceUnavailable", message) from None
        except OSError as error:
            message = f"the agent cannot keep its files: {error.strerror}"
            raise AdapterRefused("SourceUnreadable", message) from None

    async def archive(self) -> Archive | None:
        if not self.has_archive:
            return None
        return await Archive.open(self.policy, self._credentials.secrets)

    async def copy_source(self, revision: KnownRevision, draft: Draft) -> None:
        """Copy a revision from its source. One found overwritten is not downloaded each time."""
        now = time.monotonic()
        self._overwritten = {r: seen for r, seen in self._overwritten.items() if seen[1] > now}
        async with self.open(SourceLocation.of(revision)) as source:
            listing = await source.list_files()
            seen = self._overwritten.get(revision.id)
            if not seen or seen[0] != listing:
                await source.copy(listing, draft)
                wanted = revision.id.digest
                if await asyncio.to_thread(trim_to_digest, draft.folder, wanted) == wanted:
                    return
                if not local_path(revision.uri):
                    self._overwritten[revision.id] = listing, now + REREAD_REMOTE_SECONDS
        raise AdapterRefused("RevisionLost", "its files have changed")

    @property
    def has_archive(self) -> bool:
        return self.policy.archive_uri is not None

    async def copy_archived(self, revision: RevisionId, draft: Draft) -> None:
        archive = await self.archive()
        assert archive
        source = BucketSource(archive.bucket, archive.uri_of(revision), self.policy.max_size)
        await source.copy(await source.list_files(), draft)

    async def _folder_or_bucket_source(self, location: SourceLocation) -> SourceReader:
        if (path := local_path(location.uri)) is not None:
            return FolderSource(Path(path), location.prefixes, self.policy.max_size)
        if not location.uri.startswith(S3):
            # Only the scheme is shown, since the rest may hold a credential.
            scheme = public_uri(location.uri).partition(":")[0]
            raise AdapterRefused(
                "UnsupportedSource",
                f"cannot read this {quoted(scheme, 20)} uri: "
                f"a source starts with {HUB}, {S3}, {HTTPS} or file:///",
            )
        uri = self._allowed_uri(location)
        secret = self._secret(location, S3_KEYS)
        self._check_endpoint(location, secret)
        allow_ambient = may_use_ambient_credentials(uri, location.prefixes)
        bucket = await open_bucket(split_bucket_uri(uri)[0], secret, allow_ambient=allow_ambient)
        return BucketSource(bucket, uri, self.policy.max_size)

    async def _web_source(
        self, session: aiohttp.ClientSession, location: SourceLocation
    ) -> SourceReader:
        uri = self._allowed_uri(location)
        max_size = self.policy.max_size
        if uri.startswith(HTTPS):
            secret = self._secret(location, HTTPS_KEYS)
            return PackedSource(session, uri, secret, location.prefixes, max_size)
        token = next(iter(self._secret(location, HUB_KEYS).values()), None)
        prefixes = location.prefixes
        if token is None and may_use_ambient_credentials(uri, prefixes):
            token = await asyncio.to_thread(ambient_token)
            if token and prefixes is not None:
                # A moved repository must not take our token to where only public reads are allowed.
                prefixes = tuple(prefix for prefix in prefixes if prefix != HUB)
        return HubSource(session, uri, token, prefixes, max_size, self._hub_limits)

    def _whole_uri(self, location: SourceLocation) -> str | None:
        if not has_hidden_part(location.uri):
            return location.uri
        return self._credentials.uris.get(f"{location.adapter} {location.uri}")

    def _allowed_uri(self, location: SourceLocation) -> str:
        if (uri := self._whole_uri(location)) is None:
            raise AdapterRefused("SourceDenied", "the signed part of its uri is no longer known")
        if location.prefixes is not None and not is_under(uri, location.prefixes):
            raise AdapterRefused("SourceNotAllowed", "this namespace may not read its source")
        return uri

    def _secret(self, location: SourceLocation, keys: tuple[str, ...]) -> Secret:
        return (
            find_secret(self._credentials.secrets, location.secret, keys) if location.secret else {}
        )

    def _check_endpoint(self, location: SourceLocation, secret: Secret) -> None:
        """Refuse an unlisted endpoint. A prefix names no server, so a Secret could name any."""
        endpoint = secret.get("AWS_ENDPOINT_URL")
        listed = self.policy.s3_endpoints
        if endpoint is None or (listed is None and location.prefixes is None):
            return
        allowed = filter(None, (*(listed or ()), default_endpoint()))
        if endpoint.rstrip("/") not in {url.rstrip("/") for url in allowed}:
            raise AdapterRefused(
                "SourceNotAllowed",
                f"AWS_ENDPOINT_URL in the Secret {location.secret} is not in sources.s3Endpoints",
            )
