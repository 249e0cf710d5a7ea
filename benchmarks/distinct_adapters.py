"""What it costs Lorakeet, in speed and memory, when each sequence has an adapter of its own.

Only the time in which all 16 sequences decode counts. Each adapter adds 20 MB to what a step reads,
so the ratio falls when others on the host take its memory bandwidth. Peak memory is taken with the
KV full, and is compared with the sum of the weights (269 MB), KV (537 MB) and adapters (313 MB).
"""

from dataclasses import replace
from pathlib import Path

from contestants import lorakeet
from figures import ratios, report
from workload import LONG_PROMPT, REQUESTS, TOKENS_IN, Reply, new_request

# The KV holds both sides' sequences with little to spare, so that a few more prompts fill it.
SETTINGS = [f"slots={REQUESTS}", "kv.device.size=512Mi", "kv.ram.enabled=false"]
FILLING_PROMPTS = 4
ALLOWANCE = 500e6


def speed_together(replies: list[Reply], count: int) -> float:
    """Tokens a second, from when the last sequence starts to decode until the first ends."""
    start = max(reply.arrivals[0] for reply in replies)
    end = min(reply.arrivals[-1] for reply in replies)
    if end <= start:
        raise RuntimeError(f"the {len(replies)} sequences were never all decoding")
    # Counted from outside, where there are few pieces, since a piece may hold several tokens.
    outside = sum(not start < at <= end for reply in replies for at in reply.arrivals)
    return (len(replies) * count - outside) / (end - start)


def measure(model: Path, adapters: dict[str, Path], settings: list[str], rounds: int) -> None:
    sides = {
        f"{len(adapters)} adapters": [new_request(name, name) for name in adapters],
        "the base model": [new_request(None, name) for name in adapters],
    }
    speeds: dict[str, list[float]] = {side: [] for side in sides}
    with lorakeet.start(adapters, [*SETTINGS, *settings]) as ours, ours.turn("adapters"):
        # With their prompts cached, the sequences start within a few steps of each other.
        for requests in sides.values():
            ours.generate([replace(request, count=4) for request in requests])
        for round_ in range(rounds):
            for side in list(sides)[:: -1 if round_ % 2 else 1]:
                speeds[side].append(
                    speed_together(ours.generate(sides[side]), sides[side][0].count)
                )
        fillers = list(adapters)[:FILLING_PROMPTS]
        ours.generate([new_request(name, f"long {name}", LONG_PROMPT, 4) for name in fillers])
        peak = ours.peak_memory()
        (kv_held, kv_size) = ours.kv_bytes()

    print(f"Lorakeet decoding {len(adapters)} sequences after {TOKENS_IN} tokens, on")
    for side, values in speeds.items():
        report(side, values, "tok/s")
    report("ratio", ratios(*speeds.values()), "x")

    weights = _weight_bytes(model)
    adapted = sum(map(_weight_bytes, adapters.values()))
    bound = weights + kv_size + adapted + ALLOWANCE
    print(
        f"The agent's peak resident memory, with its KV {kv_held / kv_size:.0%} full\n"
        f"  {peak / 1e6:,.0f} MB is {'within' if peak <= bound else 'OVER'} the bound of "
        f"{bound / 1e6:,.0f} MB: weights {weights / 1e6:.0f} + KV {kv_size / 1e6:.0f} "
        f"+ adapters {adapted / 1e6:.0f} + {ALLOWANCE / 1e6:.0f}"
    )


def _weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
