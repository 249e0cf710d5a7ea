"""Compares and updates large dicts, so that their unchanged entries cost next to nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import compress
from operator import is_not
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


def changed_keys(old: Mapping[K, object], new: Mapping[K, object]) -> set[K]:
    """Return the keys that were added, removed or given another value. No value may be None."""
    if old is new or old == new:
        return set()
    # An entry that is unchanged is nearly always the very same object, which is quick to tell.
    others = compress(new, map(is_not, new.values(), map(old.get, new)))
    changed = {key for key in others if old.get(key) != new[key]}
    if len(old) + sum(key not in old for key in changed) > len(new):
        changed |= old.keys() - new.keys()
    return changed


def updated(old: dict[str, V], changes: Mapping[str, V | None]) -> dict[str, V]:
    """Return a copy of a sorted dict with these values, where None removes a key.

    If nothing differs it returns `old` itself, so that whoever has seen that need not look again.
    """
    differing = {key: value for key, value in changes.items() if value != old.get(key)}
    if not differing:
        return old
    new = old.copy()
    for key, value in differing.items():
        if value is None:
            del new[key]
        else:
            new[key] = value
    if all(key in old for key in differing):
        return new
    keys = sorted(new)
    return dict(zip(keys, map(new.__getitem__, keys), strict=True))


class Dependents:
    """The adapters whose plan depends on each digest or resolve request."""

    def __init__(self) -> None:
        self._keys: dict[str, tuple[str, ...]] = {}
        self._names: dict[str, set[str]] = defaultdict(set)

    def of(self, keys: Iterable[str]) -> set[str]:
        return {name for key in keys for name in self._names.get(key, ())}

    def note(self, name: str, keys: Iterable[str]) -> None:
        """Replace all that an adapter depends on."""
        for key in self._keys.pop(name, ()):
            self._names[key].remove(name)
            if not self._names[key]:
                del self._names[key]
        if distinct := tuple(set(keys)):
            self._keys[name] = distinct
            for key in distinct:
                self._names[key].add(name)
