"""Who may call, and how much, as routers are told it."""

from collections.abc import Mapping

from lorakeet_core.api_keys import KeySecret, gather_keys
from lorakeet_core.catalog import Access, Problem, TenantLimits
from lorakeet_core.settings import Settings, TenantSettings
from lorakeet_core.wire import DEFAULT_MAX_WAIT_SECONDS


def make_access(
    settings: Settings, secrets: Mapping[str, KeySecret], before: Access
) -> tuple[Access, list[Problem]]:
    if (required := settings.auth.require_keys) is None:
        # Revoking the last key must not let everyone in.
        required = before.requires_keys or bool(secrets)
    keys, problems = gather_keys(secrets if required else {})
    if required and not keys and settings.auth.require_keys is None:
        message = (
            "they are required, since some were given or a file may hold some, and none works. "
            "Give one, or set auth.requireKeys=false to let everyone in"
        )
        problems.append(Problem("API keys", message))
    limits = {name: _limits(settings.tenant(name)) for name in settings.tenants}
    return Access(required, keys, limits), problems


def _limits(tenant: TenantSettings) -> TenantLimits:
    return TenantLimits(
        None if tenant.pools is None else tuple(tenant.pools),
        tenant.requests_per_minute,
        tenant.tokens_per_minute,
        tenant.max_requests,
        tenant.max_wait or DEFAULT_MAX_WAIT_SECONDS,
    )
