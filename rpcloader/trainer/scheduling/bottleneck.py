"""Sums up delivered batches, and judges from the sums what limits the trainer's rate.

A loader's verdict and the sizing of an elastic pool both use this, so that they can't disagree.
It imports no torch, because a pool's manager has none.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

import msgspec

from rpcloader.net.messages import Timing

Limit = Literal["trainer", "cpu", "storage", "network"]

# A trainer that waits for less of its time than this is fed.
TOLERATED_WAIT_SHARE = 0.015
# Nodes that are busy for less of their time than this have room for more work.
BUSY_SHARE = 0.7
_FULL_LINK_SHARE = 0.5


class NodeTotals(msgspec.Struct, array_like=True):
    """Sums over the batches that one node has delivered. `workers` is its latest count."""

    workers: int = 0
    batches: float = 0
    samples: float = 0
    work_s: float = 0.0
    # The parts of `work_s` in which workers were blocked, and in which they loaded samples.
    blocked_s: float = 0.0
    fetch_s: float = 0.0
    transfer_s: float = 0.0
    # Other trainers' work that this trainer had to wait for.
    rivals_s: float = 0.0

    def count(self, timing: Timing, workers: int, transfer_s: float) -> None:
        """Adds one batch."""
        self.workers = workers
        self.batches += 1
        self.samples += timing.samples
        self.work_s += timing.total_s
        self.blocked_s += timing.blocked_s
        self.fetch_s += timing.fetch_s
        self.transfer_s += transfer_s
        self.rivals_s += timing.rivals_s

    def add(self, other: "NodeTotals", factor: float = 1) -> None:
        """Adds each of the other's sums, multiplied by `factor`."""
        for name in self.__struct_fields__[1:]:
            setattr(self, name, getattr(self, name) + factor * getattr(other, name))


class Utilization(NamedTuple):
    """The shares of their time for which some nodes were busy."""

    busy_share: float
    link_share: float
    # Counts for each node whichever is fuller, its workers or its link.
    full_share: float
    is_computing: bool

    @classmethod
    def of(cls, nodes: Collection[tuple[NodeTotals, float]], cpus: int = 0) -> "Utilization":
        """Each node comes with the seconds that its sums cover. `cpus` are one node's, if known."""
        node_s = worker_s = core_s = work_s = computing_s = link_s = full_s = 0.0
        for node, seconds in nodes:
            workers = max(1, node.workers)
            node_s += seconds
            worker_s += seconds * workers
            # A launcher may run more workers than it has CPUs, while they mostly wait.
            core_s += seconds * min(workers, cpus or workers)
            work_s += node.work_s
            computing_s += node.work_s - node.blocked_s
            link_s += node.transfer_s
            full_s += max(node.work_s / workers, node.transfer_s)
        computing_share = computing_s / core_s
        busy_share = max(computing_share, work_s / worker_s)
        return cls(busy_share, link_s / node_s, full_s / node_s, computing_share > busy_share / 2)

    @property
    def limit(self) -> Limit:
        """What holds the rate back, if the trainer waits for more than TOLERATED_WAIT_SHARE."""
        if self.link_share > self.busy_share and self.full_share > _FULL_LINK_SHARE:
            return "network"
        if max(self.busy_share, self.full_share) < BUSY_SHARE:
            return "trainer"
        return "cpu" if self.is_computing else "storage"
