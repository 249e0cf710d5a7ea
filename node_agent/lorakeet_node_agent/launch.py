"""How `lorakeet up` starts an agent: a `Launch` on its standard input, a `Launched` back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    name: str
    settings: dict[str, Any]
    """The pool's, as `PoolSettings` reads them."""
    model_dir: str
    state_dir: str
    token: str
    threads: int
    device_index: int


@dataclass(frozen=True)
class Launched:
    url: str = ""
    error: str = ""
