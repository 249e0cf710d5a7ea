"""Identifies the tenant of a request by its API key."""

from collections.abc import Mapping

from msgspec import Struct

from lorakeet_core.catalog.api_keys import SELECTOR, hash_key
from lorakeet_core.errors import Unauthorized
from lorakeet_core.names import DEFAULT_NAMESPACE, EVERY_TENANT
from lorakeet_core.protocol.catalog import Access, ApiKey, TenantLimits

_NO_LIMITS = TenantLimits()


class Caller(Struct, gc=False):
    tenant: str
    key_id: str | None
    """This is None if API keys are not required."""
    limits: TenantLimits


def identify(access: Access, headers: Mapping[bytes, bytes]) -> Caller:
    tenant = DEFAULT_NAMESPACE
    key_id = None
    if access.requires_keys:
        offered = bearer_of(headers.get(b"authorization")) or headers.get(b"x-api-key")
        if not offered:
            raise Unauthorized(
                "an API key is needed, in the header `Authorization: Bearer KEY` or `x-api-key`"
            )
        if (key := key_of(access, offered)) is None:
            raise Unauthorized(
                "this API key is not known, or has been revoked. "
                f"Its Secret needs the label {SELECTOR}"
            )
        tenant = key.tenant
        key_id = key.id
    limits = access.limits.get(tenant) or access.limits.get(EVERY_TENANT, _NO_LIMITS)
    return Caller(tenant, key_id, limits)


def key_of(access: Access, offered: bytes) -> ApiKey | None:
    return access.keys.get(hash_key(offered))


def bearer_of(authorization: bytes | None) -> bytes:
    scheme, _, token = (authorization or b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
