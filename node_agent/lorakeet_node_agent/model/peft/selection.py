"""Works out which modules a config selects, and the rank and scale of each, by PEFT's rules."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_node_agent.model.config import EMBEDDING, HEAD, ModelShapes
from lorakeet_node_agent.model.layout import Layout
from lorakeet_node_agent.model.misfit import Misfit
from lorakeet_node_agent.model.peft.config import Names, PeftConfig
from lorakeet_node_agent.model.peft.patterns import match_paths

TABLES = (EMBEDDING, HEAD)
_TABLE_NAMES = ("embed_tokens", HEAD)
_LAYER = re.compile(r"\.layers\.(\d+)\.")

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    adapted: dict[str, tuple[int, float]]
    """The rank and scale of each module with LoRA."""
    saved: set[str]
    """The modules of which the adapter has its own copy."""
    trainable_tokens: dict[str, tuple[int, ...]]
    tied: bool
    """Whether the head shares the embedding's saved copy, or else its LoRA."""


def select(
    config: PeftConfig,
    model: ModelShapes,
    linears: Collection[str],
    max_rank: int,
    trainer_paths: Mapping[str, str],
) -> Selection:
    """Select the modules. `trainer_paths` maps a module's path to the trainer's, if they differ."""
    modules = _Modules([*linears, *TABLES], trainer_paths)
    saved = _saved(config, model, linears, trainer_paths)
    targets = _targets(config, modules, linears)
    is_tying = config.ensure_weight_tying and model.tied_embeddings
    ties_copy = is_tying and bool(saved.intersection(TABLES))
    ties_lora = is_tying and not ties_copy and _names_a_table(config.targets)
    if ties_copy:
        saved.update(TABLES)
    targets -= saved | modules.named("exclude_modules", config.excluded)
    if ties_lora:
        targets.update(TABLES)
    keys = {path: path for path in modules.paths if path in targets}
    keys |= _parameters(config, model.layout, trainer_paths)
    patterned = _Modules(keys.values(), _with_parameters(model.layout, trainer_paths))
    ranks = patterned.first_matches("rank_pattern", config.rank_pattern)
    alphas = patterned.first_matches("alpha_pattern", config.alpha_pattern)
    adapted = {}
    for path, key in keys.items():
        rank = ranks.get(key, config.rank)
        alpha = alphas.get(key, config.alpha)
        if rank > max_rank:
            raise AdapterRefused(
                "RankTooHigh",
                f"its rank, {quoted(rank)}, is above the pool's maxRank of {max_rank}: "
                "raise that, or train with a lower rank",
            )
        adapted[path] = rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)
    if ties_lora and EMBEDDING in adapted:
        adapted[HEAD] = adapted[EMBEDDING][0], adapted[HEAD][1]
    if not adapted:
        raise Misfit("InvalidConfig", "target_modules names no module of the base model")
    return Selection(
        adapted, saved, _trainable_tokens(config, trainer_paths), ties_copy or ties_lora
    )


class _Modules:
    """Finds modules by name or by pattern, under our paths or the trainer's."""

    def __init__(self, paths: Iterable[str], trainer_paths: Mapping[str, str]) -> None:
        self.paths = list(paths)
        self._by_name = {name: p for p in self.paths for name in (p, trainer_paths.get(p, p))}

    def named(self, option: str, names: Names) -> set[str]:
        if isinstance(names, str):
            return next(self.matching(option, {names: names})) if names else set()
        ends = tuple(f".{name}" for name in names)
        return {path for name, path in self._by_name.items() if f".{name}".endswith(ends)}

    def exactly(self, names: Iterable[str]) -> set[str]:
        return {self._by_name[name] for name in names if name in self._by_name}

    def matching(self, option: str, patterns: dict[str, str]) -> Iterator[set[str]]:
        return map(self.exactly, match_paths(option, patterns, tuple(self._by_name)))

    def first_matches(self, option: str, values: Mapping[str, T]) -> dict[str, T]:
        matches = self.matching(option, {key: rf"(.*\.)?({key})" for key in values})
        first: dict[str, T] = {}
        for paths, value in zip(matches, values.values(), strict=True):
            first |= dict.fromkeys(paths - first.keys(), value)
        return first


