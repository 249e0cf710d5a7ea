"""Erases what a router holds of purged tenants."""

from lorakeet_core.protocol.catalog import Catalog
from lorakeet_router.inference.prompts import forget_salts
from lorakeet_router.templates.learnt import forget_learnt
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer_cache import TokenizerCache


def apply_purges(prompts: PromptCache, tokenizers: TokenizerCache, catalog: Catalog) -> None:
    """Call this before the catalog is acknowledged, since its receipt confirms its purges."""
    if catalog.purges is None or catalog.purges == prompts.purges:
        return
    forget_learnt(catalog.purges.missing_from(prompts.purges))
    forget_salts()
    prompts.purge(catalog.purges)
    tokenizers.keep_only(catalog.adapters)
