"""Keeps what trials have shown of each tokenizer's template, for as long as the tokenizer lives."""

from collections.abc import Awaitable, Callable, Hashable, Sequence, Set
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from lorakeet_core.runtime.fair_cache import FairLru
from lorakeet_core.runtime.tasks import SingleFlight
from lorakeet_core.types import Json
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer

MOST_RESULTS = 256

T = TypeVar("T")
_EVERY_KIND: "WeakSet[Learnt[Any]]" = WeakSet()


class Caller(Protocol):
    """Whose request needs a trial. The trial counts against that caller's limits."""

    tokenizer: Tokenizer
    scope: PromptScope
    owner: str

    async def render_sample(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json
    ) -> str: ...


class _Results(dict[Hashable, T]):
    """One tokenizer's results. A tenant with many evicts its own first."""

    def __init__(self) -> None:
        self._order: FairLru[Hashable] = FairLru()

    def keep(self, key: Hashable, result: T, tenant: str) -> None:
        self[key] = result
        self._order.put(key, tenant)
        if victim := self._order.victim(MOST_RESULTS):
            self._order.discard(victim)
            del self[victim]

    def forget(self, tenants: Set[str]) -> None:
        for key in self._order.keys_of(tenants):
            self._order.discard(key)
            del self[key]


class Learnt(Generic[T]):
    """The results of one kind of trial. One that raises runs again for the next request."""

    def __init__(self, is_worth_keeping: Callable[[T], bool] = lambda _: True) -> None:
        self._is_worth_keeping = is_worth_keeping
        self._results: WeakKeyDictionary[Tokenizer, _Results[T]] = WeakKeyDictionary()
        self._under_way: SingleFlight[Hashable, T] = SingleFlight()
        _EVERY_KIND.add(self)

    def forget(self, tenants: Set[str]) -> None:
        for results in self._results.values():
            results.forget(tenants)

    def peek(self, tokenizer: Tokenizer, key: Hashable = None) -> T | None:
        results = self._results.get(tokenizer)
        return results.get(key) if results else None

    async def get(
        self, caller: Caller, learn: Callable[[], Awaitable[T]], key: Hashable = None
    ) -> T:
        results = self._results.get(caller.tokenizer)
        if results is None:
            results = _Results()
            self._results[caller.tokenizer] = results
        elif key in results:
            return results[key]

        async def learn_and_keep() -> T:
            result = await learn()
            if self._is_worth_keeping(result):
                results.keep(key, result, caller.scope.tenant)
            return result

        # A trial waits in its caller's queues, so other tenants do not wait for it.
        flight = caller.tokenizer, key, caller.scope.tenant, caller.owner
        return await self._under_way.run(flight, learn_and_keep)


def forget_learnt(tenants: Set[str]) -> None:
    """Drop what these tenants' requests have taught. Whoever needs it next runs the trial again."""
    for learnt in _EVERY_KIND:
        learnt.forget(tenants)
