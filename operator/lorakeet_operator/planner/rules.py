"""What the settings allow one namespace."""

from lorakeet_core.adapter import AdapterSpec
from lorakeet_core.base_models import BaseVerdict, judge_base
from lorakeet_core.errors import Failure
from lorakeet_core.settings import Settings
from lorakeet_core.source_uris import NAMESPACE_MARK, archive_folder, is_under
from lorakeet_operator.planner.model import Revision


class Rules:
    def __init__(self, settings: Settings, namespace: str) -> None:
        tenant, sources = settings.tenant(namespace), settings.sources
        own = tenant.allowed_prefixes
        prefixes = sources.allowed_prefixes if own is None else own
        self.archives = sources.archive_uri is not None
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
        wished = spec.priority
        return wished if self._max_priority is None else min(wished, self._max_priority)

    def bar_revision(self, revision: Revision) -> Failure | None:
        origin = revision.origin
        return self.bar(origin.pool, origin.uri) or self._base(revision).refusal

    def base_warning(self, revision: Revision) -> Failure | None:
        return self._base(revision).warning

    def _base(self, revision: Revision) -> BaseVerdict:
        return judge_base(revision.base_model, self._all_pools[revision.origin.pool])

    def bar(self, pool: str, uri: str) -> Failure | None:
        """Why this source may not be served in this pool."""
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
        return self._archive is not None and is_under(
            uri, (archive_folder(self._archive, *folders),)
        )
