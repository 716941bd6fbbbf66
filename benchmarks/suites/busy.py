"""Whether receiving in the background starves on the GIL, or hogs it.

The trainer has one core, so the CPU that its other threads use comes out of the step even while
they do not hold the GIL. That share has its own row: only slowdown beyond it is the GIL's doing.
"""

import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import fmean

from benchmarks.bench import Bench
from benchmarks.consume import FEWEST_BATCHES, WARM_UP_S, for_at_least, stream, touch, warm_up
from benchmarks.contenders import loaders
from benchmarks.cpu import spin, wait_until_children_rest
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from benchmarks.suites.throughput import BULK, TINY

BUSY = Table("A step that is busy in Python, %", (RPCLOADER, TORCH), ratios=False)
CASES = [("bulk", BULK, 50), ("bulk", BULK, 200), ("tiny", TINY, 20)]  # The step's length in ms.


def busy(bench: Bench) -> Iterator[Row]:
    """Time in next(), and the slowdown of a pure-Python step that outlasts a batch's loading."""
    for name, workload, step_ms in CASES:
        measure = partial(_train, step=_step_lasting(step_ms), seconds=bench.options.seconds)
        results = bench.compare(loaders(bench, workload, BUSY.columns), measure)
        case = f"{name}, {step_ms} ms step"
        yield Row(BUSY, f"{case}: time in next()", results["waiting"], [Target("under", 2)])
        yield Row(BUSY, f"{case}: step's slowdown", results["slowdown"], [Target("under", 5)])
        yield Row(BUSY, f"{case}: CPU of other threads", results["background"])


def _step_lasting(milliseconds: float) -> Callable[[], None]:
    trial = 200_000
    trial_ms = 1000 * min(timeit.repeat(partial(spin, trial), number=1, repeat=10))
    return partial(spin, round(trial * milliseconds / trial_ms))


def _time_alone(step: Callable[[], None], seconds: float) -> list[float]:
    return [timeit.timeit(step, number=1) for _ in for_at_least(seconds, 2)]


def _other_threads_cpu_s() -> float:
    return time.process_time() - time.thread_time()


def _train(loader: Iterable, step: Callable[[], None], seconds: float) -> dict[str, float]:
    # Timed alone both before and after, so that a drift in the machine's speed cancels.
    alone = _time_alone(step, seconds / 4)
    waits, steps = [], []
    with stream(loader) as batches:
        warm_up(batches, 0)
        for _ in for_at_least(WARM_UP_S, 2):
            touch(next(batches))
            step()
        started, background_before = time.perf_counter(), _other_threads_cpu_s()
        for _ in for_at_least(seconds, FEWEST_BATCHES):
            asked = time.perf_counter()
            batch = next(batches)  # Frees the last batch too, as a `for` loop does.
            waits.append(time.perf_counter() - asked)
            touch(batch)
            steps.append(timeit.timeit(step, number=1))
        elapsed = time.perf_counter() - started
        background = _other_threads_cpu_s() - background_before
    wait_until_children_rest()
    alone += _time_alone(step, seconds / 4)
    return {
        "waiting": 100 * sum(waits) / elapsed,
        "slowdown": 100 * (fmean(steps) / fmean(alone) - 1),
        "background": 100 * background / elapsed,
    }
