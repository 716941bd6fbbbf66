"""Turns the members' running totals into one measurement for each window of loading time."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

# Batches come in waves, so a window must hold several of them to show a rate.
_MIN_BATCHES = 8
_MIN_WAVES = 4
_BUSY_SHARE = 0.7
_COMPUTING_SHARE = 0.5
# A loop that does nothing but load would seem to want endless samples.
_MAX_WAIT_SHARE = 0.95

Limit = Literal["cpu", "storage", "network", "trainer"]


class NodeTotals(msgspec.Struct, array_like=True):
    """Sums over the batches that one node has delivered to one member."""

    workers: int = 0
    batches: int = 0
    samples: int = 0
    work_s: float = 0.0
    blocked_s: float = 0.0
    transfer_s: float = 0.0

    def add(self, other: "NodeTotals", sign: int = 1) -> None:
        self.batches += sign * other.batches
        self.samples += sign * other.samples
        self.work_s += sign * other.work_s
        self.blocked_s += sign * other.blocked_s
        self.transfer_s += sign * other.transfer_s


class Totals(msgspec.Struct):
    """What one member has loaded. Being sums, they lose nothing when a report is missed."""

    elapsed_s: float = 0.0
    wait_s: float = 0.0
    nodes: dict[str, NodeTotals] = {}
    # The one that it has lately read most of, numbered in the order of their first use.
    dataset: int = 0


@dataclass(frozen=True)
class Load:
    """One window. Rates are in samples a second, over all members."""

    dataset: int
    rate: float
    # Of the member that waits most, since the others wait for it in their own step.
    wait_share: float
    # What would hold the rate back, if the trainer waits.
    limit: Limit
    # How many of the pool's own nodes delivered, their rate, and how busy they were.
    nodes: int
    pool_rate: float
    busy_share: float
    # What one more node would give at best. 0 if that can't be told.
    node_rate: float
    # Samples by node.
    delivered: Mapping[str, int] = field(default_factory=dict)

    @property
    def wanted_rate(self) -> float:
        return self.rate / (1 - min(self.wait_share, _MAX_WAIT_SHARE))


class Gauge:
    """A window counts only time spent loading, so a pause makes at most one, however long."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._last: dict[str, Totals] = {}
        self._window: defaultdict[str, Totals] = defaultdict(Totals)
        self._datasets: Counter[int] = Counter()

    def add(self, members: Mapping[str, Totals]) -> None:
        for name, totals in members.items():
            last = self._last.get(name, totals)
            if totals.elapsed_s > last.elapsed_s:
                self._datasets[totals.dataset] += 1
                _add_difference(self._window[name], totals, last)
        self._last = dict(members)

    def take(self, pool_nodes: Container[str], cpus: int) -> Load | None:
        """The window, if it is long enough. `cpus` are those of one job, or 0."""
        elapsed_s = max((member.elapsed_s for member in self._window.values()), default=0.0)
        if elapsed_s < self._window_s:
            return None
        whole = NodeTotals()
        for member in self._window.values():
            for node in member.nodes.values():
                whole.add(node)
        if whole.batches < _MIN_BATCHES or elapsed_s < _MIN_WAVES * whole.work_s / whole.batches:
            return None
        window, self._window = self._window, defaultdict(Totals)
        datasets, self._datasets = self._datasets, Counter()
        return _load_of(window, elapsed_s, datasets.most_common(1)[0][0], pool_nodes, cpus)


def _add_difference(window: Totals, totals: Totals, last: Totals) -> None:
    window.elapsed_s += totals.elapsed_s - last.elapsed_s
    window.wait_s += totals.wait_s - last.wait_s
    for name, node in totals.nodes.items():
        before = last.nodes.get(name)
        if before and before.batches == node.batches:
            continue
        part = window.nodes.setdefault(name, NodeTotals())
        part.workers = node.workers
        part.add(node)
        if before and before.batches < node.batches:  # Or the node has left and come back.
            part.add(before, sign=-1)


@dataclass
class _Use:
    """A node's part in a window, for each second: so `busy` is a number of workers."""

    workers: int = 0
    rate: float = 0.0
    busy: float = 0.0
    computing: float = 0.0
    sending: float = 0.0


def _load_of(
    window: Mapping[str, Totals], longest_s: float, dataset: int, pool: Container[str], cpus: int
) -> Load:
    uses: defaultdict[str, _Use] = defaultdict(_Use)
    delivered: Counter[str] = Counter()
    wait_share = 0.0
    for member_name, member in window.items():
        # Members report at different moments, so each goes by its own time, if it took part.
        elapsed_s = member.elapsed_s if member.elapsed_s > longest_s / 2 else longest_s
        wait_share = max(wait_share, member.wait_s / elapsed_s)
        for name, node in member.nodes.items():
            use = uses[f"local {member_name}" if name == "local" else name]
            use.workers = max(1, node.workers)
            use.rate += node.samples / elapsed_s
            use.busy += node.work_s / elapsed_s
            use.computing += (node.work_s - node.blocked_s) / elapsed_s
            use.sending += node.transfer_s / elapsed_s
            delivered[name] += node.samples
    own = [use for name, use in uses.items() if name in pool]
    judged = own or list(uses.values())
    # A launcher may run more workers than it has CPUs, while they mostly wait.
    cores = sum(min(use.workers, cpus) if own and cpus else use.workers for use in judged)
    computing_share = sum(use.computing for use in judged) / cores
    workers_share = sum(use.busy for use in judged) / sum(use.workers for use in judged)
    busy_share = min(1.0, max(computing_share, workers_share, 1e-6))
    link_share = sum(use.sending for use in judged) / len(judged)
    full_rate = sum(use.rate for use in judged) / busy_share
    return Load(
        dataset,
        rate=sum(use.rate for use in uses.values()),
        wait_share=wait_share,
        limit=_limit(busy_share, computing_share, link_share),
        nodes=len(own),
        pool_rate=sum(use.rate for use in own),
        busy_share=busy_share,
        node_rate=full_rate / len(own) if own else full_rate / cores * cpus,
        delivered=delivered,
    )


def _limit(busy_share: float, computing_share: float, link_share: float) -> Limit:
    if link_share > max(busy_share, _COMPUTING_SHARE):
        return "network"
    if busy_share < _BUSY_SHARE:
        return "trainer"
    return "cpu" if computing_share > _COMPUTING_SHARE else "storage"
