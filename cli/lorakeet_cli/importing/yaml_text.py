"""Writes YAML that Lorakeet, kubectl and Helm read alike."""

import math
import re

import yaml

from lorakeet_core.types import Json

# Go's parser reads a bare `1e5` or `y` as a number or a boolean, and PyYAML would leave them bare.
_SAFE_WHEN_BARE = re.compile(r"[A-Za-z][-\w./:]+", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        style = None if _SAFE_WHEN_BARE.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(document: Json) -> str:
    return yaml.dump(document, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=math.inf)
