"""Matches a tenant's regular expressions in a child process, since one may never finish."""

import functools
import json
import subprocess
import sys

from lorakeet_core.errors import AdapterRefused, quoted

CPU_SECONDS = 2
MEMORY_BYTES = 512 * 1024**2

# With Python's own `re`, as in PEFT. A line for each pattern shows which one it was on.
_MATCHER = f"""
import json, re, resource, signal, sys
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_BYTES}, resource.getrlimit(resource.RLIMIT_AS)[1]))
signal.setitimer(signal.ITIMER_PROF, {CPU_SECONDS})
patterns, paths = json.load(sys.stdin)
for pattern in patterns:
    try:
        found = list(filter(re.compile(pattern).fullmatch, paths))
    except Exception as error:
        found = getattr(error, "msg", type(error).__name__)
    print(json.dumps(found), flush=True)
"""


def match_paths(option: str, patterns: dict[str, str], paths: tuple[str, ...]) -> list[list[str]]:
    """The paths that each matches. `patterns` maps what the user wrote to a whole expression."""
    if not patterns:
        return []
    try:
        return _match(tuple(patterns.values()), paths)
    except _BadPattern as error:
        index, fault = error.args
        pattern = quoted(list(patterns)[index])
        raise AdapterRefused(
            "InvalidConfig", f"the pattern {pattern} in {option} {fault}: list the modules by name"
        ) from None


class _BadPattern(Exception):
    pass


@functools.lru_cache(maxsize=64)
def _match(patterns: tuple[str, ...], paths: tuple[str, ...]) -> list[list[str]]:
    child = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _MATCHER],
        input=json.dumps([patterns, paths]),
        capture_output=True,
        text=True,
        check=False,
    )
    results = [json.loads(line) for line in child.stdout.split("\n")[:-1]]
    for index, found in enumerate(results):
        if isinstance(found, str):
            raise _BadPattern(index, f"is not a regular expression ({found[:100]})")
    if len(results) < len(patterns):
        raise _BadPattern(len(results), f"is still matching after {CPU_SECONDS} s")
    return results
