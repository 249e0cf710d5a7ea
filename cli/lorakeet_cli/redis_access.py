"""How the operator and routers reach Redis. Apart from `service`, which agents import too."""

from lorakeet_cli import service
from lorakeet_core.redis_link import RedisAccess


def redis_access() -> RedisAccess:
    return RedisAccess(
        service.required("LORAKEET_REDIS_URL"),
        service.optional("LORAKEET_REDIS_PASSWORD"),
        service.optional("LORAKEET_REDIS_CA_FILE"),
    )
