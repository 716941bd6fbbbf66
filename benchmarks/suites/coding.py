"""What lossless compression costs where it cannot help: on a fast link, and on noise."""

from collections.abc import Iterator
from functools import partial

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import measure_throughput
from benchmarks.contenders import Workload, open_rpcloader
from benchmarks.results import RPCLOADER, Row, Table, Target

NAMES = {setting: f"{RPCLOADER}, compress={setting}" for setting in ("auto", False, True)}
CODING = Table("Compression on loopback, samples/s", tuple(NAMES.values()))
CASES = [(datasets.photographs, ("auto", False)), (datasets.noise, ("auto", False, True))]


def coding(bench: Bench) -> Iterator[Row]:
    """compress="auto" against False on photographs and on noise, and True on noise."""
    measure = partial(measure_throughput, seconds=bench.options.seconds)
    target = Target("at least", 1, NAMES[False], within_noise=True)
    for dataset, settings in CASES:
        workload = Workload(dataset, batch_size=32)
        contenders = {
            NAMES[setting]: open_rpcloader(bench, workload, compress=setting)
            for setting in settings
        }
        rates = bench.compare(contenders, measure)["samples_per_s"]
        yield Row(CODING, f"coding: {dataset.__name__}", rates, [target])
