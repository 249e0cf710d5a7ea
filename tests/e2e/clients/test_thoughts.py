"""A thought is parted from the answer, and no grammar binds it, through the built-in engine."""

from support import thinkers


@thinkers.every_case
def test_a_thought_is_free_and_apart_from_the_answer(cluster, name, case):
    thinkers.assert_thought_is_free_and_apart(cluster, name, case)
