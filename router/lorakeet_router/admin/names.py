"""The adapter that an admin means by a name, or may have meant."""

import difflib
from collections import defaultdict

from lorakeet_core.catalog import Catalog
from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE

# Comparing more would hold up every stream.
MOST_COMPARED = 200


class AdapterNames:
    def __init__(self, catalog: Catalog) -> None:
        self._adapters = catalog.adapters
        self._meanings: dict[str, dict[str, str]] = defaultdict(dict)
        """By a name or alias as its tenant would send it, and then by namespace."""
        for name, entry in catalog.adapters.items():
            namespace, _, short = name.partition("/")
            for each in (short, *entry.aliases):
                self._meanings[each][namespace] = name

    def resolve(self, name: str) -> str | None:
        """It takes `namespace/alias` too, and the default namespace's aliases as they are."""
        if name in self._adapters:
            return name
        namespace, _, short = name.partition("/")
        own = self._meanings.get(short, {}).get(namespace)
        return own or self._meanings.get(name, {}).get(DEFAULT_NAMESPACE)

    def require(self, name: str) -> str:
        if found := self.resolve(name):
            return found
        hint = f" (did you mean {near!r}?)" if (near := self._nearest(name)) else ""
        raise NotFound(f"there is no adapter {quoted(name)}{hint}")

    def _nearest(self, name: str) -> str | None:
        """Without the namespace, which would make any two short names look alike."""
        namespace, _, short = name.partition("/")
        close = [each for each in (short, name) if each in self._meanings]
        if not close and len(self._adapters) <= MOST_COMPARED:
            close = difflib.get_close_matches((short or name)[:100], self._meanings, 1, 0.65)
        if not close:
            return None
        meanings = self._meanings[close[0]]
        return meanings.get(namespace) or min(meanings.values())
