"""From batches to a window's measurement."""

import time

import pytest

from rpcloader.elastic.load import Gauge, Totals
from rpcloader.elastic.member import Meter
from rpcloader.net.messages import Timing
from rpcloader.trainer.scheduling.bottleneck import NodeTotals
from rpcloader.trainer.scheduling.records import ReceivedResult


def load_of(members, cpus=4):
    gauge = Gauge(window_s=10)
    gauge.add(dict.fromkeys(members, Totals()))
    gauge.add(members)
    return gauge.take({"a"}, cpus)


def test_ranks_add_up_on_a_node_and_the_longest_wait_counts():
    def rank(wait_s):
        return Totals(10, wait_s, {"a": NodeTotals(4, 100, 1000, work_s=20)})

    load = load_of({"0": rank(0), "1": rank(5)})
    assert (load.rate, load.wanted_rate, load.busy_share, load.limit) == (200, 400, 1, "cpu")


@pytest.mark.parametrize(("blocked_s", "limit"), [(120, "cpu"), (150, "storage")])
def test_workers_that_outnumber_the_cpus_are_judged_by_the_cpus(blocked_s, limit):
    node = NodeTotals(16, 100, 1000, work_s=160, blocked_s=blocked_s)
    assert load_of({"0": Totals(10, 5, {"a": node})}).limit == limit


def test_slow_batches_need_a_longer_window():
    assert load_of({"0": Totals(10, 5, {"a": NodeTotals(16, 16, 160, work_s=160)})}) is None


def test_the_meter_leaves_out_an_epochs_start_and_counts_a_step_once():
    meter, batch = Meter(), ReceivedResult("a", "", 4, Timing(samples=8), None)
    began = time.perf_counter()
    meter.add("train", batch, 600, 600)
    for _ in range(2):  # Two loaders, side by side.
        meter.add("train", batch, 100, 0)
    totals = meter.read({"a"})
    assert totals.nodes["a"].samples == 16 and totals.wait_s == 0
    assert totals.elapsed_s < time.perf_counter() - began
    assert not meter.read(set()).nodes
