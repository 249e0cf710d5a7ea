from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.protocol import block_keys as keying
from lorakeet_core.protocol.block_keys import Activation, RevisionId, block_keys, token_array
from lorakeet_node_agent.prompt_keys import prompt_keys

TOKENS = list(range(4200))
# Spans have 1,024 tokens, so these lie on both sides of their ends and of a block's.
PLACES = st.builds(
    lambda span, offset: max(1024 * span + offset, 0),
    st.integers(0, 4),
    st.sampled_from([-17, -16, -1, 0, 1, 15, 16, 100]),
)
REVISIONS = st.sampled_from([RevisionId("t/a", "1"), RevisionId("t/a", "2")])
ACTIVATIONS = st.none() | st.builds(Activation, REVISIONS, PLACES)
TURNS = st.tuples(st.sampled_from([b"one", b"two"]), PLACES, PLACES, ACTIVATIONS)


@given(st.lists(TURNS, min_size=1, max_size=6))
def test_keys_equal_those_hashed_afresh(turns):
    for root, length, edited, activation in turns:
        prompt = [*TOKENS[:edited], 7, *TOKENS[edited:]][:length]
        expected = block_keys(root, prompt, activation)
        assert prompt_keys(root, token_array(prompt), activation) == expected


def test_a_turn_hashes_only_its_last_span_and_another_root_shares_nothing():
    prompt_keys(b"a tenant", TOKENS[:4100], None)
    with mock.patch.object(keying, "sha256", wraps=keying.sha256) as hashes:
        prompt_keys(b"a tenant", TOKENS, None)
        assert hashes.call_count == (4200 - 4096) // 16
        hashes.reset_mock()
        prompt_keys(b"another tenant", TOKENS, None)
        assert hashes.call_count == 4200 // 16
