"""What a connected pool costs while nobody asks for a batch."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import touch
from benchmarks.contenders import Workload, loaders
from benchmarks.cpu import cpu_seconds, wait_until_children_rest
from benchmarks.processes import family_of
from benchmarks.results import Row, Table, Target
from benchmarks.servers import Node

IDLE = Table("An idle pool of 16 workers, % of a core")
WORKLOAD = Workload(partial(datasets.tiny, 1024), batch_size=8, nodes=[Node(16)])
SHORTEST_WINDOW_S = 3  # Another process's CPU time comes in ticks of 10 ms.


def idle(bench: Bench) -> Iterator[Row]:
    """The CPU that each side uses between epochs."""
    results = bench.compare(loaders(bench, WORKLOAD, IDLE.columns), partial(_rest, bench))
    for side in ("trainer", "data node"):
        yield Row(IDLE, f"idle: {side}", results[side], [Target("under", 1)])


def _rest(bench: Bench, loader: Iterable) -> dict[str, float]:
    for batch in loader:
        touch(batch)
    wait_until_children_rest()
    (launcher,) = bench.servers.launchers(WORKLOAD.nodes)
    node = family_of(launcher.process)
    window_s = max(bench.options.seconds, SHORTEST_WINDOW_S)
    node_before = cpu_seconds(node)
    trainer_before = time.process_time()
    time.sleep(window_s)
    return {
        "trainer": 100 * (time.process_time() - trainer_before) / window_s,
        "data node": 100 * (cpu_seconds(node) - node_before) / window_s,
    }
