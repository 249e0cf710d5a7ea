"""`lorakeet check`: says whether an adapter can be served, and what it uses."""

import asyncio
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from lorakeet_cli.host import require_engine
from lorakeet_cli.models import find_model
from lorakeet_core.config.secrets import SELECTOR
from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.errors import AdapterRefused, Failure, SetupError
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.gc import gc_paused
from lorakeet_core.source_uris import absolute_uri
from lorakeet_core.telemetry.logs import one_line
from lorakeet_core.types import Json
from lorakeet_operator.local.manifests import Manifest, read_manifests

if TYPE_CHECKING:
    from lorakeet_node_agent.check import Report

_TEMPLATE = "chat template"


def run_check(
    source: str,
    secret_file: Path | None,
    settings: Settings,
    pool_name: str,
    *,
    own_tokenizer: bool,
    as_json: bool,
) -> None:
    """Print the report on a source, and then raise AdapterRefused if it is refused."""
    pool = settings.pool(pool_name)
    secret = read_secret_file(secret_file).secret if secret_file else None
    model_dir = find_model_to_check(pool)
    with gc_paused():
        from lorakeet_node_agent.check import check_source

    uri = absolute_uri(source, Path.cwd())
    max_size = settings.sources.max_size
    checking = check_source(uri, secret, model_dir, pool, max_size, own_tokenizer=own_tokenizer)
    report = asyncio.run(checking)
    if as_json:
        print(json.dumps(_as_json(report), indent=2))
    else:
        for label, value in _lines(report, pool.model, own_tokenizer=own_tokenizer):
            print(f"{label:<15}{one_line(value)}")
    if refusal := report.refusal:
        raise AdapterRefused(refusal.code, f"refused ({refusal.code}): {refusal.message}")


def find_model_to_check(pool: PoolSettings) -> Path:
    require_engine()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return find_model(pool.model, pool.engine, weights=False)


def read_secret_file(path: Path) -> Manifest:
    try:
        secrets = [found for found in read_manifests(path) if found.secret is not None]
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    if len(secrets) != 1:
        raise SetupError(f"{path} should hold one Secret with the label {SELECTOR}, in valid YAML")
    return secrets[0]


def _as_json(report: "Report") -> Json:
    def failure(found: Failure) -> dict[str, str]:
        return {"reason": found.code, "message": found.message}

    differences = report.differences
    return {
        "ok": report.refusal is None,
        "digest": report.digest,
        "size": report.size,
        "baseModel": report.base_model,
        "rank": report.rank,
        "alpha": report.alpha,
        "modules": report.modules,
        "uses": report.uses,
        "invocation": report.invocation,
        "vocabSize": report.vocab_size,
        "tokenizerDiffers": None if differences is None else bool({*differences} - {_TEMPLATE}),
        "templateDiffers": None if differences is None else _TEMPLATE in differences,
        "differences": differences,
        "samplingDefaults": report.sampling_defaults and _unusual(report.sampling_defaults),
        "warnings": list(map(failure, report.warnings)),
        "refusal": failure(report.refusal) if report.refusal else None,
    }


def _unusual(defaults: SamplingDefaults) -> Json:
    """Return the fields that differ from the API's own defaults."""
    usual = asdict(SamplingDefaults())
    return {key: value for key, value in asdict(defaults).items() if value != usual[key]}


def _lines(report: "Report", model: str, *, own_tokenizer: bool) -> list[tuple[str, str]]:
    lines = [("Checked for", model)]
    if report.digest:
        lines += [("Digest", report.digest), ("Size", format_size(report.size or 0))]
    if report.modules:
        lines += [
            ("Base model", report.base_model or "not named"),
            ("LoRA", f"rank {report.rank}, alpha {report.alpha:g}, on {', '.join(report.modules)}"),
            ("Also uses", ", ".join(report.uses or ["nothing"])),
        ]
    if report.invocation:
        text = json.dumps(report.invocation_text, ensure_ascii=False)
        lines.append(("Comes on at", f"the prompt's last {text}, tokens {report.invocation}"))
    if report.differences is not None:
        unused = "" if own_tokenizer else ", not used"
        parts = ", ".join(part for part in report.differences if part != _TEMPLATE)
        has_template = _TEMPLATE in report.differences
        lines += [
            ("Tokenizer", f"differs: its own {parts}{unused}" if parts else "the base model's"),
            ("Chat template", f"differs: its own{unused}" if has_template else "the base model's"),
        ]
    if report.sampling_defaults and (defaults := _unusual(report.sampling_defaults)):
        lines.append(("Defaults", ", ".join(f"{key} {value}" for key, value in defaults.items())))
    lines += [("Warning", warning.message) for warning in report.warnings]
    return lines if report.refusal else [*lines, ("Verdict", "it can be served")]
