"""What happened in a soak. Times are `time.monotonic()`."""

import math
from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Request:
    model: str
    router_pid: int
    sent: float
    ended: float = math.inf
    status: int | None = None
    id: str = ""
    agent: str = ""
    revision: str | None = None
    error: str = ""
    """The API's error code, or `connection` if the connection broke."""
    detail: str = ""
    has_hung_up: bool = False
    tokens: int = 0
    """How many of its tokens the reference checked."""
    near_ties: int = 0
    wrong: str = ""


@dataclass
class Change:
    """A model's new revision, or with None its deletion."""

    model: str
    revision: str | None
    began: float
    done: float = math.inf
    """When the Adapter was Ready, or when every router answered 404."""


@dataclass
class Fault:
    kind: str
    began: float
    ended: float = math.inf
    """When the cluster had recovered."""
    pod: str = ""
    pid: int | None = None
    pins: frozenset = frozenset()
    """The pins that the pod held as the fault began."""


@dataclass(slots=True)
class PinSample:
    asked: float
    answered: float
    pins: dict
    """Each agent's pins, or None for an agent that the router could not hear."""


@dataclass(slots=True)
class MemorySample:
    time: float
    component: str
    pod: str
    pid: int
    bytes: int


@dataclass
class History:
    began: float = 0.0
    ended: float = math.inf
    requests: list = field(default_factory=list)
    changes: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    pins: list = field(default_factory=list)
    memory: list = field(default_factory=list)
    hit_tokens: Counter = field(default_factory=Counter)
    disk_faults: Counter = field(default_factory=Counter)
    pauses: dict = field(default_factory=dict)
    """How many replies each agent has paused for another tenant, by its pid."""
    crashes: list = field(default_factory=list)
    """The tracebacks of the test's own threads, such as of a wait for recovery that ran out."""
