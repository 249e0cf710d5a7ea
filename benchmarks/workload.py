"""What `make bench` asks of every engine, and what it gets back."""

from dataclasses import dataclass
from pathlib import Path

from support.models import SMOLLM, make_adapter, random_prompt

ADAPTERS = 8
RANK = 16
REQUESTS = 16
TOKENS_IN = 256
TOKENS_OUT = 64
LONG_PROMPT = 1024
VOCABULARY = 49_152


@dataclass(frozen=True)
class Request:
    """For a greedy reply of exactly `count` tokens. With no adapter, from the base model."""

    adapter: str | None
    prompt: list[int]
    count: int


@dataclass(frozen=True)
class Reply:
    text: str
    arrivals: list[float]
    """When each piece came, in seconds since the batch was sent. A piece is usually one token."""


def make_adapters(folder: Path, count: int) -> dict[str, Path]:
    return {
        f"adapter-{seed}": make_adapter(SMOLLM, folder / f"adapter-{seed}", seed, RANK, 0.02)
        for seed in range(count)
    }


def new_request(adapter: str | None, seed: str, length=TOKENS_IN, count=TOKENS_OUT) -> Request:
    """Another seed gives a prompt of which nothing is cached."""
    return Request(adapter, random_prompt(length, seed, VOCABULARY), count)
