"""How soon the first batch comes."""

import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import median

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import touch
from benchmarks.contenders import OPENERS, Workload, loaders
from benchmarks.results import LOADERS, Row, Table, Target

LATENCY = Table("Time to the first batch, ms", LOADERS)
SHORT_EPOCH = Workload(partial(datasets.Sleepy, 0.005, length=32), batch_size=8)


def latency(bench: Bench) -> Iterator[Row]:
    """The first batch of a later epoch, and of a new dataset on a running launcher."""
    work_ms = _one_batch_of_work_ms(SHORT_EPOCH)
    results = bench.compare(loaders(bench, SHORT_EPOCH), _start_later_epoch)
    target = Target("under", work_ms + 20, why=f"a batch's {work_ms:.0f} ms of work, plus 20")
    yield Row(LATENCY, "latency: a later epoch", results["ms"], [target])

    contenders = {name: _new_datasets(bench, opener) for name, opener in OPENERS.items()}
    results = bench.compare(contenders, lambda start_one: {"ms": start_one()})
    label = "latency: connecting and building a small dataset"
    yield Row(LATENCY, label, results["ms"], [Target("under", 1000)])


def _one_batch_of_work_ms(workload: Workload) -> float:
    dataset, indices = workload.dataset(), range(workload.batch_size)
    return 1000 * median(timeit.repeat(lambda: [dataset[i] for i in indices], number=1, repeat=5))


def _first_batch_ms(loader: Iterable, started: float) -> float:
    """Time the first batch, and finish the epoch so that the next doesn't queue behind it."""
    arrivals = []
    for batch in loader:
        touch(batch)
        arrivals.append(time.perf_counter())
    return 1000 * (arrivals[0] - started)


def _start_later_epoch(loader: Iterable) -> dict[str, float]:
    _first, *later = (_first_batch_ms(loader, time.perf_counter()) for _ in range(3))
    return {"ms": median(later)}


@contextmanager
def _new_datasets(bench: Bench, opener: Callable) -> Iterator[Callable[[], float]]:
    lengths = count(64)  # Each dataset is different, so that a node cannot reuse one.

    def start_one() -> float:
        workload = Workload(partial(datasets.tiny, next(lengths)), batch_size=8)
        started = time.perf_counter()
        with opener(bench, workload) as loader:
            return _first_batch_ms(loader, started)

    start_one()  # This starts the server, and lets it import torch.
    yield start_one
