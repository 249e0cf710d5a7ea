"""What adapters take of a device. Agents admit by it, and the operator pins by it."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

UNLIMITED = 2**62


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

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(operator.add, self, other))

    def minus(self, other: "Footprint") -> "Footprint":
        """Return the difference, which is never below nothing."""
        return Footprint(*[max(ours - theirs, 0) for ours, theirs in zip(self, other, strict=True)])

    def fits_in(self, room: "Footprint") -> bool:
        return all(map(operator.le, self, room))

    def overlaps(self, other: "Footprint") -> bool:
        """Say whether both have some of one resource."""
        return any(map(operator.mul, self, other))


ONE_SLOT = Footprint.of_adapter()
"""An adapter whose size is not known yet."""
