"""Checks a source as an agent and the operator would, with no base weights."""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tokenizers import Tokenizer

from lorakeet_core.config.base_models import check_base_model
from lorakeet_core.config.secrets import Secret
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import AdapterRefused, Failure
from lorakeet_core.protocol.desired_state import Credentials, SourcePolicy
from lorakeet_core.protocol.digests import revision_digest, tokenizer_files
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_node_agent.adapters.store import Need, RevisionStore, folder_size
from lorakeet_node_agent.engines.vllm.adapters import refuse_huge_padding, refuse_unless_plain
from lorakeet_node_agent.model.config import read_model_shapes
from lorakeet_node_agent.model.generation_config import read_generation_config
from lorakeet_node_agent.model.peft import adapter
from lorakeet_node_agent.sources.access import SourceAccess, SourceLocation
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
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


async def check_source(
    uri: str,
    secret: Secret | None,
    model_dir: Path,
    pool: PoolSettings,
    max_size: int,
    *,
    own_tokenizer: bool,
) -> Report:
    report = Report()
    access = SourceAccess()
    secrets = {} if secret is None else {GIVEN_SECRET: secret}
    access.update(SourcePolicy(max_size), Credentials(secrets))
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        store = RevisionStore(Path(scratch, "store"), pool.adapters.disk_size)
        try:
            with store.draft(Need.SERVED) as copy:
                async with access.open(
                    SourceLocation(uri, secret=next(iter(secrets), None))
                ) as source:
                    await source.copy(await source.list_files(), copy)
                draft = copy.folder
                report.digest = revision_digest(draft)
                report.size = folder_size(draft)
                vocab_size = await asyncio.to_thread(_check_weights, report, draft, model_dir, pool)
                _check_sampling_defaults(report, draft, model_dir)
                report.differences = []
                fault = None
                if tokenizer_files(draft):
                    base = read_base_tokenizer(model_dir, pool.chat_template)
                    tokenizer = await TokenizerChecker(base, Path(scratch, "text")).read(draft)
                    report.differences = list(tokenizer.differences)
                    fault = tokenizer.refusal(vocab_size) if own_tokenizer else None
        except AdapterRefused as error:
            report.refusal = error.failure
            return report
    verdict = check_base_model(report.base_model, pool)
    report.warnings += filter(None, [verdict.warning])
    report.refusal = verdict.refusal or fault
    return report


def _check_sampling_defaults(report: Report, folder: Path, model_dir: Path) -> None:
    config = read_generation_config(folder).over(read_generation_config(model_dir))
    report.sampling_defaults = config.sampling_defaults()
    report.warnings += [Failure("DefaultNotApplied", warning) for warning in config.warnings]


def _check_weights(report: Report, folder: Path, model_dir: Path, pool: PoolSettings) -> int:
    model = read_model_shapes(model_dir)
    # Both choices of `auto` have the same range.
    dtype = getattr(torch, pool.dtype.replace("auto", "float32"))
    weights = adapter.read_peft(folder, model, pool.max_rank, dtype)
    report.base_model = weights.config.base_model
    report.alpha = weights.config.alpha
    report.rank = adapter.highest_rank(weights)
    report.modules = adapter.adapted_modules(weights)
    report.uses = adapter.features(weights, model)
    report.invocation = list(weights.config.invocation)
    if report.invocation:
        tokenizer = Tokenizer.from_str(read_base_tokenizer(model_dir).bundle.tokenizer_json)
        report.invocation_text = tokenizer.decode(report.invocation, skip_special_tokens=False)
    report.vocab_size = weights.vocab_size
    if pool.engine == "vllm":
        refuse_unless_plain(weights, model)
        refuse_huge_padding(weights, model, pool.adapters.ram_size)
    return weights.vocab_size
