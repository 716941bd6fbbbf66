"""The verdict of `loader.stats()` on pools that a quick run can't give, from made-up timings."""

import itertools

import pytest

from rpcloader.elastic.load import Gauge, Totals
from rpcloader.net.messages import Timing
from rpcloader.trainer.remote_loader.recorder import Limits, Recorder
from rpcloader.trainer.remote_loader.stats import LoaderStats
from rpcloader.trainer.scheduling.bottleneck import NodeTotals
from rpcloader.trainer.scheduling.records import ReceivedResult

WORKERS = 4
STEP_S = 0.1


def stats_of(*phases, fetch_s=0.8, transfer_s=0.0, streams=None):
    """Each phase names the nodes that take turns for 200 batches, one batch every 0.2 s."""
    recorder = Recorder(streams=streams)
    for nodes in phases:
        for node in itertools.islice(itertools.cycle(nodes), 200):
            arrival = ReceivedResult(node, "python", WORKERS, Timing(1, fetch_s), None)
            arrival.transfer_s = transfer_s
            recorder.add(arrival, elapsed_s=0.2, wait_s=0.2 - STEP_S)
    return LoaderStats(recorder)


@pytest.mark.parametrize("phases", ["a", "abcd"], ids=["steady", "replaced three times"])
def test_only_the_nodes_that_are_there_count(phases):
    stats = stats_of(*phases)
    assert stats.bottleneck == "cpu" and "about 4 more workers" in stats.verdict
    for node in phases:
        assert stats[f"node/{node}/busy_share"] == pytest.approx(1, abs=0.05)


def test_a_slow_link_shows_on_nodes_that_come_and_go():
    assert stats_of(*"abcd", fetch_s=0.1, transfer_s=0.19).bottleneck == "network"


def test_nodes_that_stay_and_have_little_to_do_are_idle():
    stats = stats_of("abcd", fetch_s=0.32)
    assert stats.bottleneck == "trainer" and "mostly idle" in stats.verdict
    assert stats["node/d/busy_share"] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("streams", "fetch_s", "advice"),
    [
        (32, 0.8, "about 4 more workers would end the wait."),
        (1, 0.2, "about 1 more worker would end the wait. Raise num_workers."),
    ],
)
def test_the_scarcer_of_streams_and_workers_is_the_limit(streams, fetch_s, advice):
    assert stats_of("a", fetch_s=fetch_s, streams=streams).verdict.endswith(advice)


def verdict_on(limits, batches, fetch_s, every_s, round_trip_s=0.0):
    """For a node of 32 workers, and a trainer that only waits."""
    recorder = Recorder()
    for _ in range(3):
        recorder.start_epoch(limits)
        for _ in range(batches):
            arrival = ReceivedResult("a", "python", 32, Timing(1, fetch_s), None)
            arrival.round_trip_s = round_trip_s
            recorder.add(arrival, elapsed_s=every_s, wait_s=every_s)
        recorder.end_epoch()
    return LoaderStats(recorder).verdict


@pytest.mark.parametrize(
    ("limits", "advice"),
    [(Limits(), 'seeding="sample"'), (Limits(seeds_samples=True), "smaller batches")],
)
def test_an_epoch_of_few_batches_names_the_option_that_shares_them(limits, advice):
    verdict = verdict_on(limits, batches=4, fetch_s=5.0, every_s=1.25)
    assert "4 batches can't keep 32 workers busy" in verdict and advice in verdict


@pytest.mark.parametrize(
    ("limits", "advice"),
    [
        (Limits(prefetch_factor=2), "Raise prefetch_factor to about 12"),
        (Limits(lookahead=64), "Raise lookahead to about 384"),
    ],
)
def test_a_far_link_names_the_option_that_keeps_too_little_in_flight(limits, advice):
    verdict = verdict_on(limits, batches=500, fetch_s=0.0101, every_s=0.002, round_trip_s=0.05)
    assert "round trips of 50 ms" in verdict and advice in verdict


def test_a_short_lookahead_is_named_although_the_workers_that_run_are_slow():
    verdict = verdict_on(Limits(lookahead=15), batches=500, fetch_s=1.6, every_s=0.1)
    assert "keeps 16 of 32 workers busy. Raise lookahead to about 64" in verdict


@pytest.mark.parametrize(
    ("batches", "advice"), [(40, "about 8 more workers"), (32, "can keep only 32 workers busy")]
)
def test_no_more_workers_are_asked_for_than_an_epoch_can_use(batches, advice):
    assert advice in verdict_on(Limits(), batches, fetch_s=3.2, every_s=0.1)


@pytest.mark.parametrize("fetch_s", [1e-5, 0.002], ids=["idle workers", "made during start-up"])
def test_start_up_is_reported_apart_and_not_blamed_on_batches_or_cpus(fetch_s):
    recorder = Recorder()
    for _ in range(4):
        recorder.start_epoch(Limits())
        for wait_s in [2.0, *[0.001] * 31]:
            recorder.add(ReceivedResult("a", "python", 2, Timing(1, fetch_s), None), wait_s, wait_s)
        recorder.end_epoch()
    stats = LoaderStats(recorder)
    assert stats["startup_s"] == 8 and stats["samples_per_s"] > 900
    assert stats.verdict.startswith("Bound by start-up") and "start-up 8.0 s" in str(stats)


def test_the_verdict_has_the_caches_hit_rate():
    recorder, timing = Recorder(), Timing(4, cache_hits=3, cache_misses=1)
    recorder.add(ReceivedResult("a", "python", 2, timing, None), 1, 1)
    assert "hit rate is 75%" in LoaderStats(recorder).verdict


@pytest.mark.parametrize(
    ("timing", "transfer_s", "limit"),
    [
        (Timing(1, 0.4), 0.0, "cpu"),
        (Timing(1, 0.4, blocked_s=0.3), 0.0, "storage"),
        (Timing(1, 0.1), 0.1, "network"),
        (Timing(1, 0.2), 0.0, "trainer"),
    ],
)
def test_a_pool_and_the_verdict_agree_on_a_short_wait(timing, transfer_s, limit):
    recorder, node, gauge = Recorder(), NodeTotals(), Gauge(window_s=10)
    for _ in range(200):
        arrival = ReceivedResult("a", "python", WORKERS, timing, None, transfer_s=transfer_s)
        recorder.add(arrival, elapsed_s=0.1, wait_s=0.005)
        node.count(timing, WORKERS, transfer_s)
    gauge.add({"rank": Totals()})
    gauge.add({"rank": Totals(20, 1, {"a": node})})
    assert LoaderStats(recorder).bottleneck == gauge.take({"a"}, WORKERS).limit == limit
