"""The main table's row for a link that is slower than both sides."""

import multiprocessing

from benchmarks import datasets
from benchmarks.bench import Bench, Options, open_bench
from benchmarks.contenders import Workload, loaders, open_rpcloader
from benchmarks.cpu import Cores
from benchmarks.link import End, enter_namespace, shaped_link
from benchmarks.results import RPCDATALOADER, RPCLOADER, Row, Target
from benchmarks.servers import Node
from benchmarks.suites.throughput import throughput_rows


def gigabit(bench: Bench) -> list[Row]:
    """Normalised photographs over 1 Gbit/s between network namespaces. Needs root."""
    # A new process, since threads that are already running here would stay in this namespace.
    with shaped_link("1gbit") as ends, multiprocessing.get_context("spawn").Pool(1) as process:
        rows = process.apply(_measure_across, (*ends, bench.options, bench.cores))
        process.close()
        process.join()
    return rows


def _measure_across(trainer: End, data: End, options: Options, cores: Cores) -> list[Row]:
    enter_namespace(trainer.namespace)
    node = Node(host=data.host, namespace=data.namespace)
    workload = Workload(datasets.photographs, batch_size=32, nodes=[node])
    with open_bench(options, cores) as bench:
        contenders = loaders(bench, workload, (RPCLOADER, RPCDATALOADER))
        contenders[f"{RPCLOADER}, compress=False"] = open_rpcloader(bench, workload, compress=False)
        label = "gigabit: photographs over 1 Gbit/s; batches of 32"
        targets = [Target("at least", 3, RPCDATALOADER)]
        return throughput_rows(bench, label, contenders, targets, warm_up_s=1)
