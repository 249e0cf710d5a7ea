"""How long work takes on one simulated agent, and how much memory it has."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from lorakeet_core.config.settings import GIB, MAX_COUNT, Size
from lorakeet_core.config.user_files import read_json_object
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.quantities import parse_duration
from lorakeet_core.validation import Schema, explain
from lorakeet_node_agent.admission.adapter_memory import MIN_AUTO_SLOTS, auto_max_seqs

Seconds = Annotated[float, Field(ge=0, le=3600), BeforeValidator(parse_duration)]
Bytes = Annotated[Size, Field(ge=1)]
_ADAPTER_RATES = {"adapterFetch": "fetch", "adapterRead": "read", "adapterCopy": "copy"}
# A profile's `deviceBytes` is the KV that fits beside this many adapters of this rank.
_REFERENCE_SLOTS = 8
_REFERENCE_RANK = 64


class Profile(Schema):
    """The defaults estimate Llama-3-8B on an H100. docs/guides/sizing.md derives them."""

    step: Annotated[Seconds, Field(gt=0)] = 7e-3
    decode_token: Seconds = 36.5e-6
    adapter_step: Seconds = 33.5e-6
    context_token: Seconds = 52e-9
    prefill_token: Annotated[Seconds, Field(gt=0)] = 32e-6
    prefill_pair: Seconds = 1.3e-9
    overhead: Seconds = 5e-3
    step_tokens: int = Field(default=4096, ge=BLOCK_TOKENS, le=2**20)
    max_seqs: int = Field(default=auto_max_seqs(on_gpu=True), ge=1, le=MAX_COUNT)
    kv_token_bytes: Annotated[Bytes, Field(ge=256, le=GIB)] = 128 * 1024
    device_bytes: Bytes = 50 * GIB
    adapter_room: Bytes | None = None
    ram_bandwidth: Bytes = 25 * 10**9
    fast_bandwidth: Bytes = 6 * 10**9
    cold_bandwidth: Bytes = 10**9
    adapter_bytes: Bytes = 80 * 1024**2
    adapter_rank: int = Field(default=16, ge=1, le=1024)
    adapter_fetch: Seconds = 0.5
    adapter_read: Seconds = 0.2
    adapter_copy: Seconds = 0.01

    @model_validator(mode="before")
    @classmethod
    def _count_adapters_once(cls, data: Any) -> Any:
        """Take a `decodeToken` that comes without `adapterStep` to include its adapter."""
        is_measured = isinstance(data, dict) and data.get("decodeToken") is not None
        return {"adapterStep": 0} | data if is_measured else data

    @property
    def total_bytes(self) -> int:
        """The device's memory for KV and adapters together."""
        return self.device_bytes + _REFERENCE_SLOTS * self.bytes_at(_REFERENCE_RANK)

    def bytes_at(self, rank: int) -> int:
        return -(-self.adapter_bytes * rank // self.adapter_rank)

    def step_seconds(
        self, prefill: int, pairs: float, decoding: int, context: int, adapter_bytes: int
    ) -> float:
        """Time a step. Reading the weights hides behind the arithmetic, if there is enough."""
        weights = self.step - self.decode_token if decoding else self.step
        products = max(weights, prefill * self.prefill_token)
        attention = pairs * self.prefill_pair + context * self.context_token
        adapters = adapter_bytes / self.adapter_bytes * self.adapter_step
        return products + decoding * self.decode_token + attention + adapters


def read_profile(path: Path) -> Profile:
    """Read a profile's own keys, or the output of `lorakeet status --json`."""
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
    """Make a profile from agents' rates, which already include attention at their usual lengths."""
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
    # The KV cache's size is what the adapters had left it, so they get memory of their own.
    room = MIN_AUTO_SLOTS * Profile().bytes_at(_REFERENCE_RANK)
    return profile | sizes | steps | {"maxSeqs": agents[0]["maxSeqs"], "adapterRoom": room}
