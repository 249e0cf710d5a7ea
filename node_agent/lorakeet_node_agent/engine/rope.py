"""How a config's RoPE scaling changes each rotary frequency."""

import math
from dataclasses import dataclass
from typing import Any

from lorakeet_core.errors import SetupError, quoted


@dataclass(frozen=True)
class Rope:
    theta: float
    multipliers: tuple[float, ...]
    """Of each frequency, the fastest first."""
    amplitude: float = 1.0
    reach: int = 0
    """The context that the scaling is for, which a config may not state."""


def read_rope(config: dict[str, Any], head_size: int) -> Rope:
    # transformers 4 writes the first, and transformers 5 the second.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = float(rope.get("rope_theta", config.get("rope_theta", 10_000)))
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError("partial_rotary_factor must be 1")
    pairs, longest = range(head_size // 2), config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings") or rope.get(
        "original_max_position_embeddings", longest
    )

    def blend(factor: float, kept: list[float]) -> tuple[float, ...]:
        """Fast frequencies are kept, slow ones are divided, and those between get some of each."""
        return tuple((s := min(max(share, 0), 1)) + (1 - s) / factor for share in kept)

    # Dynamic scaling starts only past max_position_embeddings, where no sequence gets.
    if kind in ("default", "dynamic"):
        return Rope(theta, (1.0,) * len(pairs))
    if kind == "linear":
        return Rope(theta, (1 / rope["factor"],) * len(pairs))
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        turns = [trained / math.tau / theta ** (2 * pair / head_size) for pair in pairs]
        # With no band between the two, a frequency is either kept or divided.
        return Rope(theta, blend(rope["factor"], [(t - low) / (high - low or 1e-9) for t in turns]))
    if kind == "yarn":
        factor = rope["factor"] or longest / trained
        first, last = _yarn_band(rope, theta, head_size, trained)
        kept = [1 - (pair - first) / (last - first or 0.001) for pair in pairs]
        amplitude = _yarn_amplitude(rope, factor)
        return Rope(theta, blend(factor, kept), amplitude, int(trained * factor))
    raise SetupError(
        f"RoPE scaling {quoted(kind)} is not supported; only linear, dynamic, llama3 and yarn are"
    )


def _yarn_band(
    rope: dict[str, Any], theta: float, head_size: int, trained: int
) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times in the trained context."""
    first, last = (
        head_size / 2 * math.log(trained / math.tau / turns, theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
