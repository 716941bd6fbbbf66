"""Holding processes to cores, and reading how much CPU they use."""

import os
import time
import timeit
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

REST_WINDOW_S = 0.08
REST_TIMEOUT_S = 5


@dataclass(frozen=True)
class Cores:
    trainer: tuple[int, ...]
    data: tuple[int, ...]
    spare: tuple[int, ...] = ()

    @classmethod
    def choose(cls) -> "Cores":
        allowed = tuple(sorted(os.sched_getaffinity(0)))
        if len(allowed) < 2:
            raise SystemExit("The benchmarks need two cores: one for each side.")
        return cls(trainer=allowed[:1], data=allowed[1:2], spare=allowed[2:])


def hold_process_to(cores: Iterable[int]) -> None:
    """Set the affinity of every thread of this process. Later threads inherit it."""
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


@contextmanager
def other_threads_apart(cores: Cores) -> Iterator[None]:
    """Leave the trainer's core to this thread, so that the others compete only for the GIL.

    On a machine with two cores, they then share the data side's core.
    """
    hold_process_to(cores.spare[:1] or cores.data)
    os.sched_setaffinity(0, cores.trainer)
    try:
        yield
    finally:
        hold_process_to(cores.trainer)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # A process that has ended uses no more.
            times = process.cpu_times()
            total += times.user + times.system
    return total


def wait_until_children_rest() -> None:
    """Let one contender's leftover prefetching end before the next is timed on the same core."""
    children = psutil.Process().children(recursive=True)
    deadline = time.monotonic() + REST_TIMEOUT_S
    while time.monotonic() < deadline:
        before = cpu_seconds(children)
        time.sleep(REST_WINDOW_S)
        if abs(cpu_seconds(children) - before) < REST_WINDOW_S / 5:
            return
    warnings.warn("The data side is busy between turns; the figures may be low.", stacklevel=2)


def step_lasting(milliseconds: float) -> Callable[[], None]:
    """Return a training step that is busy in Python for about that long when it has a core."""
    trial = 200_000
    trial_ms = 1000 * min(timeit.repeat(partial(spin, trial), number=1, repeat=10))
    return partial(spin, round(trial * milliseconds / trial_ms))


def spin(iterations: int) -> None:
    """Run a fixed amount of pure Python, which gives up the GIL only when it is made to."""
    total = 0
    for number in range(iterations):
        total ^= number
