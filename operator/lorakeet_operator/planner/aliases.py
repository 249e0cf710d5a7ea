"""Which adapter each alias means."""

from collections import defaultdict
from collections.abc import Container, Mapping

from lorakeet_core.errors import Failure, quoted
from lorakeet_core.names import namespace_of
from lorakeet_operator.planner.model import Record


def grant_aliases(
    records: Mapping[str, Record], base_models: Container[str]
) -> tuple[dict[str, list[str]], dict[str, list[Failure]]]:
    """By adapter, those that it has, and why it lacks the others. The older of two wins."""
    granted: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[Failure]] = defaultdict(list)
    winners: dict[tuple[str, str], str] = {}
    wishes = [
        (r.created, n, r.spec.aliases) for n, r in records.items() if r.spec and r.spec.aliases
    ]
    for _, name, aliases in sorted(wishes):
        namespace = namespace_of(name)
        for alias in dict.fromkeys(aliases):
            named = alias if alias.startswith(f"{namespace}/") else f"{namespace}/{alias}"
            if alias in base_models:
                winner = "a base model"
            else:
                winner = named if named in records else winners.setdefault((namespace, alias), name)
            if winner == name:
                granted[name].append(alias)
            else:
                refused[name].append(Failure("AliasTaken", f"{quoted(alias)} means {winner}"))
    return dict(granted), dict(refused)
