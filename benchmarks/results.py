"""What a benchmark returns: rows of figures, and the targets that they are judged by."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

RPCLOADER = "rpcloader"
TORCH = "torch"
RPCDATALOADER = "RPCDataloader"
LOADERS = (RPCLOADER, TORCH, RPCDATALOADER)

RELATIONS = {"at least": operator.ge, "under": operator.lt}

Rounds = dict[str, list[float]]  # Each contender's figure in each round.


@dataclass(frozen=True)
class Table:
    """The first column is the subject of ratios and targets. Other contenders go under "Also"."""

    title: str
    columns: Sequence[str] = (RPCLOADER,)
    ratios: bool = True


@dataclass(frozen=True)
class Target:
    """A bound on the subject's median or, with `times`, on its ratio to that contender's."""

    relation: str
    bound: float
    times: str | None = None
    within_noise: bool = False
    why: str = ""


@dataclass(frozen=True)
class Row:
    table: Table
    label: str
    rounds: Rounds
    targets: Sequence[Target] = ()

    @property
    def subject(self) -> str:
        return self.table.columns[0]

    def median(self, contender: str) -> float:
        return statistics.median(self.rounds[contender])

    def ratios(self) -> dict[str, float]:
        """Return the subject's median divided by each other contender's."""
        if not self.table.ratios or self.subject not in self.rounds:
            return {}
        others = [name for name in self.rounds if name != self.subject]
        return {name: self.median(self.subject) / self.median(name) for name in others}

    def verdict(self, target: Target) -> str:
        if not {self.subject, target.times or self.subject} <= self.rounds.keys():
            return "not measured"
        value = self.median(self.subject)
        bound = target.bound * (self.median(target.times) if target.times else 1)
        if RELATIONS[target.relation](value, bound):
            return "met"
        if target.within_noise and abs(value - bound) <= self._noise(target):
            return "met within noise"
        return "missed"

    def _noise(self, target: Target) -> float:
        """Return a round's median distance from the median, which one bad round can't widen."""
        return sum(
            statistics.median(abs(value - self.median(name)) for value in self.rounds[name])
            for name in {self.subject, target.times or self.subject}
        )
