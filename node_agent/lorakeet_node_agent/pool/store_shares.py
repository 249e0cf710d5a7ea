"""Decides which files give up their room in a full store."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum


class Need(IntEnum):
    """Why files are wanted. Those on their way in as spare ones take only free room."""

    SPARE = 0
    HISTORY = 1
    SERVED = 2


@dataclass(frozen=True, eq=False)
class Claim:
    """The room that one revision or download has, or asks for."""

    size: int
    need: Need
    tenants: Collection[str]
    """Several may have the same files, and then split the cost."""
    is_fixed: bool = False


def make_room(held: Sequence[Claim], wanted: Claim, limit: int) -> list[Claim] | None:
    """Which of `held` must go, or None if it cannot fit. Of equals, the earlier goes first."""
    lacking = sum(claim.size for claim in held) + wanted.size - limit
    movable = [] if wanted.need == Need.SPARE else [c for c in held if not c.is_fixed]
    movable.sort(key=lambda claim: claim.need)
    demands: dict[str, float] = defaultdict(float)
    for claim in (*held, wanted):
        _charge(demands, claim, 1)
    victims = []
    while lacking > 0:
        if (victim := _next_victim(movable, wanted, demands, limit)) is None:
            return None
        movable.remove(victim)
        victims.append(victim)
        _charge(demands, victim, -1)
        lacking -= victim.size
    return victims


def _next_victim(
    movable: Sequence[Claim], wanted: Claim, demands: dict[str, float], limit: int
) -> Claim | None:
    if not movable:
        return None
    if movable[0].need == Need.SPARE:
        return movable[0]
    share = _fair_share(demands.values(), limit)

    def is_over(claim: Claim) -> bool:
        return all(demands[tenant] > share for tenant in claim.tenants)

    # Files displace their equals only on behalf of a tenant that stays within its share.
    highest = wanted.need - 1 if is_over(wanted) else wanted.need
    return next((claim for claim in movable if claim.need <= highest and is_over(claim)), None)


def _charge(demands: dict[str, float], claim: Claim, sign: int) -> None:
    """Spare copies cost their tenant nothing, since they are the first to go."""
    if claim.need > Need.SPARE:
        for tenant in claim.tenants:
            demands[tenant] += sign * claim.size / len(claim.tenants)


def _fair_share(demands: Iterable[float], limit: float) -> float:
    """An equal part of what is left by the tenants that need less than that."""
    larger = sorted(demands, reverse=True)
    while len(larger) > 1 and larger[-1] * len(larger) <= limit:
        limit -= larger.pop()
    return limit / len(larger)
