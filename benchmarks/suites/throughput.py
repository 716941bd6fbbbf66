"""Synthetic workloads: samples a second, and what each sample costs the trainer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import WARM_UP_S, measure_throughput
from benchmarks.contenders import Workload, loaders, local_loader, open_rpcloader, remote_loader
from benchmarks.results import LOADERS, RPCDATALOADER, RPCLOADER, TORCH, Row, Table, Target
from benchmarks.servers import Node

THROUGHPUT = Table("Throughput, samples/s", LOADERS)
TRAINER_CPU = Table("Trainer CPU in all its threads, microseconds a sample", LOADERS)

BULK = Workload(datasets.noise, batch_size=32)
TINY = Workload(datasets.tiny, batch_size=8)


def throughput_rows(
    bench: Bench,
    label: str,
    contenders: Mapping[str, AbstractContextManager],
    targets: Sequence[Target],
    warm_up_s: float = WARM_UP_S,
) -> list[Row]:
    measure = partial(measure_throughput, seconds=bench.options.seconds, warm_up_s=warm_up_s)
    results = bench.compare(contenders, measure)
    return [
        Row(THROUGHPUT, label, results["samples_per_s"], targets),
        Row(TRAINER_CPU, label, results["cpu_us_per_sample"], [Target("under", 1, RPCDATALOADER)]),
    ]


def bulk(bench: Bench) -> list[Row]:
    """Ready-made 3x224x224 float32 noise: the cost of a byte."""
    targets = [Target("at least", 2, RPCDATALOADER), Target("at least", 1.25, TORCH)]
    label = "bulk: 3x224x224 float32 noise; batches of 32"
    return throughput_rows(bench, label, loaders(bench, BULK), targets)


def bulk128(bench: Bench) -> list[Row]:
    """The same in batches of 128, which are too large for malloc to recycle."""
    smaller = f"{RPCLOADER}, batches of 32"
    contenders = loaders(bench, replace(BULK, batch_size=128))
    contenders[smaller] = open_rpcloader(bench, BULK)
    label = "bulk128: the same noise; batches of 128"
    return throughput_rows(bench, label, contenders, [Target("at least", 0.85, smaller)])


def tiny(bench: Bench) -> list[Row]:
    """128 floats and a label: the cost of a message."""
    targets = [Target("at least", 2.2, RPCDATALOADER)]
    label = "tiny: 128 floats and a label; batches of 8"
    return throughput_rows(bench, label, loaders(bench, TINY), targets)


def arrays(bench: Bench) -> Iterator[Row]:
    """Batches of 3,840 small NumPy arrays, and of 480 small tensors: the cost of an object."""
    # torch passes a descriptor for each tensor, so 3,840 would exceed the usual `ulimit -n`.
    for name, convert, size in (("arrays", np.asarray, 64), ("tensors", torch.from_numpy, 8)):
        dataset, options = datasets.Polygons(convert), {"batch_size": size, "collate_fn": list}
        contenders = {
            RPCLOADER: remote_loader(bench, Node(), dataset, **options),
            TORCH: nullcontext(local_loader(bench, dataset, **options)),
        }
        results = bench.compare(contenders, partial(_count_samples, seconds=bench.options.seconds))
        label = f"arrays: {size * datasets.POLYGONS:,} small {name} in a batch"
        yield Row(THROUGHPUT, label, results["samples_per_s"], [Target("at least", 0.9, TORCH)])
        yield Row(TRAINER_CPU, label, results["cpu_us_per_sample"], [Target("under", 1.5, TORCH)])


def _count_samples(loader: Iterable, seconds: float) -> dict[str, float]:
    """Have the consumer count each batch's samples. Reading every array would hide the loader."""
    return measure_throughput(([torch.zeros(len(batch))] for batch in loader), seconds)


def many(bench: Bench) -> list[Row]:
    """Four nodes of 16 workers that sleep: keeping a large pool busy."""
    label = "many: 4 nodes of 16 workers, 25 ms a sample"
    return _share_of_capacity(bench, label, [Node(16)] * 4, 0.025, (RPCLOADER, RPCDATALOADER))


def uneven(bench: Bench) -> list[Row]:
    """Nodes of 2, 1 and 1 workers, the last four times slower, with batches in order."""
    label = "uneven: 4 workers, 5 ms a sample, one 4x slower"
    return _share_of_capacity(bench, label, [Node(2), Node(), Node(slowdown=4)], 0.005, LOADERS)


def _share_of_capacity(
    bench: Bench, label: str, nodes: Sequence[Node], sleep_s: float, names: Sequence[str]
) -> list[Row]:
    workload = Workload(partial(datasets.Sleepy, sleep_s), batch_size=8, nodes=nodes)
    capacity = sum(node.workers / (sleep_s * node.slowdown) for node in nodes)
    target = Target("at least", 0.9 * capacity, why=f"90% of the ideal {capacity:,.0f}")
    return throughput_rows(bench, label, loaders(bench, workload, names), [target], warm_up_s=1)
