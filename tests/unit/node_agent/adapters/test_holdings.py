"""The cached list of holdings is always the one that describing every revision would give."""

from dataclasses import fields, replace

from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import ONE_SLOT
from lorakeet_node_agent.adapters.holdings import HoldingsCache, Inventory, changes_between
from lorakeet_node_agent.adapters.loader import CheckedRevision

REVISIONS = [RevisionId("t/a", "1"), RevisionId("t/twin", "1"), RevisionId("t/b", "2")]
CHECKS = [CheckedRevision(size, False, ONE_SLOT, ()) for size in (10, 11)]
FAILURES = [Failure("LoadFailed", cause) for cause in ("one", "another")]
FULL = Inventory(set(REVISIONS), on_disk={"1", "2"}, checked=dict.fromkeys("12", CHECKS[0]))

revisions = st.sampled_from(REVISIONS)
digests = st.sampled_from("12")
VALUES = {
    **dict.fromkeys(("known", "resident", "pins", "warmed"), st.sets(revisions)),
    **dict.fromkeys(("on_disk", "in_ram"), st.sets(digests)),
    "failures": st.dictionaries(revisions, st.sampled_from(FAILURES)),
    "checked": st.dictionaries(digests, st.sampled_from(CHECKS)),
}
# A new field fails here until it has values.
changes = st.one_of(st.fixed_dictionaries({f.name: VALUES[f.name]}) for f in fields(Inventory))


@given(st.lists(changes, min_size=8, max_size=20))
def test_any_change_of_the_inventory_reaches_the_holdings_and_their_reader(changes):
    cache = HoldingsCache()
    inventory = FULL
    sent = {}
    received = {}
    for change in changes:
        inventory = replace(inventory, **change)
        holdings = cache.update(inventory)
        assert holdings == {r: held for r in REVISIONS if (held := inventory.describe(r))}
        changed, gone = changes_between(sent, holdings)
        assert all(received.get(held.id) != held for held in changed)
        received.update((held.id, held) for held in changed)
        for revision in gone:
            del received[revision]
        assert received == holdings
        sent = holdings
