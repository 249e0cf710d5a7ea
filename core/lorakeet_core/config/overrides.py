"""The KV settings that can change while agents run, each by its key, such as `kv.ram.size`.

Values are normalised to one spelling, so that two can be compared as they are.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from lorakeet_core.config.settings import KvSettings, PoolSettings
from lorakeet_core.errors import quoted
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.common import TIERS, Overrides, SettingValue
from lorakeet_core.quantities import (
    duration_text,
    format_size,
    parse_duration,
    parse_size,
    size_text,
)
from lorakeet_core.validation import did_you_mean, explain

N = TypeVar("N", int, float)
Kind = Literal["switch", "size", "count", "duration"]
MAX_SIZE = 1024**6
MAX_COUNT = 10**9
MAX_SECONDS = 100 * 365 * 86400
DEVICE_SIZE = "kv.device.size"
_MOST_DIGITS = 20

_KINDS: dict[str, Kind] = {
    "enabled": "switch",
    "size": "size",
    "slots": "count",
    "min_tokens": "count",
    "free_floor": "size",
    "daily_write_budget": "size",
    "ttl": "duration",
}
# These words stand for "no value", since null asks for a reset.
_UNSET = {
    "device.size": "auto",
    "fast.daily_write_budget": "none",
    "cold.daily_write_budget": "none",
}


@dataclass(frozen=True)
class LiveSetting:
    tier: str
    attribute: str
    name: str
    kind: Kind
    help: str
    unset: str | None
    """The word that leaves the setting without a value, if that is allowed."""

    def read(self, pool: PoolSettings) -> SettingValue:
        tier = getattr(pool.kv, self.tier)
        if (value := getattr(tier, self.attribute)) is not None:
            return self.normalise(value)
        return self.unset or tier.path is not None  # By default, a disk with a path is enabled.

    def normalise(self, value: object) -> SettingValue:
        """Return the value's one spelling, or raise ValueError if it is of the wrong kind."""
        if isinstance(value, str) and value.strip().lower() == self.unset:
            return value.strip().lower()
        match self.kind:
            case "switch" if isinstance(value, bool):
                return value
            case "switch":
                raise ValueError("should be true or false")
            case "size":
                return size_text(_at_most(parse_size(value), MAX_SIZE, "1Ei"))
            case "duration":
                seconds = _at_most(parse_duration(value), MAX_SECONDS, "100 years")
                # Version 1 of the stored overrides has no unit above hours.
                return duration_text(seconds, days=False)
        if not (text := str(value).strip()).isascii() or not text.isdigit():
            raise ValueError(f"{quoted(value)} is not a whole number such as 256")
        if len(text) > _MOST_DIGITS:
            raise ValueError(f"should be at most {MAX_COUNT:,}, in at most {_MOST_DIGITS} digits")
        return _at_most(int(text), MAX_COUNT, f"{MAX_COUNT:,}")

    def as_written(self, value: SettingValue) -> SettingValue:
        """Return a normalised value as people write it, which is `7d` for `168h`."""
        return duration_text(parse_duration(value)) if self.kind == "duration" else value


def _live_settings() -> dict[str, LiveSetting]:
    found = {}
    for tier in TIERS:
        for attribute, field in type(getattr(KvSettings(), tier)).model_fields.items():
            if kind := _KINDS.get(attribute):
                name = field.alias or attribute
                unset = _UNSET.get(f"{tier}.{attribute}")
                setting = LiveSetting(tier, attribute, name, kind, field.description or "", unset)
                found[f"kv.{tier}.{name}"] = setting
    return found


LIVE_SETTINGS = _live_settings()


def configured(pool: PoolSettings) -> Overrides:
    return {key: setting.read(pool) for key, setting in LIVE_SETTINGS.items()}


def validate_overrides(
    pool: PoolSettings, overrides: Mapping[str, object]
) -> tuple[Overrides, dict[str, str]]:
    """Return the overrides that the pool can take, and why it cannot take each of the others."""
    usable = {}
    refusals = {}
    for key, value in overrides.items():
        try:
            usable[key] = _checked(pool, key, value)
        except ValueError as error:
            refusals[key] = str(error)
    return usable, refusals


def overridden(pool: PoolSettings, usable: Overrides) -> PoolSettings:
    return pool.model_copy(update={"kv": KvSettings.model_validate(_tree(pool, usable))})


def as_settings(overrides: Overrides) -> dict[str, dict[str, SettingValue | None]]:
    """Return the overrides as they would stand under `kv` in a config file."""
    tiers: dict[str, dict[str, SettingValue | None]] = {}
    for key, setting in LIVE_SETTINGS.items():
        if (value := overrides.get(key)) is not None:
            tier = tiers.setdefault(setting.tier, {})
            tier[setting.name] = None if value == setting.unset else setting.as_written(value)
    return tiers


def device_size_fault(size: SettingValue, agents: Iterable[AgentState | None]) -> str | None:
    """Say why `kv.device.size` cannot be `size`, or return None if it can.

    As an override it caps what agents have allocated. Once configured it is the allocation, which
    must hold a whole context.
    """
    up = [agent for agent in agents if agent and agent.info.device_bytes and _context_bytes(agent)]
    if not up:
        return "no agent is up to say what fits"
    if size == LIVE_SETTINGS[DEVICE_SIZE].unset:
        return "agents would allocate their default, which may not hold a whole context"
    allocated = min(a.info.device_bytes for a in up)
    longest = max(up, key=_context_bytes)
    if parse_size(size) > allocated:
        return f"agents allocated {format_size(allocated)}, and more takes a restart"
    if parse_size(size) < (least := _context_bytes(longest)):
        tokens = longest.info.max_model_len
        return f"it should be at least {size_text(least)}, to hold one context of {tokens:,} tokens"
    return None


def _context_bytes(agent: AgentState) -> int:
    """Return the KV bytes of the agent's longest context, or 0 if it has not said."""
    block_bytes = max((tier.block_bytes for tier in agent.gauges.tiers.values()), default=0)
    return -(-agent.info.max_model_len // BLOCK_TOKENS) * block_bytes


def _checked(pool: PoolSettings, key: str, value: object) -> SettingValue:
    if (setting := LIVE_SETTINGS.get(key)) is None:
        hint = did_you_mean(key, LIVE_SETTINGS)
        raise ValueError("it is no setting that can change live" + (f" ({hint})" if hint else ""))
    if key == DEVICE_SIZE and pool.engine == "vllm":
        raise ValueError("vLLM fixes its device cache at its start: configure it, and restart")
    normalised = setting.normalise(value)
    if normalised is True and getattr(getattr(pool.kv, setting.tier), "path", "") is None:
        raise ValueError(f"this disk has no folder: set kv.{setting.tier}.path, and restart")
    try:
        KvSettings.model_validate(_tree(pool, {key: normalised}))
    except ValidationError as error:
        raise ValueError(explain(error).partition(": ")[2]) from None
    return normalised


def _tree(pool: PoolSettings, overrides: Overrides) -> dict[str, Any]:
    tree = pool.kv.model_dump(by_alias=True)
    for tier, values in as_settings(overrides).items():
        tree[tier] |= values
    return tree


def _at_most(value: N, limit: int, shown: str) -> N:
    if value > limit:
        raise ValueError(f"should be at most {shown}")
    return value
