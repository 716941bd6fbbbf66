"""Whether receiving in the background starves on the GIL, or hogs it.

A step's slowdown is the time for which it was kept from running, over its own CPU time. Timing it
apart from the loader would not do: a machine's speed drifts by more than the effect. The trainer
has one core, so the kernel's figures split that time into waits for the core and for the GIL.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench
from benchmarks.consume import FEWEST_BATCHES, WARM_UP_S, for_at_least, stream, touch, warm_up
from benchmarks.contenders import loaders
from benchmarks.cpu import step_lasting
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from benchmarks.suites.throughput import BULK, TINY

BUSY = Table("A step that is busy in Python, %", (RPCLOADER, TORCH), ratios=False)
CASES = [("bulk", BULK, 50), ("bulk", BULK, 200), ("tiny", TINY, 20)]  # The step's length in ms.


def busy(bench: Bench) -> Iterator[Row]:
    """Time in next(), and the slowdown of a pure-Python step that outlasts a batch's loading."""
    for name, workload, step_ms in CASES:
        measure = partial(_train, step=step_lasting(step_ms), seconds=bench.options.seconds)
        results = bench.compare(loaders(bench, workload, BUSY.columns), measure)
        case = f"{name}, {step_ms} ms step"
        yield Row(BUSY, f"{case}: time in next()", results["waiting"], [Target("under", 2)])
        yield Row(BUSY, f"{case}: step's slowdown", results["slowdown"], [Target("under", 5)])
        yield Row(BUSY, f"{case}: of that, not for want of the core", results["blocked"])


def _clocks_s() -> np.ndarray:
    """Return the time, this thread's CPU time, and how long it has waited for a core."""
    queued_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return np.array([time.perf_counter(), time.thread_time(), queued_ns / 1e9])


def _train(loader: Iterable, step: Callable[[], None], seconds: float) -> dict[str, float]:
    waited_s = waited_cpu_s = 0.0
    with stream(loader) as batches:
        warm_up(batches, 0)
        for _ in for_at_least(WARM_UP_S, 2):
            touch(next(batches))
            step()
        before = _clocks_s()
        for _ in for_at_least(seconds, FEWEST_BATCHES):
            asked, cpu_before = time.perf_counter(), time.thread_time()
            batch = next(batches)  # This frees the last batch too, as a `for` loop does.
            waited_s += time.perf_counter() - asked
            waited_cpu_s += time.thread_time() - cpu_before
            touch(batch)
            step()
        elapsed_s, cpu_s, queued_s = _clocks_s() - before
    step_cpu_s = cpu_s - waited_cpu_s
    kept_s = elapsed_s - waited_s - step_cpu_s
    return {
        "waiting": 100 * waited_s / elapsed_s,
        "slowdown": 100 * kept_s / step_cpu_s,
        "blocked": 100 * max(0.0, kept_s - queued_s) / step_cpu_s,
    }
