"""Whether a batch costs the trainer more in a larger dataset or a larger pool."""

from collections.abc import Iterator
from functools import partial

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import measure_throughput
from benchmarks.contenders import Workload, open_rpcloader
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import Node

FLAT = Table("Trainer CPU at ten times the size, microseconds a batch", ("larger", "base"))
SAMPLES = 100_000
WORKERS = 4
POOL_SAMPLES_PER_S = 1600


def flat(bench: Bench) -> Iterator[Row]:
    """Trainer CPU per batch with ten times the samples, and with ten times the workers."""
    larger = {
        f"{10 * SAMPLES:,} samples against {SAMPLES:,}": _workload(10 * SAMPLES, WORKERS),
        f"{10 * WORKERS} workers against {WORKERS}": _workload(SAMPLES, 10 * WORKERS),
    }
    contenders = {RPCLOADER: open_rpcloader(bench, _workload(SAMPLES, WORKERS))}
    for case, workload in larger.items():
        contenders[f"{RPCLOADER}, {case}"] = open_rpcloader(bench, workload)
    measure = partial(measure_throughput, seconds=bench.options.seconds)
    if costs := bench.compare(contenders, measure)["cpu_us_per_batch"]:
        for case in larger:
            rounds = {"larger": costs[f"{RPCLOADER}, {case}"], "base": costs[RPCLOADER]}
            yield Row(FLAT, f"flat: {case}", rounds, [Target("under", 1.2, "base")])


def _workload(samples: int, workers: int) -> Workload:
    # Every pool gives the same rate, since at a higher one batches would share the cost of a
    # wake-up.
    dataset = partial(datasets.Sleepy, workers / POOL_SAMPLES_PER_S, samples)
    return Workload(dataset, batch_size=8, nodes=[Node(workers)])
