"""Cores that would idle: in a short epoch, and while workers wait for storage."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

from benchmarks import datasets, files
from benchmarks.bench import Bench
from benchmarks.consume import stream, time_batches, touch, warm_up
from benchmarks.contenders import Workload, open_rpcloader, open_torch
from benchmarks.results import RPCLOADER, TORCH, Rounds, Row, Table, Target
from benchmarks.servers import Node

CORES = Table("Idle cores, samples/s", (RPCLOADER, TORCH))
BY_BATCH = f'{RPCLOADER}, seeding="batch"'
SHORT_EPOCH = Workload(partial(datasets.Sleepy, 0.02, length=4 * 256), 256, [Node(32)])
SLOW_STORAGE = partial(datasets.Sleepy, 0.05)
ADAPTS_WITHIN_S, ADAPTED_FOR_S = 12, 3


def short(bench: Bench) -> Iterator[Row]:
    """seeding="sample" on an epoch of four batches, and what it costs on a long one."""
    contenders = {
        RPCLOADER: open_rpcloader(bench, SHORT_EPOCH, seeding="sample"),
        BY_BATCH: open_rpcloader(bench, SHORT_EPOCH),
        TORCH: open_torch(bench, SHORT_EPOCH, persistent_workers=True),
    }
    started: set[int] = set()

    def time_an_epoch(loader: Iterable) -> dict[str, float]:
        if id(loader) not in started:
            started.add(id(loader))
            list(loader)
        began = time.perf_counter()
        return {"rate": sum(map(touch, loader)) / (time.perf_counter() - began)}

    ideal = 32 / 0.02
    target = Target("at least", 0.8 * ideal, why=f"80% of the ideal {ideal:,.0f}")
    label = "short: 4 batches of 256, 20 ms a sample, 32 workers"
    yield Row(CORES, label, bench.compare(contenders, time_an_epoch)["rate"], [target])
    yield _long_epoch(bench)


def _long_epoch(bench: Bench) -> Row:
    """Run both seedings at once on the same cores, as the machine drifts more than they differ."""
    workload = Workload(partial(datasets.jpegs, str(files.photos(bench.folder))), 32)
    one, other = bench.servers.launchers([Node(4, cache_bytes=0)] * 2)
    rates: Rounds = {RPCLOADER: [], BY_BATCH: []}

    def rate_of(batches: Iterator) -> float:
        warm_up(batches, 2 * bench.options.seconds)
        return time_batches(batches, 8 * bench.options.seconds)["samples_per_s"]

    with (
        open_rpcloader(bench, workload, launchers=[one], seeding="sample") as by_sample,
        open_rpcloader(bench, workload, launchers=[other]) as by_batch,
        stream(by_sample) as first,
        stream(by_batch) as second,
        ThreadPoolExecutor(2) as threads,
    ):
        for batches in (first, second):
            next(batches)
        for _ in range(bench.options.rounds):
            for name, rate in zip(rates, threads.map(rate_of, (first, second)), strict=True):
                rates[name].append(rate)
    target = Target("at least", 1, BY_BATCH, within_noise=True)
    return Row(CORES, "short: JPEGs in a long epoch, 4 workers each, side by side", rates, [target])


def storage(bench: Bench) -> Iterator[Row]:
    """A launcher on one core that chooses its workers, when each sample waits 50 ms."""
    fixed = f"{RPCLOADER}, --workers 1"

    def rate_after_a_while(node: Node) -> dict[str, float]:
        """Use a new loader for each round, since an idle node goes back to one worker a CPU."""
        workload = Workload(SLOW_STORAGE, 8, [node])
        with open_rpcloader(bench, workload) as loader, stream(loader) as batches:
            measured_from = time.perf_counter() + (0 if node.workers else ADAPTS_WITHIN_S)
            touch(next(batches))
            while time.perf_counter() < measured_from:
                touch(next(batches))
            return time_batches(batches, ADAPTED_FOR_S)

    contenders = {RPCLOADER: nullcontext(Node(None)), fixed: nullcontext(Node(1))}
    rates = bench.compare(contenders, rate_after_a_while)["samples_per_s"]
    label = "storage: 50 ms of waiting a sample, from 12 to 15 s after the start"
    yield Row(CORES, label, rates, [Target("at least", 6, fixed)])
