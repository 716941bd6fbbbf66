"""Turns the members' running totals into one measurement for each window of loading time."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import msgspec

from rpcloader.trainer.scheduling.bottleneck import Limit, NodeTotals, Utilization

# Batches come in waves, so a window must hold several of them to show a rate.
_MIN_BATCHES = 8
_MIN_WAVES = 4
# Without this limit, a loop that does nothing but load would seem to want endless samples.
_MAX_WAIT_SHARE = 0.95


class Totals(msgspec.Struct):
    """What one member has loaded. These are sums, so a missed report loses nothing."""

    elapsed_s: float = 0.0
    wait_s: float = 0.0
    nodes: dict[str, NodeTotals] = {}
    # The dataset that the member has lately read most of, numbered in the order of first use.
    dataset: int = 0


@dataclass(frozen=True)
class Load:
    """The measurements of one window. Rates are in samples a second, over all members."""

    dataset: int
    rate: float
    # The share of the member that waits most, since the other ranks wait for that one.
    wait_share: float
    # What would hold the rate back, if the trainer waits.
    limit: Limit
    # How many of the pool's own nodes delivered, their rate, and how busy they were.
    nodes: int
    pool_rate: float
    busy_share: float
    # What one more node would give at best, or 0 if that is unknown.
    node_rate: float
    # The samples that each node delivered.
    delivered: Mapping[str, float] = field(default_factory=dict)

    @property
    def wanted_rate(self) -> float:
        return self.rate / (1 - min(self.wait_share, _MAX_WAIT_SHARE))


class Gauge:
    """Cuts the totals into windows of loading time. A pause of any length makes at most one."""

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
        """Ends the window if it is long enough. `cpus` are those of one job, or 0 if unknown."""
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
        # A lower count means that the node has left and come back, and its sums began again.
        if before and before.batches < node.batches:
            part.add(before, -1)


def _load_of(
    window: Mapping[str, Totals], longest_s: float, dataset: int, pool: Container[str], cpus: int
) -> Load:
    # Each node's sums over all members, scaled to one second.
    rates: defaultdict[str, NodeTotals] = defaultdict(NodeTotals)
    delivered: defaultdict[str, float] = defaultdict(float)
    wait_share = 0.0
    for member_name, member in window.items():
        # Members report at different moments, so each goes by its own time, if it took part.
        elapsed_s = member.elapsed_s if member.elapsed_s > longest_s / 2 else longest_s
        wait_share = max(wait_share, member.wait_s / elapsed_s)
        for name, node in member.nodes.items():
            rate = rates[f"local {member_name}" if name == "local" else name]
            rate.workers = max(1, node.workers)
            rate.add(node, 1 / elapsed_s)
            delivered[name] += node.samples
    own = [rate for name, rate in rates.items() if name in pool]
    # Until one of the pool's own nodes delivers, the nodes beside them show what a CPU can give.
    judged = own or list(rates.values())
    used = Utilization.of([(rate, 1.0) for rate in judged], cpus if own else 0)
    busy_share = min(1.0, max(used.busy_share, 1e-6))
    full_rate = sum(rate.samples for rate in judged) / busy_share
    share_of_one = 1 / len(own) if own else cpus / sum(rate.workers for rate in judged)
    return Load(
        dataset,
        rate=sum(rate.samples for rate in rates.values()),
        wait_share=wait_share,
        limit=used.limit,
        nodes=len(own),
        pool_rate=sum(rate.samples for rate in own),
        busy_share=busy_share,
        node_rate=full_rate * share_of_one,
        delivered=dict(delivered),
    )
