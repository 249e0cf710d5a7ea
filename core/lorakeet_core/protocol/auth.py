"""The token with which services call agents and the operator.

Pods learn of a new token minutes apart. So while the Secret also has the previous one, a caller
offers both, and either is accepted.
"""

import hmac
import logging
from collections.abc import Mapping

from lorakeet_core.errors import Unauthorized

TOKEN_KEY = "token"
PREVIOUS_TOKEN_KEY = "previous-token"
_HEADERS = ("Authorization", "X-Lorakeet-Previous-Authorization")

log = logging.getLogger(__name__)


class ClusterToken:
    def __init__(self, token: str = "") -> None:
        self.headers = {_HEADERS[0]: authorization(token)} if token else {}
        """What a call carries. This is empty while there is no token."""
        self._problem = ""

    def load(self, files: Mapping[str, bytes]) -> bool:
        """Take the tokens in a Secret's entries, or keep the former ones and return False."""
        # A Secret made from a file or by `echo` ends in a newline.
        keys = (TOKEN_KEY, PREVIOUS_TOKEN_KEY)
        tokens = [files.get(key, b"").decode(errors="replace").strip() for key in keys]
        problem = "" if tokens[0] else f"the key `{TOKEN_KEY}` is missing"
        for key, token in zip(keys, tokens, strict=True):
            if not (token.isascii() and token.isprintable()):
                problem = f"`{key}` should be one line of ASCII"
        if problem and problem != self._problem:
            log.warning("the cluster token's Secret cannot be used: %s", problem)
        self._problem = problem
        if problem:
            return False
        headers = {name: authorization(t) for name, t in zip(_HEADERS, tokens, strict=True) if t}
        if self.headers and headers != self.headers:
            log.info("the cluster token has changed: this process now takes %d", len(headers))
        self.headers = headers
        return True


def as_token(token: ClusterToken | str | None) -> ClusterToken:
    return token if isinstance(token, ClusterToken) else ClusterToken(token or "")


def authorization(token: str) -> str:
    return f"Bearer {token}"


def require_token(
    headers: Mapping[str, str], token: ClusterToken | str | None, callee: str
) -> None:
    """Raise Unauthorized unless the headers have a token. With no token yet, refuse all calls."""
    offers = [headers.get(name, "").encode(errors="surrogateescape") for name in _HEADERS]
    accepted = as_token(token).headers.values()
    if not any(hmac.compare_digest(offer, each.encode()) for offer in offers for each in accepted):
        raise Unauthorized(f"{callee} accepts calls only with the cluster's token")
