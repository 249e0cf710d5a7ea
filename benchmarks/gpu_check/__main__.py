"""Runs each part in a process of its own, with a time limit, and keeps each line as it comes."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from gpu_check.parts import BENCHMARKS, PARTS, SANITIZERS, TESTS, runs_for

SETS = {"tests": TESTS, "benchmarks": BENCHMARKS, "sanitizers": SANITIZERS}
SCRATCH = Path(tempfile.gettempdir(), f"lorakeet-gpu-{os.getuid()}")


def main():
    options = parse_arguments()
    # So that the part which is running is ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Asked in another process, so that this one holds none of the GPU's memory.
    probe = [sys.executable, "-c", "import torch; torch.cuda.init()"]
    has_gpu = subprocess.run(probe, capture_output=True).returncode == 0
    if not (has_gpu or options.tiny):
        sys.exit("torch sees no GPU. ARGS=--tiny rehearses this on the CPU.")
    chosen = options.part or options.default
    parts = {part for name in chosen for part in SETS.get(name, [name])}
    options.out.mkdir(parents=True, exist_ok=True)
    flags = [f"--out={options.out}", f"--scratch={options.scratch}", f"--kernels={options.kernels}"]
    outcomes = []
    for run in runs_for(parts, flags + ["--tiny"] * options.tiny):
        with (options.out / run.log).open("a", buffering=1) as log:
            say(log, f"== {run.name}\n")
            started = time.monotonic()
            is_skipped = run.name in SANITIZERS and not has_gpu
            outcome = "skipped" if is_skipped else follow(run, log, options.seconds)
            outcomes.append((run.name, outcome))
            say(log, f"== {run.name}: {outcome} after {time.monotonic() - started:.0f} s\n")
    print(*(f"{outcome:<12}{name}" for name, outcome in outcomes), sep="\n")
    print(f"The output is in {options.out}")
    sys.exit(any(outcome not in ("passed", "skipped") for _, outcome in outcomes))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make check-gpu ARGS=", description=__doc__)
    parser.add_argument("default", nargs="*", default=PARTS, help=argparse.SUPPRESS)
    parser.add_argument("--part", action="append", choices=[*PARTS, *SETS], help="default: all")
    parser.add_argument(
        "--out", type=Path, default=Path(".venv/gpu-results"), help="for the output"
    )
    parser.add_argument("--scratch", type=Path, default=SCRATCH, help="keeps the random weights")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each process")
    parser.add_argument("--kernels", choices=["auto", "torch"], default="auto")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, which needs no GPU")
    return parser.parse_args()


def follow(run, log, seconds):
    """A part that fails or hangs costs only itself."""
    try:
        process = subprocess.Popen(
            run.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | run.env | {"PYTHONUNBUFFERED": "1"},
            text=True,
            errors="replace",
            process_group=0,
        )
    except FileNotFoundError:
        say(log, f"{run.command[0]} is not on PATH\n")
        return "failed"
    copier = threading.Thread(target=lambda: [say(log, line) for line in process.stdout])
    copier.start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # Whatever it started must leave the GPU to the next part.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join()


def say(log, line):
    log.write(line)
    print(line, end="", flush=True)


if __name__ == "__main__":
    main()
