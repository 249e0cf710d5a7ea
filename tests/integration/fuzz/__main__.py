"""`make fuzz`: runs each target under atheris, in a process of its own."""

import argparse
import importlib
import random
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import atheris

from integration.fuzz.target import Target

MODULES = ("integration.fuzz.kv_files", "integration.fuzz.streams", "integration.fuzz.uris")
# yarl and urllib are instrumented too, since they split URIs for us.
INSTRUMENTED = ("lorakeet_core", "lorakeet_node_agent", "lorakeet_router", "yarl", "urllib")
LONGEST_INPUT = 12_000


def load_targets() -> dict[str, Target]:
    modules = map(importlib.import_module, MODULES)
    return {name: target for module in modules for name, target in module.TARGETS.items()}


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """Fuzz one target, and then end the process."""
    with atheris.instrument_imports(include=INSTRUMENTED):
        target = load_targets()[name]
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
    (words := folder / f"{name}.words").write_text("".join(f'"{word}"\n' for word in escaped))

    def check(data: bytes) -> None:
        try:
            target.check(data)
        except Exception:  # atheris may exit on one before libFuzzer has saved the input.
            (folder / f"{name}-failure-{zlib.crc32(data):08x}").write_bytes(data)
            print(f"It fails on {data[:600]!r}", flush=True)
            raise

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if rng.random() < 0.7:
            with suppress(Exception):  # The input may no longer be well formed.
                return target.mutate(data, rng)[:most]
        return atheris.Mutate(data, most)

    options = [
        f"-max_total_time={seconds}",
        f"-max_len={LONGEST_INPUT if target.mutate else 512}",
        f"-artifact_prefix={folder}/{name}-",
        *([f"-dict={words}"] if target.words else []),
        "-timeout=10",
        "-verbosity=0",
        "-print_final_stats=1",
    ]
    mutator = {"custom_mutator": mutate} if target.mutate else {}
    atheris.Setup([sys.argv[0], *options, str(corpus)], check, **mutator)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(prog="fuzz")
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, required=True, help="for each target")
    parser.add_argument("--folder", type=Path, required=True, help="for inputs, good and failing")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        return fuzz(given.targets[0], given.seconds, given.folder)
    known = load_targets()
    failed = []
    if given.seconds < 1 or set(given.targets) - known.keys():
        parser.error(f"give 1 second or more, and any of these targets: {', '.join(known)}")
    for name in given.targets or known:
        print(f"Fuzzing {name} for {given.seconds} s", flush=True)
        options = [f"--seconds={given.seconds}", f"--folder={given.folder}"]
        if subprocess.call([sys.executable, "-m", __package__, "--child", name, *options]):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {given.folder}" if failed else 0)


main()
