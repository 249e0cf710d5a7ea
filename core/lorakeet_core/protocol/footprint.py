"""What adapters take of a device. Agents admit by it, and the operator pins by it."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

UNLIMITED = 2**62

T = TypeVar("T")


class Footprint(NamedTuple):
    """An amount of each resource: what some adapters take, or the room that there is for them.

    The two parts of the memory are allocated apart on a GPU, so each has a limit of its own.
    """

    bytes: int = 0
    """All of the memory, which for an adapter is the sum of the next two."""
    lora_bytes: int = 0
    extras_bytes: int = 0
    """Trained embeddings, and whatever else an adapter has besides LoRA matrices."""
    slots: int = 0

    @classmethod
    def of_adapter(cls, lora_bytes: int = 0, extras_bytes: int = 0) -> "Footprint":
        return cls(lora_bytes + extras_bytes, lora_bytes, extras_bytes, 1)

    @classmethod
    def room_for(cls, slots: int) -> "Footprint":
        """Return room for this many adapters of any size."""
        return cls(UNLIMITED, UNLIMITED, UNLIMITED, slots)

    @classmethod
    def total(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        return cls(*map(sum, zip(*footprints, strict=True)))

    @classmethod
    def most(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        """Return the largest amount of each resource."""
        return cls(*map(max, zip(*footprints, strict=True)))

    @classmethod
    def least(cls, footprints: Iterable["Footprint"]) -> "Footprint":
        return cls(*map(min, zip(*footprints, strict=True)))

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint._make(map(operator.add, self, other))

    def minus(self, other: "Footprint") -> "Footprint":
        """Return the difference, which is never below nothing."""
        difference = Footprint._make(map(operator.sub, self, other))
        return difference if min(difference) >= 0 else Footprint(*[max(n, 0) for n in difference])

    def fits_in(self, room: "Footprint") -> bool:
        return all(map(operator.le, self, room))

    def overlaps(self, other: "Footprint") -> bool:
        """Say whether both have some of one resource."""
        return any(map(operator.mul, self, other))

    def share_of(self, room: "Footprint") -> float:
        """Return the largest share that this takes of any resource of the room."""
        if all(room):
            return float(max(map(operator.truediv, self, room)))
        pairs = zip(self, room, strict=True)
        return max(ours / size if size else math.inf if ours else 0.0 for ours, size in pairs)

    def times_in(self, room: "Footprint") -> int:
        """Return how many adapters of this footprint fit in the room."""
        return min(size // ours for ours, size in zip(self, room, strict=True) if ours)

    def usable_bytes(self, taken: "Footprint") -> int:
        """Return this room's size. The part that only extras can use counts as far as they do."""
        return min(self.bytes, self.lora_bytes + taken.extras_bytes)


ONE_SLOT = Footprint.of_adapter()
"""An adapter whose size is not known yet."""


def fitting(items: Iterable[T], room: Footprint, size: Callable[[T], Footprint]) -> list[T]:
    """Take each item in turn that fits in what the earlier ones have left, as agents take pins."""
    taken = []
    for item in items:
        if (need := size(item)).fits_in(room):
            taken.append(item)
            room = room.minus(need)
    return taken
