"""Identifies the tenant of a request by its API key."""

from dataclasses import dataclass

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.errors import Unauthorized
from lorakeet_core.names import DEFAULT_NAMESPACE, EVERY_TENANT
from lorakeet_core.protocol.catalog import Access, TenantLimits

_NO_LIMITS = TenantLimits()


@dataclass(slots=True)
class Caller:
    tenant: str
    key_id: str | None
    """This is None if API keys are not required."""
    limits: TenantLimits


def identify(access: Access, authorization: bytes | None) -> Caller:
    tenant = DEFAULT_NAMESPACE
    key_id = None
    if access.requires_keys:
        if not (offered := bearer_of(authorization)):
            raise Unauthorized("an API key is needed, in the header `Authorization: Bearer KEY`")
        if (key := access.keys.get(hash_key(offered))) is None:
            raise Unauthorized("this API key is not known, or has been revoked")
        tenant = key.tenant
        key_id = key.id
    limits = access.limits.get(tenant) or access.limits.get(EVERY_TENANT, _NO_LIMITS)
    return Caller(tenant, key_id, limits)


def bearer_of(authorization: bytes | None) -> bytes:
    scheme, _, token = (authorization or b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
