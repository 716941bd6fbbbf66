"""Sums up the batches that one process is delivered, on the threads that take them."""

import copy
import time
from collections.abc import Container

from rpcloader.elastic.load import NodeTotals, Totals
from rpcloader.trainer.scheduling.records import ReceivedResult


class Meter:
    """One process's running totals, which loaders add to and the member's thread reads.

    It takes no lock: a reading that is off by part of one batch is put right by the next.
    """

    def __init__(self) -> None:
        self._totals = Totals()
        self._last_at = 0.0

    def add(self, received: ReceivedResult, elapsed_s: float, wait_s: float) -> None:
        now, totals, timing = time.perf_counter(), self._totals, received.timing
        since_last_s, self._last_at = now - self._last_at, now
        if elapsed_s == wait_s:
            return  # An epoch's first batch, for which no number of nodes would spare the wait.
        # Each of two loaders that are read side by side counts the whole step.
        totals.elapsed_s += min(elapsed_s, since_last_s)
        totals.wait_s += min(wait_s, since_last_s)
        node = totals.nodes.get(received.node)
        if node is None:
            node = totals.nodes[received.node] = NodeTotals()
        node.workers = received.workers
        node.batches += 1
        node.samples += timing.samples
        node.work_s += timing.total_s
        node.blocked_s += timing.blocked_s
        node.transfer_s += received.transfer_s

    def read(self, present: Container[str], dataset: int) -> Totals:
        """Forgets the nodes that are no longer `present`."""
        totals = self._totals
        for name in list(totals.nodes):
            if name not in present:
                del totals.nodes[name]
        nodes = {name: copy.copy(node) for name, node in totals.nodes.copy().items()}
        return Totals(totals.elapsed_s, totals.wait_s, nodes, dataset)
