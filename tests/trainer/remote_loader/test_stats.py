"""Each verdict on a workload that has that bottleneck by a wide margin."""

import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rpcloader import RemoteDataLoader, WorkerPool
from tests.relay import Relay
from tests.toys import BULKY, Numbers


def burn(_):
    until = time.process_time() + 0.03
    while time.process_time() < until:
        pass


def stats_of(dataset, workers, step_s=0):
    loader = RemoteDataLoader(dataset, workers=workers)
    for _ in loader:
        time.sleep(step_s)
    return loader.stats()


def test_bound_by_the_trainer(node):
    stats = stats_of(Numbers(30), node, step_s=0.04)
    assert stats.bottleneck == "trainer" and "would not help" in stats.verdict


def test_bound_by_cpus(node):
    stats = stats_of(Numbers(40, hook=burn), node, step_s=0.003)
    assert stats.bottleneck == "cpu" and "more workers would end the wait" in stats.verdict


def test_workers_that_are_busy_for_other_trainers_are_not_idle(node):
    together = threading.Barrier(4)

    def train(_):
        with WorkerPool(node) as pool:
            loader = RemoteDataLoader(Numbers(10, hook=burn), workers=pool, persistent_workers=True)
            list(loader)
            loader.stats(reset=True)  # Starting the workers takes as long as an epoch.
            together.wait(60)
            list(loader)
            return loader.stats().bottleneck

    with ThreadPoolExecutor(together.parties) as threads:
        assert set(threads.map(train, range(together.parties))) == {"cpu"}


def test_bound_by_storage(node):
    assert stats_of(Numbers(20, hook=lambda _: time.sleep(0.1)), node).bottleneck == "storage"


def test_bound_by_the_network(launchers):
    with (
        Relay(launchers[0], bytes_per_s=2e6) as relay,
        WorkerPool(relay.address, compress=False) as pool,
    ):
        assert stats_of(Numbers(20, BULKY), pool).bottleneck == "network"


def test_stats_are_a_flat_dict_that_prints_as_a_table(node):
    loader = RemoteDataLoader(Numbers(10, BULKY), 2, workers=node)
    assert loader.stats().bottleneck == "unknown"
    list(loader)
    stats = loader.stats(reset=True)
    assert json.loads(json.dumps(stats)) == stats == pickle.loads(pickle.dumps(stats))
    assert (stats["batches"], stats["samples"], stats[f"node/{node}/workers"]) == (5, 10, 2)
    assert 0 <= stats["wire_bytes"] - 10 * BULKY * 4 < 1000
    lines = str(stats).splitlines()
    assert lines[2].startswith(node) and lines[-1] == stats.verdict
    assert loader.stats()["batches"] == 0


def test_bound_by_an_epoch_of_one_batch(nodes):
    with WorkerPool(nodes[0]) as pool:
        loader = RemoteDataLoader(Numbers(4, hook=burn), 4, workers=pool)
        for _ in range(3):
            list(loader)
    assert 'seeding="sample"' in loader.stats().verdict


def test_bound_by_the_round_trips_of_a_far_link(launchers):
    with Relay(launchers[0], round_trip_s=0.05) as relay, WorkerPool(relay.address) as pool:
        loader = RemoteDataLoader(Numbers(20, BULKY), workers=pool, prefetch_factor=1)
        list(loader)
    assert "Raise prefetch_factor" in loader.stats().verdict
