"""Turns vLLM's flags into a pool's settings, and says which cannot be carried over."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from lorakeet_cli.importing.command_line import CommandLine, Flag, flags_in_file
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.user_files import read_user_text
from lorakeet_core.config.vllm_arguments import REFUSED_ARGUMENTS, check_argument
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.text.chat_template import is_jinja
from lorakeet_core.types import Json
from lorakeet_core.validation import explain

_ALWAYS_ON = ("enable-lora", "enable-prefix-caching", "enable-prompt-tokens-details")
# An agent's vLLM would not start with one of these.
_REMOVED = (
    "disable-log-requests lora-extra-vocab-size enable-lora-bias long-lora-scaling-factors "
    "guided-decoding-backend swap-space num-scheduler-steps max-seq-len-to-capture task device "
    "use-v2-block-manager rope-scaling rope-theta disable-frontend-multiprocessing "
    "enable-reasoning worker-use-ray preemption-mode tokenizer-pool-size disable-async-output-proc"
)
_NOT_CARRIED = dict.fromkeys(_REMOVED.split(), "vLLM no longer has it") | {
    "api-key": "give clients API keys, which are Secrets",
    "hf-token": "it is a credential: set HF_TOKEN for the agents",
    "max-cpu-loras": "the agent keeps adapters in RAM: set adapters.ramSize",
    "middleware": "clients call the router, and only the agent calls vLLM",
}
_FAMILIES = {"ssl-": "host", "enable-ssl-": "host", "data-parallel-": "dp", "dp": "dp"}
_SHELL_VARIABLE = re.compile(r"\$[{(]?\w+[})]?")


def _number(text: str) -> int:
    """Read a number as vLLM does: 32k is 32,000, and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT])|-?\d{1,20}", text.strip())):
        raise ValueError(f"{quoted(text)} is not a whole number")
    if not found[2]:
        return int(text)
    base = 1024 if found[2].isupper() else 1000
    return int(float(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def _length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else _number(text)


def _dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def _template(text: str) -> str:
    return text if is_jinja(text) else read_user_text(Path(text))


_SETTINGS: dict[str, tuple[str, Callable[[str], object]]] = {
    "model": ("model", str),
    "dtype": ("dtype", _dtype),
    "max-loras": ("slots", _number),
    "max-lora-rank": ("maxRank", _number),
    "max-num-seqs": ("maxSeqs", _number),
    "max-model-len": ("maxModelLen", _length),
    "kv-cache-memory-bytes": ("kv.device.size", _number),
    "tensor-parallel-size": ("vllm.tensorParallelSize", _number),
    "chat-template": ("chatTemplate", _template),
}


@dataclass
class Translation:
    pool: Json = field(default_factory=lambda: {"engine": "vllm"})
    modules: dict[str, str] = field(default_factory=dict)
    """The path of each of --lora-modules, by its name."""
    passed_on: list[Flag] = field(default_factory=list)
    left_behind: dict[str, str] = field(default_factory=dict)
    """Why each flag or variable is not carried over. Its value, which may be a key, is not kept."""


def translate(command: CommandLine) -> Translation:
    result = Translation()
    for variable in command.variables:
        result.left_behind[variable] = "if vLLM still needs it, set it in the agents' environment"
    for flag in _with_config_files(command.flags, result):
        try:
            _carry_over(flag, result)
        except ValidationError as error:
            result.left_behind[flag.spelling] = explain(error)
        except ValueError as error:
            result.left_behind[flag.spelling] = str(error)
    if arguments := [word for flag in result.passed_on for word in flag.words]:
        result.pool = _with_key(result.pool, "vllm.extraArgs", arguments)
    return result


def _with_config_files(flags: list[Flag], result: Translation) -> list[Flag]:
    """Put the flags of --config first, since those on the command line override them."""
    from_files: list[Flag] = []
    for path in (path for flag in flags if flag.name == "config" for path in flag.values):
        try:
            from_files += flags_in_file(Path(path))
        except SetupError as error:
            result.left_behind["--config"] = str(error)
    return from_files + [flag for flag in flags if flag.name != "config"]


def _carry_over(flag: Flag, result: Translation) -> None:
    """Put one flag into the result, or raise ValueError with the reason why not."""
    if flag.name == "lora-modules":
        result.modules = dict(map(_module, filter(None, flag.values)))
    elif flag.name == "served-model-name":
        _refuse_variables(flag)
        _set(result, "servedNames", flag.values)
    elif flag.name in _SETTINGS:
        key, convert = _SETTINGS[flag.name]
        _refuse_variables(flag)
        if len(flag.values) != 1:
            raise ValueError(f"it takes one value, and has {len(flag.values)}")
        if (value := convert(flag.values[0])) is not None:
            _set(result, key, value)
    elif flag.name not in _ALWAYS_ON:
        _refuse_unless_passed_on(flag)
        result.passed_on.append(flag)


def _refuse_unless_passed_on(flag: Flag) -> None:
    name = flag.name.partition(".")[0].removeprefix("no-")
    like = next((like for start, like in _FAMILIES.items() if name.startswith(start)), name)
    if cause := _NOT_CARRIED.get(name) or REFUSED_ARGUMENTS.get(like):
        raise ValueError(cause)
    check_argument(flag.spelling)
    _refuse_variables(flag)


def _refuse_variables(flag: Flag) -> None:
    for value in flag.values:
        if not is_jinja(value) and (variable := _SHELL_VARIABLE.search(value)):
            raise ValueError(f"write the value of {variable[0]} in its place")


def _module(text: str) -> tuple[str, str]:
    """Read `name=path`, or the JSON form. To go on without an adapter would hide its loss."""
    name: object
    path: object
    if text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = {}
        name, path = fields.get("name"), fields.get("path")
    else:
        name, _, path = text.partition("=")
    if not (name and path and isinstance(name, str) and isinstance(path, str)) or "\0" in path:
        raise SetupError(
            f"--lora-modules has {quoted(text)}, which is not NAME=PATH, "
            "or JSON in quotes with a name and a path"
        )
    return name, path


def _set(result: Translation, key: str, value: object) -> None:
    pool = _with_key(result.pool, key, value)
    PoolSettings.model_validate({"model": "any"} | pool)
    result.pool = pool


def _with_key(tree: Json, key: str, value: object) -> Json:
    first, _, rest = key.partition(".")
    return tree | {first: _with_key(tree.get(first, {}), rest, value) if rest else value}
