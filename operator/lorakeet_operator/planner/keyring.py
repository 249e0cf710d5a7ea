"""Which credentials each agent gets: only those for a source that it may be about to read."""

from collections import defaultdict

from lorakeet_core.names import namespace_of
from lorakeet_core.settings import Settings
from lorakeet_core.source_uris import public_uri
from lorakeet_core.wire import Credentials, SourcePolicy
from lorakeet_operator.planner.model import Record, Snapshot


def source_policy(settings: Settings, home: str, installation: str) -> SourcePolicy:
    sources = settings.sources
    archive_secret, endpoints = sources.archive_secret_ref, sources.s3_endpoints
    return SourcePolicy(
        sources.max_size,
        None if endpoints is None else tuple(endpoints),
        sources.archive_uri,
        f"{home}/{archive_secret.name}" if archive_secret else None,
        installation,
        sources.adopt_archive_of,
    )


class Keyring:
    def __init__(self, snapshot: Snapshot) -> None:
        self.policy = source_policy(snapshot.settings, snapshot.home, snapshot.installation)
        self._secrets = snapshot.secrets
        self._given: dict[str, Credentials] = defaultdict(Credentials)

    @staticmethod
    def key(adapter: str, secret: str | None) -> str | None:
        """An Adapter reaches only the Secrets of its own namespace."""
        return secret and f"{namespace_of(adapter)}/{secret}"

    def give(self, agent: str, adapter: str, record: Record, uri: str, key: str | None) -> None:
        self._give_secret(agent, key)
        for source in record.spec.sources if record.spec else ():
            if source.uri != uri and public_uri(source.uri) == uri:
                self._given[agent].uris[f"{adapter} {uri}"] = source.uri

    def of(self, agent: str) -> Credentials:
        self._give_secret(agent, self.policy.archive_secret)
        return self._given[agent]

    def _give_secret(self, agent: str, key: str | None) -> None:
        if key and key in self._secrets:
            self._given[agent].secrets[key] = self._secrets[key]
