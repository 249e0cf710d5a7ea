"""The HTTP paths, limits and small types that several of the messages share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

DESIRED_PATH = "/v1/desired"
LINK_PATH = "/v1/link"
STATE_PATH = "/v1/state"
TOKENIZERS_PATH = "/v1/tokenizers"
SAMPLING_DEFAULTS_PATH = "/v1/sampling-defaults"
REVISIONS_PATH = "/v1/revisions"
OVERRIDES_PATH = "/v1/overrides"
PURGES_PATH = "/v1/purges"

MAX_VOCAB_SIZE = 2**20

DEVICE = "device"
TIERS = (DEVICE, "ram", "fast", "cold")

# An agent writes to each open stream this often, so a longer silence means that it is gone.
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0

SettingValue = bool | int | str
Overrides = dict[str, SettingValue]
"""One pool's live KV settings, by the keys of `config.overrides.LIVE_SETTINGS`."""
AdapterLocation = Literal["absent", "disk", "ram", "slot"]
"""The fastest place in which an agent has an adapter. A slot is on the device."""

# Routers divide by these numbers and average them, so one agent's bad value could stop a pool.
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
FatalFiles = tuple[tuple[str, Seconds], ...]
"""Files whose reading killed an agent, each with the Unix time until which it is refused."""


@dataclass(frozen=True, order=True)
class Stamp:
    """Orders catalogs and desired states: by the leader's term, then by its own count."""

    term: int = 0
    sequence: int = 0
