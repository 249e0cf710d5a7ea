"""Works out the settings that an import checks against, and writes them as YAML."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet_cli.importing.command_line import parse_command_line
from lorakeet_cli.importing.vllm_flags import translate
from lorakeet_cli.importing.yaml_text import yaml_text
from lorakeet_core.config.layers import build_settings, read_config_file
from lorakeet_core.config.settings import Settings
from lorakeet_core.config.user_files import decode_text
from lorakeet_core.errors import SetupError

# This stands where `up` has its demo's model, which no team's adapters were trained on.
_NO_MODEL = "\0"


@dataclass(frozen=True)
class SettingsPlan:
    settings: Settings
    is_from_vllm: bool = False
    modules: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def as_yaml(self) -> str:
        given = self.settings.model_dump(by_alias=True, exclude_unset=True)
        return yaml_text(given)


def plan_settings(
    command: str | None,
    config: Path | None,
    assignments: Sequence[str],
    model: str | None,
    pool: str,
) -> SettingsPlan:
    """Build the settings from a vLLM command line or a config file, then `--set`, then `model`."""

    def build(document: object, hint: str = "") -> Settings:
        settings = build_settings(
            document, assignments, model=model, default_model=_NO_MODEL, pool=pool
        )
        if settings.pool(pool).model == _NO_MODEL:
            raise SetupError(f"give the adapters' base model with --model{hint}")
        return settings

    if command is None:
        if config:
            return SettingsPlan(build(read_config_file(config)))
        return SettingsPlan(build({"pools": {pool: {"model": _NO_MODEL}}}))
    if config:
        raise SetupError("--vllm and --config both give the settings: drop one, and use --set")
    found = translate(parse_command_line(_read_standard_input() if command == "-" else command))
    own = {"model": _NO_MODEL} | found.pool
    if model and own["model"] not in (model, _NO_MODEL):
        own.setdefault("servedNames", [own["model"]])  # Clients know it by vLLM's name for it.
    why_none = found.left_behind.get("--model", "it goes right after `vllm serve`")
    settings = build({"pools": {pool: own}}, f", or in the vLLM command line ({why_none})")
    notes = [f"Not carried over: {what}: {why}" for what, why in found.left_behind.items()]
    if found.passed_on:
        flags = ", ".join(flag.spelling for flag in found.passed_on)
        notes.append(f"Passed on to vLLM unchecked, in vllm.extraArgs: {flags}")
    return SettingsPlan(settings, True, found.modules, notes)


def _read_standard_input() -> str:
    try:
        return decode_text(sys.stdin.buffer.read())
    except UnicodeDecodeError:
        raise SetupError("the vLLM command line is not UTF-8 or UTF-16 text") from None
