"""What a namespace's adapters may have: pools, sources, priorities, pins and aliases."""

from collections import defaultdict
from collections.abc import Container, Mapping

from lorakeet_core.config.base_models import BaseVerdict, check_base_model
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import Failure, quoted
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.source_uris import NAMESPACE_MARK, archive_folder, is_under
from lorakeet_operator.planner.model import Record, Revision


class NamespacePolicy:
    def __init__(self, settings: Settings, namespace: str) -> None:
        tenant = settings.tenant(namespace)
        sources = settings.sources
        own = tenant.allowed_prefixes
        prefixes = sources.allowed_prefixes if own is None else own
        self._archive = sources.archive_uri
        self.max_pins = tenant.max_pins
        self.prefixes = None
        if prefixes is not None:
            self.prefixes = tuple(prefix.replace(NAMESPACE_MARK, namespace) for prefix in prefixes)
        self._namespace = namespace
        self._max_priority = tenant.max_priority
        self._all_pools = settings.pools
        self._pools = list(settings.pools) if tenant.pools is None else tenant.pools

    def priority(self, spec: AdapterSpec | None) -> int:
        if spec is None:
            return 0
        asked = spec.priority
        return asked if self._max_priority is None else min(asked, self._max_priority)

    def revision_denial(self, revision: Revision) -> Failure | None:
        origin = revision.origin
        return self.source_denial(origin.pool, origin.uri) or self._base(revision).refusal

    def base_warning(self, revision: Revision) -> Failure | None:
        return self._base(revision).warning

    def _base(self, revision: Revision) -> BaseVerdict:
        return check_base_model(revision.base_model, self._all_pools[revision.origin.pool])

    def source_denial(self, pool: str, uri: str) -> Failure | None:
        """Return why this source may not be served in this pool, or None if it may."""
        if pool not in self._pools:
            pools = ", ".join(self._pools) or "none"
            if pool not in self._all_pools:
                return Failure("UnknownPool", f"there is no pool {pool}; pools: {pools}")
            return Failure(
                "PoolNotAllowed",
                f"namespace {self._namespace} may not use pool {pool}; its pools: {pools}",
            )
        if self.prefixes is None:
            return None
        if not is_under(uri, self.prefixes):
            allowed = ", ".join(self.prefixes) or "it has none"
            rule = f"under a prefix that namespace {self._namespace} may read: {allowed}"
            # The uri is not shown, since it may hold a credential.
            return Failure("SourceNotAllowed", f"source.uri is not {rule}")
        if self._is_in_archive(uri) and not self._is_in_archive(uri, self._namespace):
            return Failure("SourceNotAllowed", "source.uri is in another namespace's archive")
        return None

    def _is_in_archive(self, uri: str, *folders: str) -> bool:
        archive = self._archive
        return archive is not None and is_under(uri, (archive_folder(archive, *folders),))


def grant_aliases(
    records: Mapping[str, Record], base_models: Container[str]
) -> tuple[dict[str, list[str]], dict[str, list[Failure]]]:
    """Return each adapter's aliases, and why it is refused the rest. The older adapter wins."""
    granted: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[Failure]] = defaultdict(list)
    winners: dict[tuple[str, str], str] = {}
    claims = [
        (r.created, n, r.spec.aliases) for n, r in records.items() if r.spec and r.spec.aliases
    ]
    for _, name, aliases in sorted(claims):
        namespace = namespace_of(name)
        for alias in dict.fromkeys(aliases):
            named = alias if alias.startswith(f"{namespace}/") else f"{namespace}/{alias}"
            if alias in base_models:
                winner = "a base model"
            elif named in records:
                winner = named
            else:
                winner = winners.setdefault((namespace, alias), name)
            if winner == name:
                granted[name].append(alias)
            else:
                refused[name].append(Failure("AliasTaken", f"{quoted(alias)} means {winner}"))
    return dict(granted), dict(refused)
