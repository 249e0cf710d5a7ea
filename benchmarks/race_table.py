"""A figure of `make bench`: each contestant, Lorakeet's lead and the machine's limit."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field

from contestants.lorakeet import Lorakeet
from contestants.transformers_peft import TransformersPeft
from figures import ratios, report
from workload import Reply


@dataclass
class Table:
    """One figure: a value for each contestant and round."""

    title: str
    tokens: int | None = None
    """With them, the figure is a speed. Without, it is a time."""
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    texts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    least_seconds: list[float] = field(default_factory=list)

    def add(self, name: str, seconds: float, replies: list[Reply]) -> None:
        self.seconds[name].append(seconds)
        self.texts[name] += [reply.text for reply in replies]

    def show(self) -> None:
        print(self.title)
        for name, seconds in self.seconds.items():
            self._report(name, seconds)
        ours = self.seconds[Lorakeet.name]
        if peers := [seconds for name, seconds in self.seconds.items() if name != Lorakeet.name]:
            best = [min(round_) for round_ in zip(*peers, strict=True)]
            report("ahead of the best peer", ratios(best, ours), "x")
        if self.least_seconds:
            self._report("the machine's limit", self.least_seconds)
            report(
                "Lorakeet's share of it", [100 * r for r in ratios(self.least_seconds, ours)], "%"
            )
        if self.tokens and TransformersPeft.name in self.texts:
            self._show_agreement()

    def _report(self, label: str, seconds: list[float]) -> None:
        if self.tokens:
            report(label, [self.tokens / each for each in seconds], "tok/s")
        else:
            report(label, seconds, "s")

    def _show_agreement(self) -> None:
        expected = self.texts[TransformersPeft.name]
        for name, texts in self.texts.items():
            if name != TransformersPeft.name:
                equal = sum(map(operator.eq, texts, expected))
                print(f"  {name}: {equal} of {len(expected)} replies are PEFT's exactly")
