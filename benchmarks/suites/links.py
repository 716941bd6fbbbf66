"""Throughput over links that are slower than both sides."""

import warnings
from dataclasses import replace
from functools import partial

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.contenders import Workload, loaders, open_rpcloader
from benchmarks.link import End, across_link
from benchmarks.results import RPCDATALOADER, RPCLOADER, Row, Target
from benchmarks.servers import Node
from benchmarks.suites.throughput import throughput_rows

# The good node makes 40 batches of 1 MB a second, which is 320 Mbit/s.
GOOD_NODE = Workload(partial(datasets.Sleepy, 0.00625, floats=31_250), 8, [Node(2)])
SLOW_LINKS = {"16mbit": "is 20 times slower", "400kbit": "trickles"}


def gigabit(bench: Bench) -> list[Row]:
    """Normalised photographs over 1 Gbit/s between network namespaces. Needs root."""
    return across_link(bench, "1gbit", _measure_gigabit)


def slowlink(bench: Bench) -> list[Row]:
    """A good node and one with a slow link, against the good one alone. Needs root."""
    return [
        across_link(bench, rate, partial(_measure_slow_link, how))[0]
        for rate, how in SLOW_LINKS.items()
    ]


def _measure_gigabit(bench: Bench, _: End, data: End) -> list[Row]:
    node = Node(host=data.host, namespace=data.namespace)
    workload = Workload(datasets.photographs, batch_size=32, nodes=[node])
    contenders = loaders(bench, workload, (RPCLOADER, RPCDATALOADER))
    contenders[f"{RPCLOADER}, compress=False"] = open_rpcloader(bench, workload, compress=False)
    label = "gigabit: photographs over 1 Gbit/s; batches of 32"
    targets = [Target("at least", 3, RPCDATALOADER)]
    return throughput_rows(bench, label, contenders, targets, warm_up_s=1)


def _measure_slow_link(how: str, bench: Bench, _: End, data: End) -> list[Row]:
    warnings.filterwarnings("ignore", ".* is rested")
    slow, alone = Node(2, host=data.host, namespace=data.namespace), f"{RPCLOADER}, good node alone"
    contenders = {
        RPCLOADER: open_rpcloader(bench, replace(GOOD_NODE, nodes=[*GOOD_NODE.nodes, slow])),
        alone: open_rpcloader(bench, GOOD_NODE),
    }
    # The turns are long enough to include the trials of a node that is being rested.
    longer = replace(bench, options=replace(bench.options, seconds=4 * bench.options.seconds))
    label = f"slowlink: two nodes, and one's link {how}"
    return throughput_rows(longer, label, contenders, [Target("at least", 0.85, alone)], 0)
