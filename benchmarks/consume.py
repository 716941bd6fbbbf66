"""The consumer: it takes batches as fast as they come and reads every page of them."""

import mmap
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

import torch

WARM_UP_S = 0.5
WARM_UP_BATCHES = 3
FEWEST_BATCHES = 6

Batch = Sequence[torch.Tensor] | Mapping[str, torch.Tensor]
# Has a trainer in another process run `measure_throughput`, given the seconds and the warm-up.
Turn = Callable[[float, float], dict[str, float]]


def stream(loader: Iterable[Batch]) -> closing[Iterator[Batch]]:
    """Yield the batches of epoch after epoch. Leaving the `with` stops the prefetching."""

    def epochs() -> Iterator[Batch]:
        while True:
            yield from loader

    return closing(epochs())


def touch(batch: Batch) -> int:
    """Read each page, so that mapping memory lazily gains nothing. Return the sample count."""
    tensors = list(batch.values()) if isinstance(batch, dict) else batch
    for tensor in tensors:
        values = tensor.numpy().ravel("K")
        values[:: mmap.PAGESIZE // values.itemsize].sum()
    return len(tensors[0])


def for_at_least(seconds: float, times: int) -> Iterator[int]:
    """Count until both the time has passed and the count is reached."""
    deadline = time.perf_counter() + seconds
    count = 0
    while count < times or time.perf_counter() < deadline:
        yield count
        count += 1


def warm_up(batches: Iterator[Batch], seconds: float = WARM_UP_S) -> None:
    """Take batches for a while after the first, so that no prefetched ones inflate a rate."""
    touch(next(batches))
    for _ in for_at_least(seconds, WARM_UP_BATCHES):
        touch(next(batches))


def time_batches(batches: Iterator[Batch], seconds: float) -> dict[str, float]:
    arrivals, totals = [time.perf_counter()], [0]
    cpu_before = time.process_time()
    for _ in for_at_least(seconds, FEWEST_BATCHES):
        totals.append(totals[-1] + touch(next(batches)))
        arrivals.append(time.perf_counter())
    cpu_us = (time.process_time() - cpu_before) * 1e6
    return {
        # Workers deliver in waves. Samples divided by time would gain or lose a whole wave,
        # depending on where the window falls. The slope of a fitted line does not.
        "samples_per_s": statistics.linear_regression(arrivals, totals).slope,
        "cpu_us_per_sample": cpu_us / totals[-1],
        "cpu_us_per_batch": cpu_us / (len(totals) - 1),
    }


def measure_throughput(
    loader: Iterable[Batch], seconds: float, warm_up_s: float = WARM_UP_S
) -> dict[str, float]:
    with stream(loader) as batches:
        warm_up(batches, warm_up_s)
        return time_batches(batches, seconds)


def take_turn(loader: Iterable[Batch] | Turn, seconds: float, warm_up_s: float) -> dict[str, float]:
    """Measure the throughput of a loader, whether it is in this process or in another."""
    if callable(loader):
        return loader(seconds, warm_up_s)
    return measure_throughput(loader, seconds, warm_up_s)
