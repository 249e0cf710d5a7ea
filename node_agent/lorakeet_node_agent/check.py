"""Checks a source as an agent and the operator would, with no base weights."""

import asyncio
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from tokenizers import Tokenizer

from lorakeet_core.config.base_models import NO_EFFECT, check_base_model
from lorakeet_core.config.secrets import Secret
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import Failure, SetupError
from lorakeet_core.protocol.desired_state import Credentials, SourcePolicy
from lorakeet_core.protocol.digests import revision_digest, tokenizer_files
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_node_agent.adapters.loader import refusal_for
from lorakeet_node_agent.adapters.store import Draft, Need, RevisionStore, folder_size
from lorakeet_node_agent.engines.vllm.adapters import refuse_huge_padding, refuse_unless_plain
from lorakeet_node_agent.model.config import read_model_shapes
from lorakeet_node_agent.model.generation_config import read_generation_config
from lorakeet_node_agent.model.misfit import naming_both_models
from lorakeet_node_agent.model.peft import adapter
from lorakeet_node_agent.sources.access import SourceAccess, SourceLocation
from lorakeet_node_agent.sources.local import FolderSource
from lorakeet_node_agent.tokenizer.files import BaseTokenizer, read_base_tokenizer
from lorakeet_node_agent.tokenizer.registry import TokenizerChecker

GIVEN_SECRET = "in --secret"


@dataclass
class Report:
    """What a check found. Fields that a refusal kept it from reaching stay None."""

    digest: str | None = None
    size: int | None = None
    base_model: str | None = None
    rank: int | None = None
    alpha: float | None = None
    modules: list[str] | None = None
    uses: list[str] | None = None
    invocation: list[int] | None = None
    """The tokens that turn on an activated adapter. Any other adapter has none."""
    invocation_text: str | None = None
    vocab_size: int | None = None
    differences: list[str] | None = None
    sampling_defaults: SamplingDefaults | None = None
    warnings: list[Failure] = field(default_factory=list)
    refusal: Failure | None = None


class Checker:
    """Checks any number of sources for one pool, and reads the base model's files only once."""

    def __init__(
        self,
        secret: Secret | None,
        model_dir: Path,
        pool: PoolSettings,
        max_size: int,
        *,
        own_tokenizer: bool,
    ) -> None:
        self._model_dir = model_dir
        self._pool = pool
        self._own_tokenizer = own_tokenizer
        self._shapes = read_model_shapes(model_dir)
        self._generation_config = read_generation_config(model_dir)
        self._secret_name = None if secret is None else GIVEN_SECRET
        self._access = SourceAccess()
        secrets = {} if secret is None else {GIVEN_SECRET: secret}
        self._access.update(SourcePolicy(max_size), Credentials(secrets))
        self._scratch = tempfile.TemporaryDirectory(prefix="lorakeet-")

    def close(self) -> None:
        self._scratch.cleanup()

    async def check(self, uri: str) -> Report:
        report = Report()
        # Each check has its own store, so that those under way take none of its room.
        with tempfile.TemporaryDirectory(dir=self._scratch.name) as scratch:
            store = RevisionStore(Path(scratch), self._pool.adapters.disk_size)
            try:
                with store.draft(Need.SERVED) as draft:
                    await self._fetch(uri, draft)
                    await asyncio.to_thread(self._check_files, report, draft.folder)
                    fault = await self._check_tokenizer(report, draft.folder)
            except SetupError:  # The base model's own files are at fault.
                raise
            except Exception as error:
                report.refusal = refusal_for(error)
                return report
        verdict = check_base_model(report.base_model, self._pool)
        report.warnings += filter(None, [verdict.warning])
        report.refusal = verdict.refusal or fault
        return report

    @cached_property
    def _base_tokenizer(self) -> BaseTokenizer:
        return read_base_tokenizer(self._model_dir, self._pool.chat_template)

    @cached_property
    def _tokenizers(self) -> TokenizerChecker:
        return TokenizerChecker(self._base_tokenizer, Path(self._scratch.name, "text"))

    @cached_property
    def _decoder(self) -> Tokenizer:
        return Tokenizer.from_str(self._base_tokenizer.bundle.tokenizer_json)

    async def _fetch(self, uri: str, draft: Draft) -> None:
        async with self._access.open(SourceLocation(uri, secret=self._secret_name)) as source:
            listing = await source.list_files()
            if isinstance(source, FolderSource):
                source.link(listing, draft)
            else:
                await source.copy(listing, draft)

    def _check_files(self, report: Report, folder: Path) -> None:
        report.digest = revision_digest(folder)
        report.size = folder_size(folder)
        with naming_both_models(self._pool.model):
            self._check_weights(report, folder)
        config = read_generation_config(folder).over(self._generation_config)
        report.sampling_defaults = config.sampling_defaults()
        report.warnings += [Failure("DefaultNotApplied", warning) for warning in config.warnings]

    def _check_weights(self, report: Report, folder: Path) -> None:
        model = self._shapes
        pool = self._pool
        # Both choices of `auto` have the same range.
        dtype = getattr(torch, pool.dtype.replace("auto", "float32"))
        weights = adapter.read_peft(folder, model, pool.max_rank, dtype)
        report.base_model = weights.config.base_model
        report.alpha = weights.config.alpha
        report.rank = adapter.highest_rank(weights)
        report.modules = adapter.adapted_modules(weights)
        report.uses = adapter.features(weights, model)
        report.invocation = list(weights.config.invocation)
        if tokens := report.invocation:
            report.invocation_text = self._decoder.decode(tokens, skip_special_tokens=False)
        report.vocab_size = weights.vocab_size
        if weights.has_no_effect:
            report.warnings.append(NO_EFFECT)
        if pool.engine == "vllm":
            refuse_unless_plain(weights, model)
            refuse_huge_padding(weights, model, pool.adapters.ram_size)

    async def _check_tokenizer(self, report: Report, folder: Path) -> Failure | None:
        report.differences = []
        if not tokenizer_files(folder):
            return None
        tokenizer = await self._tokenizers.read(folder)
        report.differences = list(tokenizer.differences)
        return tokenizer.refusal(report.vocab_size or 0) if self._own_tokenizer else None


async def check_source(
    uri: str,
    secret: Secret | None,
    model_dir: Path,
    pool: PoolSettings,
    max_size: int,
    *,
    own_tokenizer: bool,
) -> Report:
    with closing(Checker(secret, model_dir, pool, max_size, own_tokenizer=own_tokenizer)) as one:
        return await one.check(uri)
