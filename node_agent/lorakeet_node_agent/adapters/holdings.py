"""Keeps the list of an agent's holdings, which is long, and changes in few places at a time.

Each load moves a revision or two among thousands. Comparing sets finds those far sooner than
describing every revision again would, and needs no notice from the code that moved them.
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import TypeVar

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import AdapterLocation
from lorakeet_core.protocol.footprint import ONE_SLOT
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_node_agent.adapters.loader import CheckedRevision

Holdings = Mapping[RevisionId, RevisionState]

K = TypeVar("K")


@dataclass(frozen=True)
class Inventory:
    """A copy of all that the holdings follow from. Files are listed by digest."""

    known: Set[RevisionId] = frozenset()
    resident: Set[RevisionId] = frozenset()
    pins: Set[RevisionId] = frozenset()
    warmed: Set[RevisionId] = frozenset()
    failures: Mapping[RevisionId, Failure] = field(default_factory=dict)
    on_disk: Set[str] = frozenset()
    in_ram: Set[str] = frozenset()
    checked: Mapping[str, CheckedRevision] = field(default_factory=dict)

    def describe(self, revision: RevisionId) -> RevisionState | None:
        """Describe a known revision that is here in any form, or that failed to get here."""
        if revision not in self.known:
            return None
        if (location := self._location(revision)) == "absent":
            failure = self.failures.get(revision)
            return RevisionState(revision, failure=failure) if failure else None
        checked = self.checked.get(revision.digest)
        uses_base = checked and not checked.has_tokenizer_files
        return RevisionState(
            revision,
            location,
            pinned=location == "slot" and revision in self.pins,
            warmed=revision in self.warmed,
            vocab_size=checked.vocab_size if checked else None,
            tokenizer=BASE_TOKENIZER if uses_base else None,
            footprint=checked.footprint if checked else ONE_SLOT,
            invocation=checked.invocation if checked else (),
            sampling_defaults=checked.sampling_defaults if checked else None,
        )

    def revisions_changed_since(self, old: "Inventory") -> set[RevisionId]:
        return {
            *(self.known ^ old.known),
            *(self.resident ^ old.resident),
            *(self.pins ^ old.pins),
            *(self.warmed ^ old.warmed),
            *_changed_keys(self.failures, old.failures),
        }

    def digests_changed_since(self, old: "Inventory") -> set[str]:
        return {
            *(self.on_disk ^ old.on_disk),
            *(self.in_ram ^ old.in_ram),
            *_changed_keys(self.checked, old.checked),
        }

    def _location(self, revision: RevisionId) -> AdapterLocation:
        digest = revision.digest
        if revision in self.resident:
            return "slot"
        if revision in self.failures or not (digest in self.on_disk and digest in self.checked):
            return "absent"
        return "ram" if digest in self.in_ram else "disk"


class HoldingsCache:
    """Describes a revision again only when the inventory has changed for it or for its files."""

    def __init__(self) -> None:
        self._inventory = Inventory()
        self._holdings: dict[RevisionId, RevisionState] = {}
        self._with_digest: dict[str, list[RevisionId]] = {}

    def update(self, inventory: Inventory) -> Holdings:
        old = self._inventory
        self._inventory = inventory
        if inventory.known != old.known:
            self._with_digest = defaultdict(list)
            for revision in inventory.known:
                self._with_digest[revision.digest].append(revision)
        stale = inventory.revisions_changed_since(old)
        for digest in inventory.digests_changed_since(old):
            stale.update(self._with_digest.get(digest, ()))
        for revision in stale:
            if held := inventory.describe(revision):
                self._holdings[revision] = held
            else:
                self._holdings.pop(revision, None)
        return self._holdings.copy()


def changes_between(old: Holdings, new: Holdings) -> tuple[list[RevisionState], list[RevisionId]]:
    """Return the holdings that are new or differ, and the revisions that have gone."""
    # A holding that is unchanged is nearly always the very same object, which is quick to tell.
    old_objects = set(map(id, old.values()))
    others = [held for held in new.values() if id(held) not in old_objects]
    return [held for held in others if old.get(held.id) != held], list(set(old) - set(new))


def _changed_keys(new: Mapping[K, object], old: Mapping[K, object]) -> list[K]:
    return [key for key, _ in new.items() ^ old.items()]
