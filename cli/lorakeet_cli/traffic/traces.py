"""Traces in Mooncake's format: a line of JSON for each request, with block ids and no text."""

import gzip
import io
import itertools
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorakeet_core.errors import SetupError, quoted

MAX_REQUESTS = 2_000_000
MAX_IDS = 50_000_000
MAX_TOKENS = 2**24
MAX_RANK = 1024

MAX_LINE_CHARACTERS = 32 * 1024**2
# Mooncake's block size comes first. A trace's lengths and numbers of ids show which one it has.
BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024, 2048, 4096)
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True, slots=True)
class Request:
    at: float
    """The request's arrival, in seconds after the first one's."""
    input_length: int
    output_length: int
    blocks: tuple[int, ...]
    """An id for each block of the prompt. The last block may be partly full."""
    adapter: str | None = None
    invocation_start: int | None = None
    """The position in the prompt where the adapter comes on, if it is an activated one."""


@dataclass(frozen=True)
class Trace:
    """Requests in their order of arrival."""

    requests: list[Request]
    block_tokens: int
    ranks: Mapping[str, int] = field(default_factory=dict)
    """The ranks of the adapters, where they are known."""

    @property
    def seconds(self) -> float:
        return self.requests[-1].at

    @property
    def adapters(self) -> list[str]:
        """Return the adapters that the requests name, with the busiest first."""
        uses = Counter(each.adapter for each in self.requests if each.adapter)
        return [adapter for adapter, _ in uses.most_common()]

    def sped_up(self, factor: float) -> "Trace":
        return replace(self, requests=[replace(r, at=r.at / factor) for r in self.requests])

    def part(self, start: int, end: int | None) -> "Trace":
        requests = self.requests[start:end]
        return replace(self, requests=[replace(r, at=r.at - requests[0].at) for r in requests])

    def best_hit_rate(self) -> float:
        """Return the share of prompt tokens that one cache without a limit would serve."""
        seen: dict[tuple[object, int], int] = {}
        numbers = itertools.count()
        hits = 0
        for request in self.requests:
            start = request.invocation_start
            parent: object = request.adapter if start is None else None
            reusable = (request.input_length - 1) // self.block_tokens
            whole = request.blocks[: request.input_length // self.block_tokens]
            for index, block in enumerate(whole):
                if start is not None and index == start // self.block_tokens:
                    parent = parent, request.adapter, start
                if index < reusable and (parent, block) in seen:
                    hits += 1
                parent = seen.setdefault((parent, block), next(numbers))
        return hits * self.block_tokens / sum(each.input_length for each in self.requests)


def read_trace(path: Path) -> Trace:
    try:
        return _read(path)
    except OSError as error:
        cause = error.strerror or str(error)
    except (EOFError, zlib.error):
        cause = "its gzip is cut short or damaged"
    except UnicodeError:
        cause = "it is not UTF-8 or UTF-16 text"
    except ValueError as error:
        cause = str(error)
    raise SetupError(f"the trace {quoted(str(path))} cannot be read: {cause}")


def write_trace(trace: Trace, path: Path) -> None:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
            for each in trace.requests:
                line = {
                    "timestamp": round(each.at * 1000, 3),
                    "input_length": each.input_length,
                    "output_length": each.output_length,
                    "hash_ids": each.blocks,
                    "adapter": each.adapter,
                }
                if each.adapter and each.adapter in trace.ranks:
                    line["rank"] = trace.ranks[each.adapter]
                if each.invocation_start is not None:
                    line["invocation_start"] = each.invocation_start
                print(json.dumps(line), file=file)
    except OSError as error:
        raise SetupError(f"{quoted(str(path))} cannot be written: {error.strerror}") from None


def _read(path: Path) -> Trace:
    fresh = itertools.count()
    numbers: dict[int | str, int] = defaultdict(fresh.__next__)
    requests: list[Request] = []
    ranks: dict[str, int] = {}
    sizes = list(BLOCK_SIZES)
    ids = 0
    for number, line in _parsed_lines(path):
        tokens = line.input_length
        count = len(line.hash_ids)
        expected = sizes[0]
        sizes = [size for size in sizes if tokens // size <= count <= math.ceil(tokens / size)]
        if not sizes:
            raise ValueError(
                f"line {number} has {count} hash_ids for {tokens} tokens, "
                f"and not one for each {expected}"
            )
        ids += count
        if ids > MAX_IDS or len(requests) == MAX_REQUESTS:
            raise ValueError(f"it has over {MAX_REQUESTS:,} requests or {MAX_IDS:,} hash_ids")
        blocks = tuple(numbers[each] for each in line.hash_ids)
        # A request that got no token had its prefill all the same.
        reply = max(line.output_length, 1)
        _check_adapter(number, line, ranks)
        adapter = line.adapter or None
        start = line.invocation_start
        requests.append(Request(line.timestamp, tokens, reply, blocks, adapter, start))
    if not requests:
        raise ValueError("it has no requests")
    requests.sort(key=lambda each: each.at)
    size = sizes[0]
    first_at = requests[0].at
    for index, each in enumerate(requests):
        rest = (next(fresh),) if len(each.blocks) * size < each.input_length else ()
        requests[index] = replace(each, at=(each.at - first_at) / 1000, blocks=each.blocks + rest)
    return Trace(requests, size, ranks)


def _check_adapter(number: int, line: Any, ranks: dict[str, int]) -> None:
    """Check what a line says of its adapter, and add its rank to `ranks`."""
    start = line.invocation_start
    if not line.adapter and (line.rank or start is not None):
        raise ValueError(f"line {number} has a rank or an invocation_start, but no adapter")
    if start is not None and start >= line.input_length:
        raise ValueError(f"line {number}: invocation_start must be less than input_length")
    if line.rank and (known := ranks.setdefault(line.adapter, line.rank)) != line.rank:
        raise ValueError(f"line {number}: {quoted(line.adapter)} had rank {known} until here")


def _parsed_lines(path: Path) -> Iterator[tuple[int, Any]]:
    # This module is imported for `lorakeet --help`, which should not wait for pydantic.
    from pydantic import BaseModel, Field, StrictInt, StrictStr, ValidationError

    class Line(BaseModel, allow_inf_nan=False):
        timestamp: float = Field(ge=0, le=1e15)
        input_length: int = Field(ge=1, le=MAX_TOKENS)
        output_length: int = Field(ge=0, le=MAX_TOKENS)
        hash_ids: list[StrictInt | StrictStr]
        adapter: str | None = Field(default=None, max_length=512)
        rank: int | None = Field(default=None, ge=1, le=MAX_RANK)
        invocation_start: int | None = Field(default=None, ge=0)

    for number, text in _lines(path):
        if text.startswith("version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer: run `git lfs pull`")
        try:
            yield number, Line.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"]:
                raise ValueError(f"line {number}: {first['loc'][0]}: {first['msg']}") from None
            raise ValueError(f"line {number} is not one JSON object: {quoted(text[:60])}") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        with io.TextIOWrapper(data, json.detect_encoding(data.peek(4))) as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, text in enumerate(lines, 1):
                if len(text) > MAX_LINE_CHARACTERS:
                    raise ValueError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters")
                # Files joined with `cat` each bring their own byte order mark.
                if text := text.lstrip("\ufeff").strip():
                    yield number, text
