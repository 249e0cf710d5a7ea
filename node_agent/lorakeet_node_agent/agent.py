"""Builds the parts of one agent, and passes each part's changes on to the others."""

import asyncio
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.generate import Output
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Rates
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.adapters.crash_log import CrashLog
from lorakeet_node_agent.adapters.fetcher import Fetcher, PeerClient
from lorakeet_node_agent.adapters.host_cache import HostCache
from lorakeet_node_agent.adapters.loader import AdapterLoader
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.adapters.store import RevisionStore
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.engines.base import Engine, EngineReport
from lorakeet_node_agent.engines.watchdog import Watchdog
from lorakeet_node_agent.reconcile.kv_settings import CachePolicyFeed, OverrideApplier
from lorakeet_node_agent.reconcile.purger import Purger
from lorakeet_node_agent.reconcile.reconciler import Reconciler
from lorakeet_node_agent.reconcile.state_stream import AdapterListing, StateFeed
from lorakeet_node_agent.requests.grammar import GrammarManager
from lorakeet_node_agent.requests.manager import ActiveRequest, RequestManager
from lorakeet_node_agent.sources.access import SourceAccess
from lorakeet_node_agent.tokenizer.files import BaseTokenizer
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers, TokenizerChecker

log = logging.getLogger(__name__)


