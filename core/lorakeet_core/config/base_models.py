"""Checks the base model that an adapter names against its pool's. The name is only a hint."""

import functools
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import Failure, quoted

NO_EFFECT = Failure(
    "NoEffect",
    "its weights change nothing, since every lora_B, lora_A or lora_alpha is zero: was it saved "
    "before training, or by sharded training that did not gather the weights?",
)
_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


@dataclass(frozen=True)
class BaseVerdict:
    warning: Failure | None = None
    refusal: Failure | None = None


def check_base_model(named: str | None, pool: PoolSettings) -> BaseVerdict:
    """Warn of another base model, or refuse it if the pool lists those that it accepts."""
    accepted = pool.accepted_base_models
    own = pool.model, *pool.served_names
    return _judge(named, own, None if accepted is None else tuple(accepted))


@functools.lru_cache(maxsize=4096)  # The planner asks about every adapter in every pass.
def _judge(
    named: str | None, own: tuple[str, ...], accepted: tuple[str, ...] | None
) -> BaseVerdict:
    if named is None or _normalised(named) in map(_normalised, own):
        return BaseVerdict()
    mismatch = (
        f"it names the base model {quoted(named, 200)}, and the pool runs {quoted(own[0], 200)}"
    )
    if accepted is None:
        warning = Failure("OtherBaseModel", f"{mismatch}: check that they are the same")
        return BaseVerdict(warning=warning)
    if any(fnmatchcase(_normalised(named), _normalised(pattern)) for pattern in accepted):
        return BaseVerdict()
    cure = "use another pool, or add that name to this one's acceptedBaseModels"
    return BaseVerdict(refusal=Failure("WrongBaseModel", f"{mismatch}: {cure}"))


def _normalised(name: str) -> str:
    cached = _IN_HUB_CACHE.search(name)
    return (f"{cached[1]}/{cached[2]}" if cached else name.rstrip("/")).lower()
