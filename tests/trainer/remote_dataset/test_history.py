"""A handle that is changed all through a long run."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.net.discovery import Announcement
from tests.nodes import parse_address, wait_until
from tests.toys import Numbers

MIB = 1 << 20


class Summing(Numbers):
    total = 0

    def set_total(self):
        self.total += int(self.weights[0])

    @property
    def added(self):
        return self.total

    @added.setter
    def added(self, weights):
        self.total += int(weights[0])

    def __getitem__(self, index):
        return self.total, int(self.weights[0])


def rebuilt(dataset):
    return pickle.loads(pickle.dumps(dataset))


@pytest.mark.parametrize(("reader", "total"), [(None, 0), ("method", 45), ("setter", 45)])
def test_the_trainer_does_not_grow_and_a_new_node_gets_the_same_dataset(node, reader, total):
    dataset = RemoteDataset(WorkerPool(node), Summing)
    source_bytes = len(pickle.dumps(dataset))
    tracemalloc.start()
    try:
        for step in range(10):
            weights = np.full(6 * MIB, step, np.uint8)
            dataset.weights, dataset.other = weights, step
            if reader == "method":
                dataset.set_total()
            elif reader == "setter":
                dataset.added = weights
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 36 * MIB
    finally:
        tracemalloc.stop()
    assert dataset[0] == rebuilt(dataset)[0] == (total, 9)
    assert (len(pickle.dumps(dataset)) - source_bytes < 7 * MIB) == (reader is None)


def test_an_earlier_version_keeps_the_value_that_a_later_one_has_dropped(node):
    dataset = RemoteDataset(WorkerPool(node), Summing, 2)
    dataset.weights = [1]
    twin, under_way = copy.copy(dataset), iter(RemoteDataLoader(dataset, None))
    dataset.weights = [2]
    assert [rebuilt(twin)[0], *under_way, rebuilt(dataset)[0]] == [(0, 1), [0, 1], [0, 1], (0, 2)]


@pytest.mark.parametrize("context", [None, "spawn"])
def test_a_history_larger_than_any_message_reaches_a_node_that_joins(launchers, tmp_path, context):
    Announcement(tmp_path, parse_address(launchers[0].address))
    dataset = RemoteDataset(f"@{tmp_path}", Summing, 4)
    dataset.weights = [0]
    for _ in range(40):  # Each just small enough to travel inside a message.
        dataset.added = np.ones(60_000, np.uint8)
    loader = RemoteDataLoader(dataset, None, multiprocessing_context=context)
    Announcement(tmp_path, parse_address(launchers[1].address))
    wait_until(lambda: list(loader) == [[40, 0]] * 4 and len(loader.stats().nodes) == 2)
