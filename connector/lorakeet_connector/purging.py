"""Evicts one tenant's blocks from vLLM's prefix cache. vLLM by itself can only reset all of it.

Each block is tagged with its request's tenant as it is cached. The tags stay in vLLM's scheduler,
so a purge also finds the blocks of an agent that has since restarted.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from lorakeet_connector.messages import PURGE, PURGES_LABEL, tag_in


class BlockTags:
    """The tag under which each block of one pool was last cached."""

    def __init__(self) -> None:
        self._tags: dict[int, str] = {}
        self._purged_requests: WeakSet[Any] = WeakSet()

    def note_cached(self, request: Any, blocks: Iterable[int]) -> set[int]:
        """Tag blocks. Return those to evict at once, since a purge has overtaken the request."""
        tagged = dict.fromkeys(blocks, tag_in(request.cache_salt))
        self._tags |= tagged
        return set(tagged) if request in self._purged_requests else set()

    def note_moved(self, source: int, target: int) -> None:
        self._tags[target] = self._tags.get(source, "")

    def note_arrival(self, request: Any, others: Iterable[Any]) -> set[int]:
        """Return the blocks to evict, if the request orders a purge."""
        extra_args = getattr(request.sampling_params, "extra_args", None) or {}
        if not isinstance(orders := extra_args.get(PURGE), list):
            return set()
        present = {_tenant_in(tag): tag for tag in map(str, orders)}

        def is_purged(tag: str) -> bool:
            return present.get(_tenant_in(tag), tag) != tag

        self._purged_requests.update(r for r in others if is_purged(tag_in(r.cache_salt)))
        purged = set(filter(is_purged, set(self._tags.values())))
        return {block for block, tag in self._tags.items() if tag in purged}


def _tenant_in(tag: str) -> str:
    return tag.partition("-")[0]


def evict_on_purge() -> None:
    from vllm.config import CacheConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.scheduler import Scheduler

    # Everything is looked up first, so that a vLLM which lacks any of it is left as it is.
    cache_full = BlockPool.cache_full_blocks
    cache_partial = BlockPool.cache_partial_block
    move_hashes = BlockPool.move_block_hashes
    evict: Callable[[Any, set[int]], None] = BlockPool.evict_blocks
    add_request = Scheduler.add_request
    labels = CacheConfig.metrics_info
    by_pool: WeakKeyDictionary[Any, BlockTags] = WeakKeyDictionary()

    def tags_of(pool: Any) -> BlockTags:
        return by_pool.get(pool) or by_pool.setdefault(pool, BlockTags())

    def full(
        pool: Any,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        cache_full(pool, request, blocks, num_cached_blocks, num_full_blocks, *args, **kwargs)
        new = (block.block_id for block in blocks[num_cached_blocks:num_full_blocks])
        evict(pool, tags_of(pool).note_cached(request, new))

    def partial(pool: Any, request: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
        block_hash = cache_partial(pool, request, block, *args, **kwargs)
        evict(pool, tags_of(pool).note_cached(request, [block.block_id]))
        return block_hash

    def move(pool: Any, src_block: Any, dst_block: Any) -> None:
        move_hashes(pool, src_block, dst_block)
        tags_of(pool).note_moved(src_block.block_id, dst_block.block_id)

    def add(scheduler: Any, request: Any) -> None:
        for pool, tags in by_pool.items():
            evict(pool, tags.note_arrival(request, scheduler.requests.values()))
        add_request(scheduler, request)

    BlockPool.cache_full_blocks = full
    BlockPool.cache_partial_block = partial
    BlockPool.move_block_hashes = move
    Scheduler.add_request = add
    CacheConfig.metrics_info = lambda cache: labels(cache) | {PURGES_LABEL: "True"}
