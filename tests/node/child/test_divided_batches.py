"""Several workers on one batch give the bits that one would, whatever happens to the helpers."""

import os
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

from rpcloader import RemoteDataLoader, WorkerPool
from tests.toys import (
    Augmented,
    Made,
    assert_same,
    await_file,
    die,
    draws,
    first_time,
    log_line,
    read_log,
)

SIZE = 8


def epoch(dataset, workers, **options):
    torch.manual_seed(0)
    return list(RemoteDataLoader(dataset, SIZE, workers=workers, seeding="sample", **options))


def mix(samples):
    return default_collate(samples), draws()


class Relay(Augmented):
    """On a node the first sample waits for the second, which only another worker can then load."""

    def __init__(self, folder, in_helper=None):
        super().__init__(SIZE)
        self.folder, self.in_helper, self.trainer = folder, in_helper, os.getpid()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        if os.getpid() != self.trainer:
            log_line(self.folder / "loads", index, os.getpid())
            if index == 0:
                await_file(self.folder / "helped")
            elif index == 1 and first_time(self.folder / "helped") and self.in_helper:
                self.in_helper()
        return *super().__getitem__(index), self.rng.random()


@pytest.fixture
def unverified(node):
    with WorkerPool(node, verify=False) as pool:  # Probes would load samples too.
        yield pool


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(SIZE))], ids=["", "Subset"]
)
def test_workers_share_a_batch_and_collate_it_once(unverified, tmp_path, wrap):
    dataset = wrap(Relay(tmp_path))
    assert_same(
        epoch(dataset, unverified, collate_fn=mix), epoch(dataset, "inline", collate_fn=mix)
    )
    assert len({pid for _, pid in read_log(tmp_path / "loads")}) == 2


@pytest.mark.parametrize("fault", [die, lambda: time.sleep(600), lambda: 1 / 0])
def test_a_helper_may_die_hang_or_raise(unverified, tmp_path, fault):
    dataset = Relay(tmp_path, fault)
    assert_same(epoch(dataset, unverified), epoch(dataset, "inline"))


def test_samples_that_cant_be_pickled_are_loaded_by_the_worker_that_collates(unverified):
    def make(index):
        time.sleep(0.01)
        return index, threading.Lock()

    batches = epoch(
        Made(SIZE, make), unverified, collate_fn=lambda samples: [i for i, _ in samples]
    )
    assert batches == [list(range(SIZE))]


def test_the_error_is_that_of_the_first_bad_sample(unverified):
    def make(index):
        time.sleep(0.05 if index == 1 else 0.005)
        if index:
            raise KeyError(index)

    with pytest.raises(KeyError) as raised:
        epoch(Made(SIZE, make), unverified)
    assert raised.value.args == (1,)


def test_a_dataset_with_getitems_gets_whole_batches(unverified):
    class Whole(Made):
        def __getitems__(self, indices):
            time.sleep(0.01)
            return [len(indices)] * len(indices)

    assert [batch.tolist() for batch in epoch(Whole(16, None), unverified)] == [[SIZE] * SIZE] * 2


BAD = type("Bad", (), {})()


def views(index):
    time.sleep(0.01)
    image = torch.rand(3, 40, 40)
    array = image.numpy()
    return (
        image[:, 3:30, 5:33],
        image[:1].expand(2, 40, 40),
        array[:, ::-1, 2:9],
        array.swapaxes(0, 1),
    )


def sums_and_strides(samples):
    return [[(float(v.sum()), getattr(v, "strides", 0) or v.stride()) for v in s] for s in samples]


def test_views_reach_collate_fn_as_they_were(unverified):
    pool, inline = (
        epoch(Made(32, views), workers, collate_fn=sums_and_strides)
        for workers in (unverified, "inline")
    )
    assert pool == inline


def test_a_mark_for_bad_samples_is_still_itself(unverified):
    dataset = Made(32, lambda index: time.sleep(0.01) or (BAD if index % 3 else index))
    batches = epoch(dataset, unverified, collate_fn=lambda s: [x for x in s if x is not BAD])
    assert [index for batch in batches for index in batch] == list(range(0, 32, 3))
