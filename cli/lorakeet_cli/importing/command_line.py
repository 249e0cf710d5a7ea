"""Takes apart a vLLM command line as people paste it: from a script, `docker run` or a pod."""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet_core.config.layers import read_config_file
from lorakeet_core.config.vllm_arguments import REFUSED_ARGUMENTS, WHOLE_NAMES
from lorakeet_core.errors import SetupError

# shlex alone cannot tell a quoted `;` from one that ends the command, and cuts a word at a `#`.
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
    | (?P<end>\d*[;&|<>]+ | \n(?!(?:\s|\#[^\n]*\n)*+-))  # A line of flags goes on with the last.
    | (?P<word>(?:[^\s'"\\;&|<>] | \\. | '[^']*' | "(?:[^"\\]|\\.)*+")++)
    | (?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)
_CONTINUATION = re.compile(r"\\[ \t]*(?:\n|\Z)")
_FLAG = re.compile(r"--?[A-Za-z]\S*?(?==|$)")
_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]*)=")
_SHORT_NAMES = {"tp": "tensor-parallel-size", "dp": "data-parallel-size"}


@dataclass(frozen=True)
class Flag:
    name: str
    """Its whole name, with dashes between the words and none before them."""
    values: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        """Return it as vLLM's arguments."""
        flag = self.spelling
        return [f"{flag}={self.values[0]}"] if len(self.values) == 1 else [flag, *self.values]

    @property
    def spelling(self) -> str:
        is_short = len(self.name.partition(".")[0]) <= 3 and self.name != "uds"
        return f"-{self.name}" if is_short else f"--{self.name}"


@dataclass(frozen=True)
class CommandLine:
    flags: list[Flag]
    """The model is among them, as `--model`."""
    variables: list[str]
    """The names of the environment variables that are set before it."""


def parse_command_line(text: str) -> CommandLine:
    """Find vLLM's server in a shell command or in a JSON list of arguments, and read its flags."""
    commands = _commands(text)
    before: list[str] = []
    for words in commands:
        if (start := _first_argument(words)) is not None:
            before += words[:start]
            break
        before += words
    else:
        if len(commands) != 1 or not _is_only_arguments(commands[0]):
            raise SetupError("--vllm takes a command line, such as 'vllm serve MODEL ...'")
        return CommandLine(_flags(commands[0]), [])
    variables = [found[1] for found in map(_VARIABLE.match, before) if found]
    return CommandLine(_flags(words[start:]), list(dict.fromkeys(variables)))


def flags_in_file(path: Path) -> list[Flag]:
    """Read the YAML file of vLLM's own --config."""
    document = read_config_file(path)
    if not isinstance(document, dict):
        raise SetupError(f"{path} should be a mapping of vLLM's flags")
    flags = []
    for key, value in document.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            texts = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in values]
            flags.append(Flag(_whole_name(f"--{key}"), texts))
    return flags


def _commands(text: str) -> list[list[str]]:
    text = text.lstrip("\ufeff").replace("\r\n", "\n")
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list):
            return [[str(word) for word in listed]]
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(_CONTINUATION.sub(" ", text)):
        if token["stray"]:
            raise SetupError(f"--vllm has a {token['stray']} that is never closed")
        if token["end"]:
            commands.append([])
        elif token["word"]:
            commands[-1] += shlex.split(token["word"])
    return [words for words in commands if words]


def _first_argument(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if word.startswith("vllm.entrypoints."):
            return index + (2 if words[index + 1 : index + 2] == ["serve"] else 1)
        if word == "serve" and index and "vllm" in words[index - 1]:
            return index + 1
    # The image's entry point is the server.
    images = [index for index, word in enumerate(words) if re.search(r"/vllm-openai", word)]
    return images[-1] + 1 if images and "run" in words else None


def _is_only_arguments(words: list[str]) -> bool:
    return words[0].startswith("--") or any(word.startswith("--") for word in words[1:2])


def _flags(words: list[str]) -> list[Flag]:
    flags = [Flag("model")]
    for word in words:
        if level := re.fullmatch(r"-O=?(\w*)", word):
            flags.append(Flag("optimization-level", list(filter(None, [level[1]]))))
        elif found := _FLAG.match(word):
            value = word[found.end() :]
            flags.append(Flag(_whole_name(found[0]), [value[1:]] if value else []))
        else:
            flags[-1].values.append(word)
    return flags if flags[0].values else flags[1:]


def _whole_name(flag: str) -> str:
    """vLLM takes `_` for `-`, and any abbreviation that fits only one flag."""
    name, dot, key = flag.lstrip("-").partition(".")
    name = _SHORT_NAMES.get(name, name.replace("_", "-"))
    meant = [whole for whole in REFUSED_ARGUMENTS if whole.startswith(name)]
    if flag.startswith("--") and len(meant) == 1 and name not in WHOLE_NAMES:
        name = meant[0]
    return name + dot + key
