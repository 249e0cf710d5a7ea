"""Checks adapters' tokenizer files, and keeps what routers need of them under its digest."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from lorakeet_core.errors import (
    AdapterRefused,
    Failure,
    ModelNotReady,
    OverLimit,
    Unavailable,
    quoted,
)
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.digests import (
    TOOLS_TEMPLATE,
    content_digest,
    digest_fields,
    hash_file,
    hex_of,
    is_digest,
    tokenizer_files,
)
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import KeyedSerialExecutor, SingleFlight, TaskSet
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_node_agent.adapters.crash_log import CrashLog
from lorakeet_node_agent.adapters.holdings import Holdings, changes_between
from lorakeet_node_agent.adapters.loader import AdapterLoader
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.tokenizer.diff import Comparer, Comparison
from lorakeet_node_agent.tokenizer.files import BaseTokenizer
from lorakeet_node_agent.tokenizer.worker_memory import AMPLE_BYTES, worker_memory

# This is enough to parse the largest files. Trying a tokenizer out gets less.
CPU_SECONDS = 30.0
MEMORY_BYTES = 4 * 1024**3
IDLE_SECONDS = 30.0
RETRY_SECONDS = 10.0
_REMEDY = "or set `tokenizer: base` to serve it with the base model's"
_WITH_A_TOOL = (
    "{% set tools = [{'type': 'function', 'function': {'name': 'greet', 'description': 'Greet.', "
    "'parameters': {'type': 'object', 'required': ['who'], "
    "'properties': {'who': {'type': 'string', 'description': 'A name.'} } } } }] %}"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizerReport:
    """The result of checking one set of tokenizer files."""

    source: str
    """The digest of the files that were checked."""
    differences: tuple[str, ...] = ()
    digests: tuple[str, ...] = ()
    """The digest of the `AdapterTokenizer`, then that of any vocabulary which it names."""
    last_token: tuple[int, str | None] = (0, None)
    fault: Failure | None = None
    is_unread: bool = False
    """Whether the files have killed agents. The fault then stands only until their next try."""

    @property
    def digest(self) -> str:
        return self.digests[0] if self.digests else BASE_TOKENIZER

    @property
    def summary(self) -> str | None:
        return f"its own {', '.join(self.differences)}" if self.differences else None

    def refusal(self, vocab_size: int) -> Failure | None:
        token, text = self.last_token
        if self.fault or token < vocab_size:
            return self.fault
        if text is None:
            message = f"it names token {token}, which its tokenizer lacks: mend eos_token_id"
        else:
            message = (
                f"its tokenizer has token {token} ({quoted(text)}), and there are only "
                f"{vocab_size} embedding rows: resize the embeddings before training and save "
                "them with the adapter"
            )
        return Failure("NoEmbeddingRow", f"{message}, {_REMEDY}")


class TokenizerChecker:
    """Checks tokenizer files in worker processes, and caches the results in a folder."""

    def __init__(
        self, base: BaseTokenizer, folder: Path, crash_log: CrashLog | None = None
    ) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # What it holds depends on the base model.
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._comparer = Worker(Comparer, base, memory=MEMORY_BYTES)
        self._sandbox = TemplateSandbox()
        self._by_source: dict[str, TokenizerReport] = {}
        self._reads: SingleFlight[str, TokenizerReport] = SingleFlight()
        self._read_at: dict[str, float] = {}
        self._turns = KeyedSerialExecutor()
        self._writes_under_way = 0
        self.crash_log = crash_log
        """The agent's record of what is being read, so that files which kill it are found out."""

    def has(self, report: TokenizerReport) -> bool:
        return self._by_source.get(report.source) is report

    def has_lapsed(self, report: TokenizerReport) -> bool:
        if not (report.is_unread and self.crash_log):
            return False
        return self.crash_log.refused_until(report.source) is None

    def file(self, digest: str) -> Path | None:
        return path if is_digest(digest) and (path := self._path(digest)).is_file() else None

    async def read(self, folder: Path, tenant: str = "") -> TokenizerReport:
        """Check a folder, in the tenant's turn. Unavailable and OSError are worth a retry."""
        if (source := await asyncio.to_thread(_digest_of_files, folder)) == digest_fields([]):
            return TokenizerReport(source)
        self._read_at[source] = time.monotonic()
        if (known := self._by_source.get(source)) and not self.has_lapsed(known):
            return known
        examine = partial(self._examine, source, folder, tenant)
        return await self._reads.run(source, lambda: self._turns.run(tenant, examine))

    def keep_only(self, wanted: Iterable[TokenizerReport]) -> None:
        """Erase other reports unless they were read lately, and stop the workers if none was."""
        if self._writes_under_way:
            return
        idle_since = time.monotonic() - IDLE_SECONDS
        self._read_at = {source: at for source, at in self._read_at.items() if at > idle_since}
        recent = (found for source, found in self._by_source.items() if source in self._read_at)
        self._by_source = {report.source: report for report in (*recent, *wanted)}
        kept = {self._path(d) for report in self._by_source.values() for d in report.digests}
        for path in set(self._folder.glob("*")) - kept:
            path.unlink(missing_ok=True)
        if not self._read_at and not self._reads.tasks:
            self._comparer.stop_if_idle()
            self._sandbox.stop_if_idle()

    async def _examine(self, source: str, folder: Path, tenant: str) -> TokenizerReport:
        try:
            comparison = await self._compare(source, folder, tenant)
            report, contents = await self._check_template(source, comparison)
        except (AdapterRefused, ValueError, OverLimit) as error:
            cause = "it loops or grows on plain text" if isinstance(error, OverLimit) else error
            message = f"its tokenizer cannot be used: {cause}. Save it again, {_REMEDY}"
            is_unread = isinstance(error, AdapterRefused) and error.reason == "KillsAgents"
            fault = Failure("KillsAgents" if is_unread else "InvalidTokenizer", message)
            report = TokenizerReport(source, ("tokenizer",), fault=fault, is_unread=is_unread)
            contents = []
        # A source's copy is erased with its resolve request, and would then pass for the base's.
        if await asyncio.to_thread(_digest_of_files, folder) != source:
            raise Unavailable("the tokenizer's files went away while they were read")
        self._writes_under_way += 1
        try:
            digests = [await asyncio.to_thread(self._write, data) for data in contents]
        finally:
            self._writes_under_way -= 1
        self._by_source[source] = replace(report, digests=tuple(digests))
        self._read_at[source] = time.monotonic()
        return self._by_source[source]

    async def _compare(self, source: str, folder: Path, tenant: str) -> Comparison:
        crash_log = self.crash_log
        async with crash_log.watch(source, "its files", tenant) if crash_log else nullcontext():
            memory = worker_memory(MEMORY_BYTES)
            self._comparer.memory = memory
            try:
                found: Comparison = await self._comparer.call(
                    "compare", folder, cpu_seconds=CPU_SECONDS
                )
            except OutOfMemory:
                if memory >= AMPLE_BYTES:
                    raise
                raise Unavailable(
                    f"checking its tokenizer takes over {format_size(memory)}, "
                    "which is all the memory that the agent can spare"
                ) from None
        return found

    async def _check_template(
        self, source: str, comparison: Comparison
    ) -> tuple[TokenizerReport, list[bytes]]:
        """Try the chat templates. Return the report, and the files that routers will fetch."""
        own = comparison.own
        report = TokenizerReport(source, comparison.differences, last_token=comparison.last_token)
        for_tools = comparison.tools_template and _WITH_A_TOOL + comparison.tools_template
        for what, template in ((TOOLS_TEMPLATE, for_tools), ("chat template", own.chat_template)):
            if template and (fault := await self._sandbox.find_fault(template, own.special_tokens)):
                message = f"its {what} {fault}. Mend it, {_REMEDY}"
                return replace(report, fault=Failure("InvalidTemplate", message)), []
        contents = [encode(own), comparison.vocabulary] if comparison.differences else []
        return report, [data for data in contents if data]

    def _write(self, data: bytes) -> str:
        digest = content_digest(data)
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
            draft.write(data)
        Path(draft.name).replace(self._path(digest))
        return digest

    def _path(self, digest: str) -> Path:
        return self._folder / hex_of(digest)


