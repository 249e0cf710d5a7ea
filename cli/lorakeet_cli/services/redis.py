"""How the operator and routers reach Redis. Agents never import this module, nor Redis."""

from lorakeet_cli.services import environment
from lorakeet_core.catalog.redis import RedisAccess
from lorakeet_core.errors import SetupError
from lorakeet_core.transport.tls import Tls

SHARES_TLS = "LORAKEET_REDIS_SHARES_TLS"


def redis_access(tls: Tls | None) -> RedisAccess:
    shares_tls = bool(environment.optional(SHARES_TLS))
    if shares_tls and tls is None:
        raise SetupError(f"{SHARES_TLS} is set, but TLS is off")
    return RedisAccess(
        environment.required("LORAKEET_REDIS_URL"),
        environment.optional("LORAKEET_REDIS_PASSWORD"),
        environment.optional("LORAKEET_REDIS_CA_FILE"),
        tls if shares_tls else None,
    )