@dataclass
class _PurgeObserver:
    purger: Purger

    def note_tokens(self, active: ActiveRequest, output: Output) -> None:
        """Do nothing, since a request's blocks can go only at its end."""

    def note_end(self, active: ActiveRequest) -> None:
        self.purger.note_end(active.request)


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
        self._engine = engine
        self._leaving = False
        self._closed = False
        self._has_been_ready = False
        self._last_report = EngineReport([], {}, {}, Rates())
        self._watchdog = Watchdog()
        for warning in tokenizer.generation_config.warnings:
            log.warning("the base model: %s", warning)

        # An adapter goes from a source or a peer to the store, then to RAM, then to a slot.
        access = SourceAccess()
        self.store = RevisionStore(
            state_dir / "store",
            settings.adapters.disk_size,
            needs=lambda: self.reconciler.store_needs(),
            on_change=self._adapters_changed,
        )
        fetcher = Fetcher(self.store, peers, access)
        ram = HostCache(settings.adapters.ram_size)
        crash_log = CrashLog(self.store.root, on_change=lambda: self.feed.send_heartbeats())
        loader = AdapterLoader(
            engine,
            self.store,
            ram,
            fetcher,
            crash_log,
            on_change=lambda: self.pool.refresh(),
            base_generation_config=tokenizer.generation_config,
            model_name=settings.model,
        )
        memory = engine.info.adapter_memory
        pin_room = memory.pin_room(settings.max_pinned, counts_slots=settings.slots != "auto")
        admission = Admission(
            memory,
            engine.info.max_seqs,
            settings.idle_after,
            engine.info.kv_tokens,
            loader.footprint,
            pin_room,
        )
        self.pool: AdapterPool = AdapterPool(engine, loader, admission, self._adapters_changed)
        checker = TokenizerChecker(tokenizer, state_dir / "tokenizers", crash_log)
        self.tokenizers = RevisionTokenizers(checker, self.pool, loader)

        # Routers send requests, and follow the state stream with the operator.
        grammars = GrammarManager(tokenizer.bundle, self.tokenizers)
        self.requests = RequestManager(engine, self.pool, grammars, self._requests_changed)
        self.info = AgentInfo(
            pid=os.getpid(),
            model_identity=engine.info.model_identity,
            tokenizer=bundle_digest(tokenizer.bundle),
            vocab_size=engine.info.vocab_size,
            max_model_len=engine.info.max_model_len,
            max_seqs=engine.info.max_seqs,
            slots=memory.room.slots,
            max_pinned=pin_room.slots,
            name=name,
            device_bytes=engine.info.device_bytes,
            block_tokens=engine.info.block_tokens,
            needs_tag_ids=not engine.info.takes_masks,
            step_tokens=engine.info.step_tokens,
            runs_short_first=engine.info.runs_short_first,
            no_tiers_because=engine.info.no_tiers_because,
            fatal_files=crash_log.fatal_files,
            adapter_room=memory.room,
            pin_room=pin_room,
            auto_slots=settings.slots == "auto",
            sampling_defaults=tokenizer.generation_config.sampling_defaults(),
        )
        self.feed: StateFeed = StateFeed(self.info, self.gauges, self._list_adapters)

        # The operator sends the desired state.
        state_file = state_dir / "desired.json"
        self.reconciler: Reconciler = Reconciler(
            name, self.pool, self.tokenizers, access, state_file, self._reconciler_changed
        )
        self._cache_policy = CachePolicyFeed(engine, self.pool, self.reconciler)
        self._override_applier = OverrideApplier(
            engine, settings, kv_folder or name, self.feed.overrides_changed
        )
        self._purger = Purger(
            engine,
            self.reconciler,
            self.requests.unfinished,
            grammars.forget,
            self.feed.purging_changed,
        )
        self.requests.observers.append(_PurgeObserver(self._purger))
        self.reconciler.restore()

    async def run(self) -> None:
        """Run until cancelled. An engine's error is raised, since only a new process mends it."""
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
                self._purger.run(),
                self._send_heartbeats(),
            )
        finally:
            self.reconciler.close()
            self._engine.stop()

    def not_ready_because(self) -> str | None:
        """Return the cause, or None once a rolling upgrade may go on to stop the next agent."""
        if self._leaving:
            return "it is stopping"
        if not self._has_been_ready:
            if self.reconciler.received is None:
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

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.feed.send_heartbeats()
            self._watchdog.note_beat()
            if self._watchdog.has_hung:
                log.error("the engine has hung for %g s: exiting", self._watchdog.silent_seconds)
                os._exit(1)  # An orderly exit would wait for its thread.

    def _reconciler_changed(self) -> None:
        self._override_applier.follow(self.reconciler.overrides)
        self._purger.follow(self.reconciler.purges)
        self._adapters_changed()

    def _adapters_changed(self) -> None:
        self.reconciler.sweep_soon()
        self.feed.adapters_changed()

    def _requests_changed(self) -> None:
        self.reconciler.pacer.note_requests(len(self.requests))
        self.feed.gauges_changed()

    def _take_report(self, report: EngineReport) -> None:
        if report.tiers != self._last_report.tiers:
            self.feed.gauges_changed()
        self._last_report = report
        self._watchdog.note_report(report.rates)
        # Blocks go first, so that routers know of them by the time a chat's next turn is sent.
        for tier, changes in report.blocks.items():
            self.feed.blocks_changed(tier, changes)
        self.requests.deliver(report.outputs)

    def _list_adapters(self) -> AdapterListing:
        resolutions = self.reconciler.resolver.resolutions
        copies = self.reconciler.prefetcher.copies()
        return AdapterListing(self.tokenizers.holdings(), resolutions, copies)

    def gauges(self) -> Gauges:
        slots = self.pool.admission.slots
        loader = self.pool.loader
        return Gauges(
            running=self.requests.running,
            waiting=self.requests.waiting,
            spare_slots=slots.available.slots,
            spare_bytes=slots.available.bytes,
            load=self.requests.load_by_router(),
            rates=replace(
                self._last_report.rates,
                fetch=loader.fetch_time.value,
                read=loader.read_time.value,
                copy=self.pool.copy_time.value,
            ),
            tiers=self._last_report.tiers,
            leaving=self._leaving,
            closed=self._closed,
            checking_for=loader.crash_log.checking_for,
            in_use=tuple({s.revision.name for s in (*slots.pinned, *slots.busy) if s.users}),
            retired_in_use=self.reconciler.retired_in_use,
        )