def _digest_of_files(folder: Path) -> str:
    return digest_fields((name, hash_file(path)) for name, path in tokenizer_files(folder).items())


class RevisionTokenizers:
    """Knows the tokenizer of each stored revision. Finding it out holds up no adapter's load."""

    def __init__(self, checker: TokenizerChecker, pool: AdapterPool, loader: AdapterLoader) -> None:
        self.checker = checker
        self._pool = pool
        self._loader = loader
        self._reports: dict[str, TokenizerReport] = {}
        self._holdings: dict[RevisionId, RevisionState] = {}
        # The holdings were last made from these, so only what differs from them is made again.
        self._listed_reports: dict[str, TokenizerReport] = {}
        self._pools_holdings: Holdings = {}
        self._reading = TaskSet(self._read_in_turn)
        # Each tenant has one read ahead at a time, so that a router's request waits behind few.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def holdings(self) -> Holdings:
        """Return the pool's holdings, with what is known of their tokenizers."""
        if self._reports != self._listed_reports:
            self._listed_reports = self._reports.copy()
            self._pools_holdings = {}
            self._holdings = {}
        current = self._pool.holdings()
        changed, dropped = changes_between(self._pools_holdings, current)
        self._pools_holdings = current
        self._holdings.update((held.id, self._with_tokenizer(held)) for held in changed)
        for revision in dropped:
            del self._holdings[revision]
        return self._holdings.copy()

    async def find(self, revision: RevisionId) -> str:
        """Return the digest of a revision's tokenizer, fetching and checking it if need be."""
        if not (traits := await self._pool.checked(revision)).has_tokenizer_files:
            return BASE_TOKENIZER
        report = self._reports.get(revision.digest) or await self._read(revision)
        if refusal := report.refusal(traits.vocab_size):
            raise ModelNotReady(f"{revision.name} cannot be served: {refusal.message}")
        return report.digest

    def note(self, revision_digest: str, report: TokenizerReport) -> None:
        if self.checker.has(report):
            self._reports[revision_digest] = report
            self._pool.on_change()

    def sync(self, held: Iterable[RevisionId]) -> None:
        """Read the held revisions' tokenizers ahead of demand, and forget those that have gone."""
        checked = self._loader.checked
        self._reports = {
            digest: found
            for digest, found in self._reports.items()
            if digest in checked and not self.checker.has_lapsed(found)
        }
        self.checker.keep_only(self._reports.values())
        unread = (r for r in held if r.digest in checked and r.digest not in self._reports)
        self._reading.set_keys(r for r in unread if checked[r.digest].has_tokenizer_files)

    def close(self) -> None:
        self._reading.set_keys(())

    def _with_tokenizer(self, held: RevisionState) -> RevisionState:
        report = self._reports.get(held.id.digest)
        if report is None or held.vocab_size is None or held.tokenizer is not None:
            return held
        if refusal := report.refusal(held.vocab_size):
            return replace(held, tokenizer_failure=refusal)
        return replace(held, tokenizer=report.digest)

    async def _read(self, revision: RevisionId) -> TokenizerReport:
        digest = revision.digest
        store = self._loader.store
        try:
            report = await self.checker.read(store.path(digest), namespace_of(revision.name))
            # The files must be the revision's, or a lost one would pass for the base's tokenizer.
            is_sound = await store.verify(digest)
        except OSError as error:
            raise Unavailable(f"the agent cannot read a tokenizer: {error.strerror}") from None
        if not is_sound:
            raise Unavailable("the agent has lost its copy of the revision")
        self.note(digest, report)
        return report

    async def _read_in_turn(self, revision: RevisionId) -> None:
        # This runs until it is no longer wanted, since a revision may be dropped and come back.
        while True:
            try:
                async with self._turns.setdefault(namespace_of(revision.name), asyncio.Lock()):
                    if revision.digest not in self._reports:
                        await self._read(revision)
            except Unavailable as error:
                log.warning("%s", error)
            await asyncio.sleep(RETRY_SECONDS)
