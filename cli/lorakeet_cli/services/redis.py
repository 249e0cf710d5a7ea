"""How the operator and routers reach Redis. Agents never import this module, nor Redis."""

from lorakeet_cli.services import environment
from lorakeet_core.catalog.redis import RedisAccess


def redis_access() -> RedisAccess:
    return RedisAccess(
        environment.required("LORAKEET_REDIS_URL"),
        environment.optional("LORAKEET_REDIS_PASSWORD"),
        environment.optional("LORAKEET_REDIS_CA_FILE"),
    )
