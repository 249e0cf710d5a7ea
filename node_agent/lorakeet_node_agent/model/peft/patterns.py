"""Matches a tenant's regular expressions in a child process, since one may never finish."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterator

from lorakeet_core.errors import AdapterRefused, quoted

CPU_SECONDS = 2
MEMORY_BYTES = 128 * 1024**2
# Longer payloads are not cached, or the cache could hold hundreds of megabytes.
_CACHED_CHARACTERS = 256 * 1024

# The child uses Python's `re`, as PEFT does. It prints a line for each pattern, which shows where
# it got stuck. A line has a bit for each path, so that it is small whatever matches. It is in
# hex, since Python limits the digits of a decimal number.
_MATCHER = f"""
import json, re, resource, signal, sys
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_BYTES}, resource.getrlimit(resource.RLIMIT_AS)[1]))
signal.setitimer(signal.ITIMER_PROF, {CPU_SECONDS})
patterns, paths = json.load(sys.stdin)
for pattern in patterns:
    try:
        matches = map(re.compile(pattern).fullmatch, paths)
        found = [hex(sum(1 << index for index, match in enumerate(matches) if match))]
    except Exception as error:
        found = getattr(error, "msg", type(error).__name__)[:100]
    print(json.dumps(found), flush=True)
"""


def match_paths(
    option: str, patterns: dict[str, str], paths: tuple[str, ...]
) -> Iterator[list[str]]:
    """Yield the paths that each pattern matches. `patterns` maps the user's text to a regex."""
    if not patterns:
        return iter(())
    payload = json.dumps([list(patterns.values()), paths])
    match = _cached_match if len(payload) <= _CACHED_CHARACTERS else _match
    try:
        masks = match(payload, len(patterns))
    except _BadPattern as error:
        index, fault = error.args
        pattern = quoted(list(patterns)[index])
        raise AdapterRefused(
            "InvalidConfig", f"the pattern {pattern} in {option} {fault}: list the modules by name"
        ) from None
    return ([path for index, path in enumerate(paths) if mask >> index & 1] for mask in masks)


class _BadPattern(Exception):
    """A pattern that is invalid or too slow. The arguments are its index and its fault."""


def _match(payload: str, count: int) -> list[int]:
    child = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _MATCHER],
        input=payload,
        capture_output=True,
        text=True,
        check=False,
    )
    results = [json.loads(line) for line in child.stdout.split("\n")[:-1]]
    for index, found in enumerate(results):
        if isinstance(found, str):
            raise _BadPattern(index, f"is not a regular expression ({found})")
    if len(results) < count:
        raise _BadPattern(len(results), f"is still matching after {CPU_SECONDS} s")
    return [int(mask, 16) for (mask,) in results]


_cached_match = functools.lru_cache(maxsize=64)(_match)
