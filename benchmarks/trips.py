"""Times a tensor's round trips through a remote call and a remote module."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import torch
from torch import Tensor

from benchmarks.consume import for_at_least

FLOATS = {"64 bytes": 16, "10 MB": 2_500_000}
CALL, FORWARD, BOTH_WAYS = "call", "forward", "forward and backward"
WARM_UP_TRIPS = 5


def time_trips(trips: Mapping[str, Callable[[Tensor], object]], seconds: float) -> dict[str, float]:
    return {
        f"{name}, {size}": _median_ms(partial(trip, torch.randn(floats)), seconds)
        for name, trip in trips.items()
        for size, floats in FLOATS.items()
    }


def _median_ms(trip: Callable[[], object], seconds: float) -> float:
    times_s = []
    for _ in for_at_least(seconds, 2 * WARM_UP_TRIPS):
        started = time.perf_counter()
        trip()
        times_s.append(time.perf_counter() - started)
    return 1000 * median(times_s[WARM_UP_TRIPS:])
