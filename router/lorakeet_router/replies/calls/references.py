"""Makes a part of a tool's schema stand alone, with the definitions that it refers to."""

import re
from functools import cached_property

from lorakeet_core.types import Json
from lorakeet_router.replies.lark import dumped

# Within a JSON string the quotes would be escaped, so these find only keys.
_LOCAL = '"$ref": "#'
_REFERENCE = re.compile(r'"\$ref": "(?:#/(\$defs|definitions)/([^"/\\~%]+)["/])?')

_Place = tuple[str, str]
"""This is `$defs` or `definitions`, and a name there. Both are empty for any other target."""


class References:
    """A grammar has a rule for each parameter, so a whole schema in each would be quadratic."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._definitions: dict[_Place, tuple[str, set[_Place]]] = {}

    def standing_alone(self, schema: str) -> str:
        """Return the JSON of a schema whose references point into the tool's, with its targets."""
        if _LOCAL not in schema:
            return schema
        tool = self._reached_from(schema) or self._whole
        return f'{_moved(schema)[:-1]}, "$defs": {{"tool": {tool}}}}}'

    def _reached_from(self, schema: str) -> str | None:
        """Return the definitions that a schema leads to, or None if it leads anywhere else."""
        reached: set[_Place] = set()
        unread = list(_REFERENCE.findall(schema))
        while unread:
            if (place := unread.pop()) not in reached:
                if not self._has(place):
                    return None
                reached.add(place)
                unread += self._definitions[place][1]
        groups: dict[str, list[str]] = {}
        for place in sorted(reached):
            groups.setdefault(place[0], []).append(f'"{place[1]}": {self._definitions[place][0]}')
        members = (f'"{key}": {{{", ".join(group)}}}' for key, group in groups.items())
        return f"{{{', '.join(members)}}}"

    def _has(self, place: _Place) -> bool:
        if place not in self._definitions:
            key, name = place
            group = self._root.get(key) if key else None
            if not isinstance(group, dict) or name not in group:
                return False
            text = dumped(group[name], "tools")
            self._definitions[place] = _moved(text), set(_REFERENCE.findall(text))
        return True

    @cached_property
    def _whole(self) -> str:
        return _moved(dumped({k: v for k, v in self._root.items() if k != "$id"}, "tools"))


def _moved(schema: str) -> str:
    return schema.replace(_LOCAL, f"{_LOCAL}/$defs/tool")
