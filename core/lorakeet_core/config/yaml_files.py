"""Reads YAML as people save it: in UTF-8 or UTF-16, with any line ending and several documents."""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lorakeet_core.config.user_files import read_bytes
from lorakeet_core.errors import LorakeetError, quoted

MAX_DEPTH = 64
# YAML would read `version: 1.10` as 1.1, and `name: no` as false.
_TEXT_KEYS = {"name", "namespace", "pool", "uri", "version"}
_NULL_TAG, _STR_TAG, _MERGE_TAG = (f"tag:yaml.org,2002:{tag}" for tag in ("null", "str", "merge"))


class YamlError(LorakeetError):
    """A file or a document is not valid YAML."""


class _Composer(yaml.composer.Composer):
    """Refuses deep nesting and repeated keys, and keeps names as text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise YamlError(f"nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE_TAG:
                continue
            if key.value in seen:
                problem = f"the key {quoted(key.value)} appears twice (is a `---` missing?)"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            is_text = key.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode)
            if is_text and value.tag != _NULL_TAG:
                value.tag = _STR_TAG
        return node


class _Loader(_Composer, yaml.SafeLoader):
    """This has PyYAML's own parser, whose errors say the most."""


class _FastLoader(_Composer, yaml.CSafeLoader):
    """This has libyaml's parser, but not its composer, which deep nesting would crash."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        _Composer.__init__(self)


class _Decoder(yaml.reader.Reader):
    """PyYAML's reader, for the encoding that it finds."""

    def check_printable(self, data: str) -> None:
        """Leave control characters to `load_document`, so that they spoil only one document."""


def read_text(path: Path) -> str:
    """Return a YAML file's text. Raises YamlError for its content, and OSError if unreadable."""
    try:
        data = read_bytes(path)
        text = data.decode(_Decoder(data).encoding)
    except yaml.reader.ReaderError as error:
        raise YamlError(f"is not UTF-8 or UTF-16 text (byte {error.position})") from None
    except ValueError as error:
        raise YamlError(str(error)) from None
    # Files joined with `cat` carry their byte order marks into the middle.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def split_documents(text: str) -> Iterator[tuple[int, str]]:
    """Yield each document with its first line's number, so that a broken one spoils no other."""
    line = 1
    pending = ""
    for piece in re.split(r"(?m)^(?=---(?:\s|$))", text):
        pending += piece
        if re.search(r"(?m)^[^%#\n]", piece):  # Directives belong to the document after them.
            yield line, pending
            line += pending.count("\n")
            pending = ""


def load_document(text: str, first_line: int = 1) -> Any:
    with suppress(Exception):  # The slower parser then reads the text, or explains its fault.
        return yaml.load(text, _FastLoader)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + first_line}: " if error.problem_mark else ""
        raise YamlError(where + ", ".join(filter(None, (error.context, error.problem)))) from None
    except Exception as error:
        # PyYAML lets the failures of its scalar constructors (`2026-13-45`) through as they are.
        raise YamlError(" ".join(str(error).split())[:200]) from None
