from hypothesis import given
from hypothesis import strategies as st

from lorakeet_operator.kube.informer import Cache


def body(name, version):
    return {"metadata": {"namespace": "n", "name": name, "resourceVersion": str(version)}}


def new_cache():
    return Cache(lambda item: int(item["metadata"]["resourceVersion"]), lambda _: None)


def state_after(history):
    state = {}
    for version, (name, deleted) in enumerate(history, 1):
        state[f"n/{name}"] = None if deleted else (version, version)
    return {key: entry for key, entry in state.items() if entry}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=12), st.data())
def test_lists_and_events_in_any_order_end_at_the_truth(history, data):
    cache = new_cache()
    listed = data.draw(st.integers(0, len(history)))
    events = data.draw(st.permutations(list(enumerate(history, 1))))
    list_arrives = data.draw(st.integers(0, len(events)))
    cache.begin_list()
    for position in range(len(events) + 1):
        if position == list_arrives:
            cache.end_list(state_after(history[:listed]), listed)
        if position < len(events):
            version, (name, deleted) = events[position]
            # A watch may have missed anything that the list has.
            if version > listed or data.draw(st.booleans()):
                cache.update(body(name, version), deleted=deleted)
    assert cache.objects == {key: entry[1] for key, entry in state_after(history).items()}


def test_a_server_restored_from_a_backup_is_believed():
    cache = new_cache()
    cache.update(body("a", 900))
    cache.update(body("b", 901))
    cache.begin_list()
    assert cache.end_list({"n/a": (5, 5)}, 10)
    cache.update(body("c", 11))
    assert cache.objects == {"n/a": 5, "n/c": 11}
