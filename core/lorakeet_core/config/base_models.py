"""Whether an adapter names its pool's base model. The name is free text, so only a hint."""

import functools
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import Failure, quoted

_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


@dataclass(frozen=True)
class BaseVerdict:
    warning: Failure | None = None
    refusal: Failure | None = None


def judge_base(named: str | None, pool: PoolSettings) -> BaseVerdict:
    accepted = pool.accepted_base_models
    own = pool.model, *pool.served_names
    return _judge(named, own, None if accepted is None else tuple(accepted))


@functools.lru_cache(maxsize=4096)  # The planner asks for every adapter, on every pass.
def _judge(
    named: str | None, own: tuple[str, ...], accepted: tuple[str, ...] | None
) -> BaseVerdict:
    if named is None or _plain(named) in map(_plain, own):
        return BaseVerdict()
    trained = (
        f"it names the base model {quoted(named, 200)}, and the pool runs {quoted(own[0], 200)}"
    )
    if accepted is None:
        return BaseVerdict(
            warning=Failure("OtherBaseModel", f"{trained}: check that they are the same")
        )
    if any(fnmatchcase(_plain(named), _plain(pattern)) for pattern in accepted):
        return BaseVerdict()
    cure = "use another pool, or add that name to this one's acceptedBaseModels"
    return BaseVerdict(refusal=Failure("WrongBaseModel", f"{trained}: {cure}"))


def _plain(name: str) -> str:
    cached = _IN_HUB_CACHE.search(name)
    return (f"{cached[1]}/{cached[2]}" if cached else name.rstrip("/")).lower()
