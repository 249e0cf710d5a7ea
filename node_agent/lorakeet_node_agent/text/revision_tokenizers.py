"""The tokenizer of each stored revision. Finding it out holds up no adapter's load."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakValueDictionary

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.errors import ModelNotReady, Unavailable
from lorakeet_core.names import namespace_of
from lorakeet_core.tasks import TaskSet
from lorakeet_core.wire import BASE_TOKENIZER, Holding
from lorakeet_node_agent.pool.adapter_pool import AdapterPool
from lorakeet_node_agent.pool.supply import Supply
from lorakeet_node_agent.text.checker import Findings, TokenizerChecker

RETRY_SECONDS = 10.0

log = logging.getLogger(__name__)


class RevisionTokenizers:
    def __init__(self, checker: TokenizerChecker, pool: AdapterPool, supply: Supply) -> None:
        self.checker = checker
        checker.readings = supply.readings
        self._pool, self._supply = pool, supply
        self._found: dict[str, Findings] = {}
        self._reading = TaskSet(self._read_in_turn)
        # One for each tenant at a time, so that a router's question waits behind few.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def holdings(self) -> dict[RevisionId, Holding]:
        """The pool's, with what is known of their tokenizers."""
        return {id_: self._with_tokenizer(held) for id_, held in self._pool.holdings().items()}

    async def find(self, revision: RevisionId) -> str:
        self._pool.require_known(revision)
        if not self._pool.is_stored(revision):
            await self._pool.store(revision, in_demand=True)
        if not (traits := self._supply.checked[revision.digest]).has_tokenizer_files:
            return BASE_TOKENIZER
        findings = self._found.get(revision.digest) or await self._read(revision)
        if refusal := findings.refusal(traits.vocab_size):
            raise ModelNotReady(f"{revision.name} cannot be served: {refusal.message}")
        return findings.digest

    def note(self, revision_digest: str, findings: Findings) -> None:
        if self.checker.has(findings):
            self._found[revision_digest] = findings
            self._pool.on_change()

    def keep_up(self, held: Iterable[RevisionId]) -> None:
        """Reads those of the held revisions ahead of demand, and forgets those that have gone."""
        checked = self._supply.checked
        self._found = {
            digest: found
            for digest, found in self._found.items()
            if digest in checked and not self.checker.has_lapsed(found)
        }
        self.checker.keep_only(self._found.values())
        unread = (r for r in held if r.digest in checked and r.digest not in self._found)
        self._reading.want(r for r in unread if checked[r.digest].has_tokenizer_files)

    def close(self) -> None:
        self._reading.want(())

    def _with_tokenizer(self, held: Holding) -> Holding:
        findings = self._found.get(held.id.digest)
        if findings is None or held.vocab_size is None or held.tokenizer is not None:
            return held
        if refusal := findings.refusal(held.vocab_size):
            return replace(held, tokenizer_failure=refusal)
        return replace(held, tokenizer=findings.digest)

    async def _read(self, revision: RevisionId) -> Findings:
        digest = revision.digest
        store = self._supply.store
        try:
            findings = await self.checker.read(store.path(digest), namespace_of(revision.name))
            # The files must be the revision's, or a lost one would pass for the base's tokenizer.
            is_sound = await store.verify(digest)
        except OSError as error:
            raise Unavailable(f"the agent cannot read a tokenizer: {error.strerror}") from None
        if not is_sound:
            raise Unavailable("the agent has lost its copy of the revision")
        self.note(digest, findings)
        return findings

    async def _read_in_turn(self, revision: RevisionId) -> None:
        # Runs until it is no longer wanted, since a revision may be dropped and come back.
        while True:
            try:
                async with self._turns.setdefault(namespace_of(revision.name), asyncio.Lock()):
                    if revision.digest not in self._found:
                        await self._read(revision)
            except Unavailable as error:
                log.warning("%s", error)
            await asyncio.sleep(RETRY_SECONDS)
