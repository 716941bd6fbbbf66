"""How long the stream stops when a node dies."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import pairwise

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import FEWEST_BATCHES, Batch, for_at_least, stream, time_batches, touch
from benchmarks.contenders import Workload, open_rpcloader
from benchmarks.processes import family_of, kill_all
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import Node, run_launcher

STALL = Table("Losing a node, longest wait for a batch in ms")
SLEEP_S = 0.005
WORKLOAD = Workload(partial(datasets.Sleepy, SLEEP_S), batch_size=8, nodes=[Node()] * 3)


def kill(bench: Bench) -> Iterator[Row]:
    """The longest stall when one of three nodes gets SIGKILL."""
    results = bench.compare({RPCLOADER: nullcontext(bench)}, _lose_a_node)
    yield Row(STALL, "kill: three nodes, undisturbed", results["before"])
    yield Row(STALL, "kill: after SIGKILL of one", results["after"], [Target("under", 1000)])


def _lose_a_node(bench: Bench) -> dict[str, float]:
    with ExitStack() as stack:
        victim = stack.enter_context(run_launcher(WORKLOAD.nodes[0], bench.cores.data))
        launchers = [victim, *bench.servers.launchers(WORKLOAD.nodes[1:])]
        loader = stack.enter_context(open_rpcloader(bench, WORKLOAD, launchers=launchers))
        batches = stack.enter_context(stream(loader))
        _wait_until_all_nodes_work(batches)
        before = _longest_wait_ms(batches, bench.options.seconds / 3)
        stack.callback(kill_all, family_of(victim.process))  # Its workers might outlive it.
        victim.process.kill()
        return {"before": before, "after": _longest_wait_ms(batches, max(bench.options.seconds, 1))}


def _wait_until_all_nodes_work(batches: Iterator[Batch]) -> None:
    """Wait for the full rate, since killing a node that holds no work would show nothing."""
    more_than_survivors_give = (len(WORKLOAD.nodes) - 0.75) / SLEEP_S
    for _ in for_at_least(30, 1):
        if time_batches(batches, 0.5)["samples_per_s"] > more_than_survivors_give:
            return
    raise RuntimeError("the three nodes never gave more than two could")


def _longest_wait_ms(batches: Iterator[Batch], seconds: float) -> float:
    arrivals = [time.perf_counter()]
    for _ in for_at_least(seconds, FEWEST_BATCHES):
        touch(next(batches))
        arrivals.append(time.perf_counter())
    return 1000 * max(later - earlier for earlier, later in pairwise(arrivals))
