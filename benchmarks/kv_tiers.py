"""`make bench-kv`: what the KV tiers gain and cost. docs/reference/benchmarks.md has the method."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from figures import machine, ratios, report
from lorakeet_cli.host import usable_cores
from lorakeet_cli.models import find_model
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.kv.options import DiskOptions, TierOptions
from restoring import disk_bandwidth, seconds_to_first_token
from support.cluster import Cluster, adapter_yaml
from support.engines import Driver
from support.models import SMOLLM, make_adapter, random_prompt

VOCABULARY = 49_152
BLOCK_BYTES = 737_280
USERS = 8
AT_ONCE = 2
TURNS = 4
DOCUMENT = 1536
QUESTION = 32
ANSWER = 16
CONVERSATION_BYTES = (DOCUMENT + TURNS * (QUESTION + ANSWER)) // 16 * BLOCK_BYTES
LONG_PROMPT = 2048
NAMES = ["adapter-0", "adapter-1"]


def prompt_of(length, seed):
    return random_prompt(length, seed, VOCABULARY)


@contextmanager
def clusters(folder, *settings):
    """Run a cluster for each list of settings. They take turns, so each has every core."""
    common = [folder / "adapters", "--model", SMOLLM, "--agents", 1, "--set=dtype=float32"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Cluster(*common, *(f"--set={s}" for s in own), env={"CUDA_VISIBLE_DEVICES": ""})
            )
            for own in settings
        ]


def chat(cluster, seed, users, document):
    """Send all first turns, then all second ones, and so on. Return the seconds and replies."""

    def turn(user, number):
        # Each turn's answer is sent back as fixed tokens, so that both sides get the same prompts.
        history = prompt_of(document + TURNS * (QUESTION + ANSWER), f"{seed} {user}")
        prompt = history[: document + number * (QUESTION + ANSWER) + QUESTION]
        return cluster.complete(NAMES[user % len(NAMES)], prompt, ANSWER).text

    started = time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        texts = [t for n in range(TURNS) for t in threads.map(turn, range(users), [n] * users)]
    return time.perf_counter() - started, texts


def compare(sides, labels, rounds, users, document):
    speeds = [[], []]
    same = 0
    for cluster in sides:
        chat(cluster, "warm", AT_ONCE, 64)
    for round_ in range(rounds):
        texts = []
        for index in (0, 1) if round_ % 2 else (1, 0):
            seconds, replies = chat(sides[index], round_, users, document)
            speeds[index].append(users * TURNS * ANSWER / seconds)
            texts.append(replies)
        same += sum(a == b for a, b in zip(*texts, strict=True))
    for label, values in zip(labels, speeds, strict=True):
        report(label, values, "tok/s")
    report("ratio", ratios(*speeds), "x")
    print(f"  {same} of {rounds * users * TURNS} replies are identical")
    for label, cluster in zip(labels, sides, strict=True):
        (agent,) = cluster.agents().values()
        hits = ", ".join(f"{name} {tier['hitTokens']}" for name, tier in agent["tiers"].items())
        print(f"  cached tokens, {label}: {hits}")


def overflow(folder):
    small = [f"kv.{tier}.size={int(2.2 * CONVERSATION_BYTES)}" for tier in ("device", "ram")]
    print(f"Overflow: {USERS} users, {TURNS} turns over a {DOCUMENT}-token document")
    with clusters(folder, [*small, f"kv.fast.path={folder}/overflow"], small) as sides:
        compare(sides, ["with a disk", "without"], 3, USERS, DOCUMENT)


def nothing_evicted(folder):
    disks = [f"kv.{tier}.path={folder}/unused" for tier in ("fast", "cold")]
    print("Nothing evicted: 2 users, 4 turns over a 512-token document")
    with clusters(folder, disks, ["kv.ram.enabled=false"]) as sides:
        compare(sides, ["every tier on", "device only"], 21, 2, 512)


def first_token(folder, rounds=5):
    def timed(prompt):
        started = time.perf_counter()
        reply = cluster.complete(NAMES[0], prompt, 1)
        return time.perf_counter() - started, reply.cached

    settings = [f"kv.device.size={130 * BLOCK_BYTES}", "kv.ram.enabled=false"]
    prompts = [prompt_of(LONG_PROMPT, seed) for seed in range(rounds + 1)]
    with clusters(folder, [*settings, f"kv.fast.path={folder}/first"]) as (cluster,):
        cold = [timed(prompt)[0] for prompt in prompts][1:]
        restored, cached = zip(*[timed(prompt) for prompt in prompts][1:], strict=True)
        assert set(cached) == {LONG_PROMPT - 16}
    print(f"First token of a {LONG_PROMPT}-token prompt")
    report("cold", cold, "s")
    report("from disk", restored, "s")
    report("ratio", ratios(cold, restored), "x")


def bandwidth(folder):
    for tokens in (LONG_PROMPT, 8176):
        disk = DiskOptions("fast", folder / f"bandwidth-{tokens}", 2**32)
        options = NativeOptions(
            512 * BLOCK_BYTES,
            slots=1,
            max_rank=1,
            dtype="float32",
            threads=usable_cores(),
            tiers=TierOptions(disks=(disk,)),
        )
        with Driver(NativeEngine(find_model(SMOLLM), options)).running(recording=False) as driver:
            seconds_to_first_token(driver, prompt := prompt_of(tokens + 1, 0))
            driver.flush()
            disk_bandwidth(driver, prompt, disk.folder, 15)


def main():
    parts = {part.__name__: part for part in (first_token, bandwidth, nothing_evicted, overflow)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"there is no part {unknown.pop()}; parts: {', '.join(parts)}")
    print(f"{machine()}\nMedian (lowest to highest), in float32")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for seed, name in enumerate(NAMES):
            make_adapter(SMOLLM, folder / "adapters" / name, seed, 16, strength=0.02)
            (folder / "adapters" / f"{name}.yaml").write_text(adapter_yaml(name, name))
        for name in sys.argv[1:] or parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