def _targets(config: PeftConfig, modules: _Modules, linears: Collection[str]) -> set[str]:
    if isinstance(config.targets, str) and config.targets.lower() == "all-linear":
        return set(linears)
    targets = modules.named("target_modules", config.targets)
    if isinstance(config.targets, str) or not config.layers:
        return targets
    if config.layers_patterns:
        patterns = {name: rf"(?:.*\.)?{name}\.\d+\..*" for name in config.layers_patterns}
        targets &= {
            path for paths in modules.matching("layers_pattern", patterns) for path in paths
        }
    # The choice of layers does not apply to a whole path.
    in_layers = {path for path in targets if _layer_of(path) in config.layers}
    return in_layers | modules.exactly(config.targets)


def _layer_of(path: str) -> int | None:
    return int(found[1]) if (found := _LAYER.search(path)) else None


def _parameters(
    config: PeftConfig, layout: Layout, trainer_paths: Mapping[str, str]
) -> dict[str, str]:
    """Return the paths that target_parameters selects, each with the path of its parameter."""
    if not config.parameters:
        return {}
    owners = {f"{path}.weight": path for path in layout.linears}
    owners |= {path: path for path in layout.stacked_experts}
    parameters = _Modules(owners, _with_parameters(layout, trainer_paths))
    chosen: set[str] = set()
    for name in config.parameters:
        if not (named := parameters.named("target_parameters", (name,))):
            raise AdapterRefused(
                "UnsupportedOption",
                f"target_parameters names {quoted(name)}, and no LoRA is applied to such a "
                f"weight of a {layout.model_type} model: train without it",
            )
        chosen |= named
    return {path: key for key, path in owners.items() if key in chosen}


def _with_parameters(layout: Layout, trainer_paths: Mapping[str, str]) -> dict[str, str]:
    """Add the trainer's paths for the parameters of those modules."""
    paths = dict(trainer_paths)
    for ours, theirs in trainer_paths.items():
        for name in layout.experts[ours].stacked if ours in layout.experts else ["weight"]:
            paths[f"{ours}.{name}"] = f"{theirs}.{name}"
    return paths


def _names_a_table(targets: Names) -> bool:
    if isinstance(targets, str):
        return any(match_paths("target_modules", {targets: targets}, _TABLE_NAMES))
    return any(target.rpartition(".")[2] in _TABLE_NAMES for target in targets)


def _saved(
    config: PeftConfig,
    model: ModelShapes,
    projections: Iterable[str],
    trainer_paths: Mapping[str, str],
) -> set[str]:
    if not (names := config.saved_modules):
        return set()
    blocks = {path.rsplit(".", parts)[0] for path in projections for parts in (0, 1, 2)}
    if others := _Modules(blocks, trainer_paths).named("modules_to_save", names):
        raise AdapterRefused(
            "UnsupportedOption",
            f"modules_to_save has a whole copy of {min(others)}. Lorakeet applies copies of "
            "embed_tokens, lm_head and the norms: train other modules with LoRA",
        )
    return _Modules([*TABLES, *model.norm_sizes], trainer_paths).named("modules_to_save", names)


def _trainable_tokens(
    config: PeftConfig, trainer_paths: Mapping[str, str]
) -> dict[str, tuple[int, ...]]:
    tokens: dict[str, tuple[int, ...]] = {}
    for name, ids in config.trainable_tokens.items():
        if not (paths := _Modules(TABLES, trainer_paths).named("trainable_token_indices", (name,))):
            raise AdapterRefused(
                "UnsupportedOption",
                f"trainable_token_indices names {quoted(name)}, not embed_tokens or lm_head",
            )
        tokens |= dict.fromkeys(paths, ids)
    return tokens
