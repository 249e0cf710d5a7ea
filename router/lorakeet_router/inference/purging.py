"""Erases what a router holds of purged tenants."""

from collections.abc import AsyncIterator, Callable, Container
from dataclasses import dataclass

from lorakeet_core.catalog.store import CatalogFeed
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_router.inference.prompts import forget_salts
from lorakeet_router.templates.learnt import forget_learnt
from lorakeet_router.text.prompt_cache import PromptCache


@dataclass
class PurgingFeed:
    """Carries out each catalog's purges before passing it on, so its receipt confirms them."""

    catalogs: CatalogFeed
    prompts: PromptCache
    keep_tokenizers_of: Callable[[Container[str]], None]

    async def watch(self) -> AsyncIterator[Catalog]:
        async for catalog in self.catalogs.watch():
            if catalog.purges is not None and catalog.purges != self.prompts.purges:
                forget_learnt(catalog.purges.missing_from(self.prompts.purges))
                forget_salts()
                self.prompts.purge(catalog.purges)
                self.keep_tokenizers_of(catalog.adapters)
            yield catalog
