"""Plain TCP against ZeroMQ for tensor bytes, with no loader in the way."""

import math
import mmap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.bench import Bench
from benchmarks.consume import for_at_least
from benchmarks.cpu import other_threads_apart, spin
from benchmarks.datasets import IMAGE_SHAPE
from benchmarks.processes import read_ready_line, run_module
from benchmarks.results import Row, Table
from benchmarks.transports import TRANSPORTS

TRANSPORT = Table("Bare encrypted transport over loopback, GB/s", tuple(TRANSPORTS))
IMAGE_BYTES = 4 * math.prod(IMAGE_SHAPE)


def transport(bench: Bench) -> Iterator[Row]:
    """TCP against ZeroMQ, encrypted, with the main thread idle and busy in Python."""
    for size in (32 * IMAGE_BYTES, 128 * IMAGE_BYTES):
        contenders = {name: _connect(bench, name, size) for name in TRANSPORTS}
        results = bench.compare(contenders, partial(_measure, bench))
        for main_thread in results:
            label = f"transport: {size / 1e6:.0f} MB, main thread {main_thread}"
            yield Row(TRANSPORT, label, results[main_thread])


@contextmanager
def _connect(bench: Bench, name: str, size: int) -> Iterator[Callable[[float], float]]:
    # The buffer is page-aligned, like the loader's. Some AMD CPUs copy into a bytearray 3x slower.
    buffer = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    with (
        run_module(["benchmarks.transports", name, size], bench.cores.data) as sender,
        closing(TRANSPORTS[name](int(read_ready_line(sender, r"(\d+)")))) as connection,
    ):

        def gigabytes_per_s(seconds: float) -> float:
            started = time.perf_counter()
            connection.request()  # We ask one message ahead, so that the sender never waits.
            messages = 1
            for _ in for_at_least(seconds, 2):
                connection.request()
                connection.receive(buffer)
                messages += 1
            connection.receive(buffer)
            return messages * size / (time.perf_counter() - started) / 1e9

        gigabytes_per_s(0)  # This faults the pages in and opens TCP's window.
        yield gigabytes_per_s


def _measure(bench: Bench, gigabytes_per_s: Callable[[float], float]) -> dict[str, float]:
    with ThreadPoolExecutor(1) as background:
        start = partial(background.submit, gigabytes_per_s, bench.options.seconds / 2)

        def beside_a_busy_thread() -> float:
            rate = start()
            while not rate.done():
                spin(10_000)
            return rate.result()

        rates = {"idle": start().result(), "busy on the same core": beside_a_busy_thread()}
        with other_threads_apart(bench.cores):
            return rates | {"busy on another core": beside_a_busy_thread()}
