"""How long work takes on one agent."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, ValidationError

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.schema import Schema, explain
from lorakeet_core.settings import GIB, Size
from lorakeet_core.user_files import read_json_object

Seconds = Annotated[float, Field(ge=0, le=3600)]
Bytes = Annotated[Size, Field(ge=1)]
_ADAPTER_RATES = {"adapterFetch": "fetch", "adapterRead": "read", "adapterCopy": "copy"}


class Profile(Schema):
    """The defaults are an estimate for Llama-3-8B on an H100. docs/sizing.md derives them."""

    step: Annotated[Seconds, Field(gt=0)] = 7e-3
    decode_token: Seconds = 70e-6
    context_token: Seconds = 52e-9
    prefill_token: Annotated[Seconds, Field(gt=0)] = 32e-6
    prefill_pair: Seconds = 1.3e-9
    overhead: Seconds = 5e-3
    step_tokens: int = Field(default=4096, ge=BLOCK_TOKENS, le=2**20)
    kv_token_bytes: Annotated[Bytes, Field(ge=256, le=GIB)] = 128 * 1024
    device_bytes: Bytes = 50 * GIB
    ram_bandwidth: Bytes = 25 * 10**9
    fast_bandwidth: Bytes = 6 * 10**9
    cold_bandwidth: Bytes = 10**9
    adapter_bytes: Bytes = 80 * 1024**2
    adapter_fetch: Seconds = 0.5
    adapter_read: Seconds = 0.2
    adapter_copy: Seconds = 0.01

    def step_seconds(self, prefill: int, pairs: float, decoding: int, context: int) -> float:
        """Reading the weights hides behind the arithmetic, once there is enough of that."""
        products = max(self.step - self.decode_token * bool(decoding), prefill * self.prefill_token)
        attention = pairs * self.prefill_pair + context * self.context_token
        return products + decoding * self.decode_token + attention


def read_profile(path: Path) -> Profile:
    """Its own keys, or what `lorakeet status --json` prints."""
    try:
        content = read_json_object(path)
        return Profile.model_validate(_measured(content) if "agents" in content else content)
    except ValidationError as error:
        cause = explain(error)
    except ValueError as error:
        cause = str(error)
    except (LookupError, TypeError):
        cause = "it is not the state of this release of Lorakeet"
    raise SetupError(f"the profile {quoted(str(path))} cannot be used: {cause}")


def _measured(state: dict[str, Any]) -> dict[str, Any]:
    """Agents' rates include attention, at the lengths that they have been serving."""
    if not (agents := [agent for agent in state["agents"] if agent["ready"]]):
        raise ValueError("it has no agent that is up")
    if len({agent["pool"] for agent in agents}) > 1:
        raise ValueError("it has several pools: keep the agents of one")

    def mean(values: list[float | None]) -> float | None:
        return fmean(known) if (known := [value for value in values if value]) else None

    def rate(name: str) -> float | None:
        return mean([agent["rates"][name] for agent in agents])

    tiers = agents[0]["tiers"]
    if not (token_bytes := tiers["ram"]["blockBytes"] // BLOCK_TOKENS):
        raise ValueError("its engine is not the built-in one, which alone is simulated")
    profile = {name: rate(name) for name in ("step", "decodeToken", "prefillToken")}
    # What has not been measured yet is None, and keeps the estimate.
    profile |= {key: rate(name) for key, name in _ADAPTER_RATES.items()}
    for tier in ("ram", "fast", "cold"):
        seconds = mean([agent["tiers"][tier]["restoreToken"] for agent in agents])
        profile[f"{tier}Bandwidth"] = seconds and round(token_bytes / seconds)
    sizes = {"kvTokenBytes": token_bytes, "deviceBytes": tiers["device"]["size"]}
    steps = {"contextToken": 0, "prefillPair": 0, "stepTokens": agents[0]["stepTokens"]}
    return profile | sizes | steps
