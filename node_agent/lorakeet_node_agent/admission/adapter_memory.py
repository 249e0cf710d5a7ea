"""How much of a device adapters may take, and how much of that their pins may."""

import math
from dataclasses import dataclass

from lorakeet_core.protocol.footprint import UNLIMITED, Footprint

MAX_SLOTS = 4096
# Whatever the device, `auto` has room for this many adapters of the highest rank.
MIN_AUTO_SLOTS = 8
# Adapters may take this much of the memory that they share with KV.
_SHARE = 0.4
_HIGHEST_SHARE = 0.9
_AUTO_SEQS_ON_CPU = 32
_AUTO_SEQS_ON_GPU = 256


@dataclass(frozen=True)
class AdapterMemory:
    room: Footprint
    largest_bytes: int = 0
    """The LoRA matrices of an adapter of the highest rank on every projection."""
    kv_token_bytes: int = 0
    """A token's KV, if LoRA matrices take their memory out of the KV cache. Otherwise 0."""
    is_host_ram: bool = False
    """Whether a slot only points at an adapter in host RAM, which then counts as its memory."""
    idle_bytes: float = math.inf
    """Adapters that no request uses leave their slots while all together take more than this."""

    @classmethod
    def of_slots(cls, slots: int, slot_bytes: int = 0) -> "AdapterMemory":
        """Describe fixed slots, of which any adapter takes a whole one."""
        size = slots * slot_bytes or UNLIMITED
        return cls(Footprint(size, size, UNLIMITED, slots), slot_bytes)

    def pin_room(self, max_pinned: int | None, *, counts_slots: bool) -> Footprint:
        """Return half of the room, or enough for as many of the largest as a setting promises."""
        room = self.room
        pins = room.slots // 2 if max_pinned is None else min(max_pinned, room.slots - 1)
        promised = pins * self.largest_bytes if counts_slots or max_pinned is not None else 0
        extras = room.extras_bytes // 2
        lora = max(room.lora_bytes // 2, min(promised, room.lora_bytes - self.largest_bytes))
        size = max(room.bytes // 2, min(lora + extras, room.bytes - self.largest_bytes))
        return Footprint(size if promised else room.bytes // 2, lora, extras, pins)

    def protected_room(self, pin_room: Footprint) -> Footprint:
        """Return the room for the pins with their successors. It leaves some for other adapters."""
        unpinned_extras = self.room.extras_bytes - pin_room.extras_bytes
        left = self.room.minus(Footprint.of_adapter(self.largest_bytes, unpinned_extras))
        return Footprint(*map(max, left, pin_room))


def shared_lora_bytes(memory: int, largest_bytes: int, context_bytes: int) -> int:
    """Return how much adapters may take of the memory that they share with KV.

    What they leave holds the longest sequence, unless that would leave them too little.
    """
    least = min(MIN_AUTO_SLOTS * largest_bytes, int(_HIGHEST_SHARE * memory))
    return max(min(int(_SHARE * memory), memory - context_bytes), least)


def auto_max_seqs(*, on_gpu: bool) -> int:
    return _AUTO_SEQS_ON_GPU if on_gpu else _AUTO_SEQS_ON_CPU
