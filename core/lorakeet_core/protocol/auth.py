"""The token with which services call agents and the operator."""

import hmac
from collections.abc import Mapping

from lorakeet_core.errors import Unauthorized


def authorization(token: str) -> str:
    return f"Bearer {token}"


def require_token(headers: Mapping[str, str], token: str | None, callee: str) -> None:
    """Raise Unauthorized unless the headers have the token. With no token yet, refuse all calls."""
    offered = headers.get("Authorization", "").encode(errors="surrogateescape")
    if not (token and hmac.compare_digest(offered, authorization(token).encode())):
        raise Unauthorized(f"{callee} accepts calls only with the cluster's token")
