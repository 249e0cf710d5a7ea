"""Shows the tier settings, and passes changes of them to the operator."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Annotated

import yaml
from pydantic import Field, JsonValue, TypeAdapter, ValidationError

from lorakeet_core.config.overrides import (
    DEVICE_SIZE,
    LIVE_SETTINGS,
    as_settings,
    device_size_fault,
)
from lorakeet_core.errors import BadRequest, BadSettings, RequestError, Unavailable, error_from
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import Catalog, PoolTiers
from lorakeet_core.protocol.common import Overrides, SettingValue
from lorakeet_core.protocol.desired_state import OverrideRequest, OverrideResponse
from lorakeet_core.types import Json
from lorakeet_router.fleet.fleet import Fleet

# These two must add up to less than CHANGE_TIMEOUT_MS in ui/api.js.
OPERATOR_SECONDS = 25.0
CATALOG_SECONDS = 5.0
MAX_CHANGES = 100

Operator = Callable[[OverrideRequest], Awaitable[OverrideResponse]]
_CHANGES: TypeAdapter[dict[str, JsonValue]] = TypeAdapter(
    Annotated[dict[str, JsonValue], Field(max_length=MAX_CHANGES)]
)


def describe_settings(fleet: Fleet) -> Json:
    catalog = fleet.catalog or Catalog()
    pools = []
    for pool, tiers in catalog.tiers.items():
        states = {a.name: fleet.live.get(a) for a in catalog.agents if a.pool == pool}
        agents = [_agent(name, state, tiers) for name, state in states.items()]
        lines = _config_snippets(pool, tiers.overrides, states.values())
        settings = {"settings": _settings(tiers), "ignored": _ignored(tiers)}
        pools.append({"name": pool, **settings, **lines, "agents": agents})
    return {"pools": pools}


async def change_settings(pool: str, body: bytes, fleet: Fleet, operator: Operator) -> None:
    try:
        changes = {key: _scalar(value) for key, value in _CHANGES.validate_json(body).items()}
    except ValidationError:
        example = '{"kv.ram.size": "8Gi"}'
        raise BadRequest(f"the body is up to {MAX_CHANGES} settings, as in {example}") from None
    try:
        async with asyncio.timeout(OPERATOR_SECONDS):
            answer = await operator(OverrideRequest(pool, changes))
    except (RequestError, TimeoutError):
        raise Unavailable(
            "the operator does not answer, and settings cannot change without it. "
            "If the change did reach it, it may yet be saved"
        ) from None
    if answer.failure:
        raise error_from(answer.failure)
    if answer.refusals:
        raise BadSettings(answer.refusals)
    # With Redis down the change holds all the same, and shows later.
    with suppress(TimeoutError):
        async with asyncio.timeout(CATALOG_SECONDS):
            while fleet.directory.catalog.stamp < answer.stamp:
                await fleet.changed.wait()


def _scalar(value: JsonValue) -> SettingValue | None:
    """Pass a value on as text. The operator parses numbers, and names the key of a bad value."""
    return value if value is None or isinstance(value, bool) else str(value)


def _settings(tiers: PoolTiers) -> list[Json]:
    values = tiers.configured | tiers.overrides
    return [
        {
            "key": key,
            "tier": setting.tier,
            "name": setting.name,
            "kind": setting.kind,
            "help": setting.help,
            "unset": setting.unset,
            "configured": tiers.configured[key],
            "override": tiers.overrides.get(key),
            "value": values[key],
            "written": {
                "configured": setting.as_written(tiers.configured[key]),
                "value": setting.as_written(values[key]),
            },
        }
        for key, setting in LIVE_SETTINGS.items()
        if key in tiers.configured
    ]


def _ignored(tiers: PoolTiers) -> list[Json]:
    return [
        {"key": key, "value": value, "cause": tiers.ignored_because[key]}
        for key, value in tiers.ignored.items()
    ]


def _config_snippets(pool: str, overrides: Overrides, agents: Iterable[AgentState | None]) -> Json:
    """Return the YAML values and the flags that would make a pool's overrides permanent."""
    note = ""
    # The size was checked when it was set, but the model or its context may have changed since.
    if DEVICE_SIZE in overrides and (fault := device_size_fault(overrides[DEVICE_SIZE], agents)):
        overrides = {key: value for key, value in overrides.items() if key != DEVICE_SIZE}
        note = f"# {DEVICE_SIZE} is left out: {fault}\n"
    kv = as_settings(overrides)
    flags = (
        f"--set pools.{pool}.kv.{tier}.{name}={yaml.safe_dump([value])[2:].strip()}"
        for tier, values in kv.items()
        for name, value in values.items()
    )
    values = yaml.safe_dump({"pools": {pool: {"kv": kv}}}, sort_keys=False) if kv else ""
    return {"values": note + values, "flags": " ".join(flags)}


def _agent(name: str, state: AgentState | None, tiers: PoolTiers) -> Json:
    own = tiers.configured
    return {
        "name": name,
        "ready": state is not None,
        "applied": state is not None and own | state.tuning.applied == own | tiers.overrides,
        "refusals": state.tuning.refusals if state else {},
    }
