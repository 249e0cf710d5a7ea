"""Runs an import. Only YAML goes to standard output, and only once every adapter is checked."""

import asyncio
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from lorakeet_cli.check import find_model_to_check, read_secret_file
from lorakeet_cli.console import progress
from lorakeet_cli.importing.places import Candidate, Findings, Tree, find_candidates
from lorakeet_cli.importing.pool_settings import SettingsPlan
from lorakeet_cli.importing.resources import Destination, adapter_document
from lorakeet_core.config.secrets import Secret
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import AdapterRefused, SetupError, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE, check_label
from lorakeet_core.protocol.digests import ADAPTER_CONFIG, short_digest
from lorakeet_core.runtime.gc import gc_paused
from lorakeet_core.source_uris import HUB, S3
from lorakeet_core.telemetry.logs import one_line
from lorakeet_core.validation import explain
from lorakeet_operator.local.old_names import name_adapters

if TYPE_CHECKING:
    from lorakeet_node_agent.check import Checker, Report

# Hashing and downloading let other threads run. Each download takes its size of the temporary disk.
CHECKS_AT_ONCE = 4
_NAMES_SHOWN = 10


def run_import(
    folder: str | None,
    uri: str | None,
    plan: SettingsPlan,
    destination: Destination,
    secret_file: Path | None,
    settings_file: Path | None,
) -> None:
    """Print the Adapters that pass, and then raise AdapterRefused if any does not."""
    namespace = _namespace(destination)
    if folder is None and (uri or not plan.modules):
        raise SetupError("give DIR, a folder or an s3:// prefix with adapters in it")
    root = None if folder is None else Tree.of(folder, "DIR", (S3,))
    seen_as = Tree.of(uri, "--uri", (S3, HUB)) if uri else None
    given = read_secret_file(secret_file) if secret_file else None
    secret = given.secret if given else None
    secret_name = given.name.partition("/")[2] if given and given.name else None
    findings = find_candidates(root, seen_as, plan.modules, secret)
    for note in (*plan.notes, *_notes_on(findings)):
        _tell(note)
    refusals = [("/".join(parts), why) for parts, why in findings.search.faults.items()]
    if not (candidates := findings.candidates) and not refusals:
        raise SetupError(f"no folder in {folder} has an {ADAPTER_CONFIG}")
    if settings_file:
        _write_settings(settings_file, plan)
    reports = _check(candidates, secret, plan.settings, destination)
    old_names = [candidate.old_names for candidate in candidates]
    namings = name_adapters(old_names, namespace, plan.settings.base_models)
    documents = []
    warned: dict[str, list[str]] = defaultdict(list)
    for index, (candidate, naming) in enumerate(zip(candidates, namings, strict=True)):
        label = candidate.old_names[0]
        try:
            version = _version(candidate, reports.get(index))
            document = adapter_document(
                naming, candidate.agents_uri, version, secret_name, destination
            )
        except AdapterRefused as error:
            refusals.append((label, f"{error} ({error.reason})"))
        except ValidationError as error:
            refusals.append((label, explain(error)))
        else:
            documents.append(document)
            for message in (*naming.lost, *(each.message for each in reports[index].warnings)):
                warned[message].append(label)
    if plan.is_from_vllm and not settings_file:
        heading = "The settings, which --write-settings FILE saves for `up --config` or `helm -f`:"
        _print(textwrap.indent(f"{heading}\n{plan.as_yaml()}", "# "))
    _print("".join(documents))
    _summarise(len(documents), warned, refusals)


def _namespace(destination: Destination) -> str:
    try:
        return check_label(destination.namespace or DEFAULT_NAMESPACE)
    except ValueError as error:
        raise SetupError(f"--namespace: {error}") from None


def _notes_on(findings: Findings) -> list[str]:
    search = findings.search
    notes = [
        f"Passed over {'/'.join(parts)}, which {why}" for parts, why in search.bad_links.items()
    ]
    if search.checkpoints:
        notes.append(
            f"Passed over {len(search.checkpoints):,} checkpoint(s) inside adapters' folders, "
            f"such as {'/'.join(search.checkpoints[0])}"
        )
    notes += [f"Took {folder} in DIR for vLLM's {path}" for path, folder in findings.moved]
    return notes


def _write_settings(path: Path, plan: SettingsPlan) -> None:
    try:
        path.write_text(plan.as_yaml())
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None


def _check(
    candidates: Sequence[Candidate],
    secret: Secret | None,
    settings: Settings,
    destination: Destination,
) -> dict[int, "Report"]:
    """Return the report on each candidate that has files, by its index."""
    pool = settings.pool(destination.pool)
    model_dir = find_model_to_check(pool)
    _tell(f"Checking {len(candidates):,} adapter(s) for {pool.model}")
    with gc_paused():
        from lorakeet_node_agent.check import Checker

    is_own = destination.tokenizer == "adapter"
    uris = {index: each.uri for index, each in enumerate(candidates) if not each.fault}
    checker = Checker(secret, model_dir, pool, settings.sources.max_size, own_tokenizer=is_own)
    with closing(checker):
        return asyncio.run(_check_all(checker, uris))


async def _check_all(checker: "Checker", uris: dict[int, str]) -> dict[int, "Report"]:
    reports: dict[int, Report] = {}
    waiting = iter(uris.items())
    with progress("Checked", len(uris)) as show:

        async def check_in_turn() -> None:
            for index, uri in waiting:
                reports[index] = await checker.check(uri)
                show(len(reports), "")

        async with asyncio.TaskGroup() as tasks:
            for _ in range(CHECKS_AT_ONCE):
                tasks.create_task(check_in_turn())
    return reports


def _version(candidate: Candidate, report: "Report | None") -> str:
    """Name the version after the files, so that a later import rolls out only what has changed."""
    if report is None:
        raise AdapterRefused("SourceNotFound", candidate.fault)
    if report.refusal:
        raise AdapterRefused(report.refusal.code, report.refusal.message)
    return short_digest(report.digest or "")


def _summarise(
    imported: int, warned: dict[str, list[str]], refusals: list[tuple[str, str]]
) -> None:
    for message, labels in warned.items():
        more = len(labels) - _NAMES_SHOWN
        names = ", ".join(map(quoted, labels[:_NAMES_SHOWN]))
        _tell(f"Warning for {names}{f' and {more:,} more' if more > 0 else ''}: {message}")
    for label, cause in refusals:
        _tell(f"Refused {quoted(label, 300)}: {cause}")
    if refusals:
        raise AdapterRefused("Refused", f"imported {imported:,}, and refused {len(refusals):,}")
    _tell(f"Imported {imported:,} adapter(s)")


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # YAML is UTF-8, whatever the locale.
    sys.stdout.flush()


def _tell(text: str) -> None:
    print(one_line(text), file=sys.stderr)
