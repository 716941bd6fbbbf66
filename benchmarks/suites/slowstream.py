"""How well streams get away from a node that slows to a crawl."""

import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

import rpcloader
from benchmarks.bench import Bench
from benchmarks.consume import stream, time_batches, warm_up
from benchmarks.datasets import SLOWDOWN_VARIABLE
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import Node

RECOVERY = Table("Streams on a slow node, % of the healthy node's rate")
SLEEP_S = 0.04
ALLOWED_S = 30
HEALTHY, AILING = Node(workers=2), Node(workers=2, slowdown=25)


class Counting(IterableDataset):
    """An endless stream with a complete state. A node's slowdown begins once `flag` exists."""

    def __init__(self, flag: Path) -> None:
        self.flag, self.place = flag, 0

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        while True:
            slowdown = float(os.environ[SLOWDOWN_VARIABLE]) if self.flag.exists() else 1
            time.sleep(SLEEP_S * slowdown)
            self.place += 1
            yield torch.zeros(128), self.place

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place = state["place"]


def slowstream(bench: Bench) -> Iterator[Row]:
    """The rate of four streams 30 s after one of their two nodes has become 25 times slower."""
    results = bench.compare({RPCLOADER: nullcontext(bench)}, _slow_a_node)
    label = f"slowstream: {ALLOWED_S} s after the slowdown"
    yield Row(RECOVERY, label, results["share"], [Target("at least", 85)])


def _slow_a_node(bench: Bench) -> dict[str, float]:
    return {"share": 100 * _rate(bench, [HEALTHY, AILING], ALLOWED_S) / _rate(bench, [HEALTHY], 0)}


def _rate(bench: Bench, nodes: list[Node], after_s: float) -> float:
    flag = bench.folder / "slow"
    flag.unlink(missing_ok=True)
    addresses = [server.address for server in bench.servers.launchers(nodes)]
    with (
        rpcloader.WorkerPool(addresses, min_nodes=len(addresses)) as pool,
        rpcloader.RemoteDataLoader(
            Counting(flag), num_workers=4, workers=pool, trust_state=True
        ) as loader,
        stream(loader) as batches,
    ):
        warm_up(batches, 2)
        flag.touch()
        warm_up(batches, after_s)
        return time_batches(batches, bench.options.seconds)["samples_per_s"]
