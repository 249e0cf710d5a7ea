"""One agent: an engine, its adapter pool and its state stream, joined together."""

# MERGED Notices an engine that hangs. The agent's heartbeats would go on, and hide that from routers.

import asyncio
import logging
import os
from dataclasses import replace
from pathlib import Path

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Rates
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.adapters.fetcher import Fetcher, PeerClient
from lorakeet_node_agent.adapters.loader import AdapterLoader, HostCache
from lorakeet_node_agent.adapters.pool import AdapterPool, PoolLimits
from lorakeet_node_agent.adapters.store import RevisionStore
from lorakeet_node_agent.engines.base import Engine, EngineReport
from lorakeet_node_agent.engines.watchdog import Watchdog
from lorakeet_node_agent.reconcile.kv_settings import CachePolicyFeed, OverrideApplier
from lorakeet_node_agent.reconcile.reconciler import Reconciler
from lorakeet_node_agent.reconcile.state_stream import Adapters, StateFeed
from lorakeet_node_agent.requests.grammar import Guides
from lorakeet_node_agent.requests.manager import RequestManager
from lorakeet_node_agent.sources.access import SourceAccess
from lorakeet_node_agent.tokenizer.files import BaseTokenizer
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers, TokenizerChecker

log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        engine: Engine,
        tokenizer: BaseTokenizer,
        state_dir: Path,
        peers: PeerClient,
        kv_folder: str = "",
    ) -> None:
        self.tokenizer = tokenizer.bundle
        self.info = AgentInfo(
            pid=os.getpid(),
            model_identity=engine.info.model_identity,
            tokenizer=bundle_digest(tokenizer.bundle),
            vocab_size=engine.info.vocab_size,
            max_model_len=engine.info.max_model_len,
            max_seqs=settings.max_seqs,
            slots=settings.slots,
            max_pinned=settings.pin_limit,
            name=name,
            device_bytes=engine.info.device_bytes,
            block_tokens=engine.info.block_tokens,
            needs_tag_ids=not engine.info.takes_masks,
            step_tokens=engine.info.step_tokens,
            runs_short_first=engine.info.runs_short_first,
        )
        self.store = RevisionStore(state_dir / "store", settings.adapters.disk_size)
        self._engine = engine
        self._leaving = False
        self._closed = False
        self._has_been_ready = False
        self._last_report = EngineReport([], {}, {}, Rates())
        self._watchdog = Watchdog()
        access = SourceAccess()
        fetcher = Fetcher(self.store, peers, access)
        self._loader = AdapterLoader(
            engine, self.store, HostCache(settings.adapters.ram_size), fetcher
        )
        self.info = replace(self.info, fatal_files=self._loader.readings.fatal_files)
        limits = PoolLimits(
            settings.slots, settings.pin_limit, settings.max_seqs, settings.idle_after
        )
        self.pool = AdapterPool(engine, self._loader, limits)
        checker = TokenizerChecker(tokenizer, state_dir / "tokenizers")
        self.tokenizers = RevisionTokenizers(checker, self.pool, self._loader)
        self.reconciler = Reconciler(
            name, self.pool, self._loader, self.tokenizers, access, state_dir / "desired.json"
        )
        self._cache_policy = CachePolicyFeed(engine, self.pool, self.reconciler)
        resolver = self.reconciler.resolver
        prefetcher = self.reconciler.prefetcher
        self.feed = StateFeed(
            self.info,
            self.gauges,
            lambda: Adapters(self.tokenizers.holdings(), resolver.resolutions, prefetcher.copies()),
        )
        for part in (self.store, self.pool, resolver, prefetcher):
            part.on_change = self._adapters_changed
        self._loader.readings.on_change = self.feed.gauges_changed
        self.reconciler.on_change = self._orders_changed
        self._override_applier = OverrideApplier(engine, settings, kv_folder or name)
        self._override_applier.on_change = self.feed.tuning_changed
        self._override_applier.follow(self.reconciler.overrides)
        guides = Guides(tokenizer.bundle, self.tokenizers)
        self.jobs = RequestManager(engine, self.pool, guides, self._jobs_changed)

    async def run(self) -> None:
        """Until cancelled. Raises what the engine raises: only a new process mends that."""
        loop = asyncio.get_running_loop()
        crash: asyncio.Future[None] = loop.create_future()

        def on_report(report: EngineReport) -> None:
            loop.call_soon_threadsafe(self._take_report, report)

        def on_crash(error: Exception) -> None:
            loop.call_soon_threadsafe(crash.set_exception, error)

        self._engine.start(on_report, on_crash)
        try:
            await asyncio.gather(
                crash,
                self.reconciler.run(),
                self.reconciler.prefetcher.fill_archive(),
                self._cache_policy.run(),
                self._override_applier.run(),
                self._beat(),
            )
        finally:
            self.reconciler.close()
            self._engine.stop()

    def not_ready_because(self) -> str | None:
        """Ready means that a rolling upgrade may go on to stop the next agent."""
        if self._leaving:
            return "it is stopping"
        if not self._has_been_ready:
            if self.reconciler.orders is None:
                return "the operator has not reached it"
            if not self.reconciler.has_caught_up():
                return "it is loading its adapters"
            if not self.feed.reaches_a_router:
                return "no router has reached it"
            self._has_been_ready = True
        return None

    def announce_leaving(self, *, closed: bool) -> None:
        self._leaving = True
        self._closed = closed
        self.feed.send_heartbeats()

    async def flush(self, seconds: float) -> None:
        self._cache_policy.prepare_to_stop()
        try:
            async with asyncio.timeout(seconds):
                await self._engine.flush()
        except TimeoutError:
            log.warning("out of time, with KV blocks still to be saved")

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.feed.send_heartbeats()
            self.jobs.send_heartbeats()
            self._watchdog.note_beat()
            if self._watchdog.has_hung:
                log.error("the engine has hung for %g s: exiting", self._watchdog.silent_seconds)
                os._exit(1)  # An orderly exit would wait for its thread.

    def _orders_changed(self) -> None:
        self._override_applier.follow(self.reconciler.overrides)
        self._adapters_changed()

    def _adapters_changed(self) -> None:
        self.reconciler.sweep_soon()
        self.feed.adapters_changed()

    def _jobs_changed(self) -> None:
        self.reconciler.pace.note_requests(len(self.jobs))
        self.feed.gauges_changed()

    def _take_report(self, report: EngineReport) -> None:
        if report.tiers != self._last_report.tiers:
            self.feed.gauges_changed()
        self._last_report = report
        self._watchdog.note_report(report.rates)
        # Blocks first, so that routers know of them by the time the next turn is sent.
        for tier, changes in report.blocks.items():
            self.feed.blocks_changed(tier, changes)
        self.jobs.deliver(report.outputs)

    def gauges(self) -> Gauges:
        slots = self.pool.admission.slots
        return Gauges(
            running=self.jobs.running,
            waiting=self.jobs.waiting,
            spare_slots=self.pool.admission.slots.spare_count,
            load=self.jobs.load_by_router(),
            rates=replace(
                self._last_report.rates,
                fetch=self._loader.fetch_time.value,
                read=self._loader.read_time.value,
                copy=self.pool.copy_time.value,
            ),
            tiers=self._last_report.tiers,
            leaving=self._leaving,
            closed=self._closed,
            checking_for=self._loader.readings.checking_for,
            in_use=tuple({s.revision.name for s in slots if s.users and s.revision}),
            retired_in_use=self.reconciler.retired_in_use,
        )
