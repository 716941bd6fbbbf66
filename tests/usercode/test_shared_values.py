"""Values in shared memory follow the trainer, and what can't be shared is refused."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import threading
from multiprocessing.shared_memory import ShareableList, SharedMemory

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rpcloader
from rpcloader import (
    DatasetMismatchError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderWarning,
    WorkerPool,
)
from rpcloader.payload import large_arrays
from tests.scripts import output_of, write_files
from tests.toys import Made, die, first_time, log_line, read_log

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

# torch's two workers have been asked for this many batches beyond the delivered ones.
AHEAD = 4
# multiprocessing keeps the file that this opens, which must not look like a test's leak.
multiprocessing.RawArray("b", 1 << 16)


def over_an_array():
    return np.frombuffer(multiprocessing.RawArray(ctypes.c_int32, 4), np.int32)


KINDS = {
    "Value": lambda: multiprocessing.Value("i", 0),
    "RawValue": lambda: multiprocessing.RawValue("d", 0),
    "Array": lambda: multiprocessing.Array("i", 3),
    "tensor": lambda: torch.zeros(3, dtype=torch.bfloat16).share_memory_(),
    "a tensor's column": lambda: torch.zeros(3, 3).share_memory_()[:, 1],
    "array over an Array": over_an_array,
    "tensor over an Array": lambda: torch.from_numpy(over_an_array()),
}


def read(shared):
    return int(shared[1] if hasattr(shared, "__getitem__") else shared.value)


def write(shared, value):
    if hasattr(shared, "__getitem__"):
        shared[1] = value
    else:
        shared.value = value


class Levels(Made):
    def __init__(self, level, length=12, hook=int):
        self.level, self.length, self.hook = level, length, hook

    def __getitem__(self, index):
        self.hook(index)
        return read(self.level)


class LevelStream(IterableDataset):
    def __init__(self, level, length=12, hook=int):
        self.levels = Levels(level, length, hook)

    def __iter__(self):
        info = get_worker_info()
        return map(self.levels.__getitem__, range(info.id, self.levels.length, info.num_workers))


def loader_of(dataset, workers, **options):
    return RemoteDataLoader(dataset, None, num_workers=2, workers=workers, **options)


def read_while_counting(loader, level):
    """Sets the level to the number of batches that have come so far."""
    write(level, 0)
    seen = []
    for batch in loader:
        seen.append(batch)
        write(level, len(seen))
    return seen


def test_every_kind_of_shared_value_follows_in_mid_epoch(pool):
    levels = [make() for make in KINDS.values()]
    seen = []
    for batch in loader_of(Made(12, lambda _: [read(each) for each in levels]), pool):
        seen.append(batch)
        for level in levels:
            write(level, 7 * (len(seen) >= 3))
    assert seen == [[0] * len(KINDS)] * (3 + AHEAD) + [[7] * len(KINDS)] * (9 - AHEAD)


@pytest.mark.parametrize("inline", [False, True])
def test_a_value_that_changes_at_every_step_is_as_late_as_torch_allows(pool, inline):
    level = KINDS["Value"]()
    loader = loader_of(Levels(level), "inline" if inline else pool)
    expected = [max(0, position - AHEAD) for position in range(12)]
    assert read_while_counting(loader, level) == expected
    assert loader.replay(9) == expected[9]


def test_without_workers_the_very_next_batch_has_the_value(pool):
    level = KINDS["tensor"]()
    loader = RemoteDataLoader(Levels(level), None, workers=pool)
    assert read_while_counting(loader, level) == list(DataLoader(range(12), None))


@pytest.mark.parametrize(
    ("kind", "options"), [(Levels, {}), (Levels, {"seeding": "worker"}), (LevelStream, {})]
)
def test_a_batch_that_is_made_again_has_the_value_of_its_first_request(
    pool, tmp_path, kind, options
):
    def run(hook):
        level = KINDS["tensor"]()
        loader = loader_of(kind(level, 20, hook), pool, **options)
        return read_while_counting(loader, level), loader

    def die_once(index):
        if index == 13 and get_worker_info() and first_time(tmp_path / "died"):
            die()

    seen, loader = run(die_once)
    assert (tmp_path / "died").exists()
    assert seen == run(int)[0]
    assert all(position - AHEAD - 1 <= value <= position for position, value in enumerate(seen))
    assert loader.replay(15) == seen[15]


@pytest.mark.parametrize("kind", [Levels, LevelStream])
def test_persistent_workers_stay_and_see_each_epochs_number(node, tmp_path, kind):
    epoch, log = KINDS["Value"](), tmp_path / "parents"
    dataset = kind(epoch, 4, lambda _: log_line(log, os.getppid()))
    loader = loader_of(dataset, node, persistent_workers=True)
    for number in (0, 1, 2, 0):
        epoch.value = number
        assert list(loader) == [number] * 4
    templates = {parent for [parent] in read_log(log)} - {str(os.getpid())}
    assert len(templates) == 1


def test_a_restored_attribute_goes_on_following(pool, tmp_path):
    class Counter:
        def __init__(self):
            self.level, self.lock, self.calls = KINDS["tensor"](), threading.Lock(), 0

    class Counted(IterableDataset):
        def __iter__(self):
            for _ in range(2):
                self.inner.calls += 1
                if self.inner.calls == 4 and first_time(tmp_path / "died"):
                    die()
                yield self.inner.calls, read(self.inner.level)

    dataset = Counted()
    dataset.inner = Counter()
    loader = RemoteDataLoader(dataset, None, num_workers=1, persistent_workers=True, workers=pool)
    seen = [write(dataset.inner.level, epoch) or list(loader) for epoch in range(3)]
    assert seen == [[[2 * epoch + 1, epoch], [2 * epoch + 2, epoch]] for epoch in range(3)]


def test_a_tensor_that_is_shared_again_on_the_node_is_each_workers_own(node):
    class Resharing(Levels):
        def __setstate__(self, state):
            vars(self).update(state, level=state["level"].share_memory_())

    level = KINDS["tensor"]()
    loader = loader_of(Resharing(level, 40), node)
    assert read_while_counting(loader, level) == [max(0, n - AHEAD) for n in range(40)]


def test_a_handles_argument_follows_too(pool):
    level = KINDS["Value"]()
    loader = loader_of(RemoteDataset(pool, Levels, level), pool)
    assert read_while_counting(loader, level)[-1] == 11 - AHEAD


def test_globals_of_a_module_and_of_the_script_follow(node, tmp_path):
    module = (
        "import multiprocessing\nLEVEL = multiprocessing.Value('i')\nread = lambda: LEVEL.value"
    )
    write_files(tmp_path, {"levels.py": module})
    script = """
        import sys, torch, levels, rpcloader
        SIZE = torch.zeros(()).share_memory_()
        collate = lambda _: (levels.read(), int(SIZE))
        loader = rpcloader.RemoteDataLoader(range(3), collate_fn=collate, workers=sys.argv[1])
        for epoch in range(2):
            for level, size in loader:
                print(level, size)
                levels.LEVEL.value += 1
                SIZE += 2
    """
    assert output_of(tmp_path, script, node) == "".join(f"{n} {2 * n}\n" for n in range(6))


class Visited(Made):
    def __init__(self, size, first_writer=0):
        self.visits = torch.zeros(size).share_memory_()
        self.length, self.first_writer = 8, first_writer

    def __getitem__(self, index):
        self.visits[index] += index >= self.first_writer
        return index


class VisitedStream(IterableDataset):
    def __init__(self, size):
        self.inner = Visited(size)

    def __iter__(self):
        return map(self.inner.__getitem__, range(get_worker_info().id, 8, 2))


@pytest.mark.parametrize(("size", "first_writer"), [(8, 0), (8, 5), (100_000, 0)])
def test_a_workers_write_is_an_error_that_names_the_array(pool, size, first_writer):
    dataset = Visited(size, first_writer)
    with pytest.raises(DatasetMismatchError, match=r"wrote to dataset\.visits, which is in shared"):
        list(loader_of(dataset, pool))
    assert not dataset.visits.any()  # The fork that checks the nodes has left no trace.


@pytest.mark.parametrize("kind", [Visited, VisitedStream])
def test_under_install_a_dataset_that_writes_stays_with_torch(nodes, kind):
    dataset = kind(8)
    with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning, match="a worker wrote to"):
        assert list(DataLoader(dataset, None, num_workers=2)) == list(range(8))
    assert getattr(dataset, "inner", dataset).visits.tolist() == [1] * 8


@pytest.mark.parametrize("kind", [Levels, LevelStream])
def test_a_large_array_may_change_between_epochs_but_not_within_one(pool, kind):
    table = torch.zeros(100_000).share_memory_()
    loader = loader_of(kind(table), pool)
    assert [write(table, epoch) or set(loader) for epoch in range(2)] == [{0}, {1}]
    with pytest.raises(DatasetMismatchError, match=r"dataset\..*level is in shared.*too large"):
        read_while_counting(loader, table)


def over_a_large_array():
    return np.frombuffer(mmap.mmap(-1, 400_000), np.int32)


def huge_tensor():
    return torch.zeros(4_000_000).share_memory_()


@pytest.mark.parametrize("kind", [Levels, LevelStream])
@pytest.mark.parametrize("make", [over_a_large_array, huge_tensor])
def test_no_stale_batch_comes_before_the_error_for_a_large_array(pool, monkeypatch, kind, make):
    monkeypatch.setattr(large_arrays, "_SHARE_OF_TIME", 1e-9)
    table, seen = make(), []
    with pytest.raises(DatasetMismatchError, match="too large"):
        for batch in loader_of(kind(table, 40), pool):
            seen.append(batch)
            write(table, len(seen) >= 3)
    assert 3 <= len(seen) <= 3 + AHEAD


@pytest.mark.parametrize("kind", [Levels, LevelStream])
def test_a_huge_array_that_numpy_rewrites_is_refused_as_soon(pool, monkeypatch, kind):
    monkeypatch.setattr(large_arrays, "_SHARE_OF_TIME", 1e-9)
    table, seen = np.frombuffer(mmap.mmap(-1, 16 << 20), np.int32), []
    with pytest.raises(DatasetMismatchError, match="too large"):
        for batch in loader_of(kind(table, 40), pool):
            seen.append(batch)
            table[: len(table) // 10] = len(seen) >= 3
    assert 3 <= len(seen) <= 3 + AHEAD


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (Levels, over_a_large_array),
        (Levels, huge_tensor),
        (LevelStream, lambda: huge_tensor().numpy()),
    ],
)
def test_a_workers_very_last_write_to_a_large_array_is_an_error(nodes, kind, make):
    table = make()
    dataset = kind(table, 12, lambda index: index == 11 and write(table, 1))
    with pytest.raises(DatasetMismatchError, match="a worker wrote to"):
        list(loader_of(dataset, nodes))


def test_a_stream_that_saw_a_value_change_refuses_to_resume(pool):
    level = KINDS["tensor"]()
    loader = loader_of(LevelStream(level, 40), pool)
    for position, _ in zip(range(12), loader, strict=False):
        write(level, position)
        state = loader.state_dict()
    (resumed := loader_of(LevelStream(level, 40), pool)).load_state_dict(state)
    with pytest.raises(DatasetMismatchError, match="came out differently"):
        next(iter(resumed))


def test_a_closed_pool_keeps_no_shared_memory_of_a_loader_that_outlived_it(node):
    level = KINDS["tensor"]()
    storage = StorageWeakRef(level.untyped_storage())
    with WorkerPool(node) as pool:
        loader = loader_of(LevelStream(level), pool)
        assert len(list(loader)) == 12
    del loader, level
    gc.collect()
    assert storage.expired() and pool


def test_locks_are_fresh_and_a_thread_has_ended_as_in_a_fork(pool):
    stop = threading.Event()
    lock, again, thread = threading.Lock(), threading.RLock(), threading.Thread(target=stop.wait)
    thread.start()

    def sample(_):
        with again:
            return lock.locked(), thread.is_alive()

    try:
        assert list(loader_of(Made(2, sample), pool)) == [[False, False]] * 2
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("kind", [SharedMemory, ShareableList])
def test_named_shared_memory_is_refused_and_stays_with_torch(nodes, kind):
    held = SharedMemory(create=True, size=8) if kind is SharedMemory else ShareableList([1])
    dataset = Levels([0, 5], 2)
    dataset.held = held
    try:
        with pytest.raises(
            pickle.PicklingError, match=r"dataset\.held.* it is named shared memory"
        ):
            iter(loader_of(dataset, nodes))
        with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning, match="named shared memory"):
            assert list(DataLoader(dataset, None, num_workers=1)) == [5, 5]
    finally:
        getattr(held, "shm", held).unlink()


def test_a_scripts_singledispatch_travels_with_its_registrations(node, tmp_path):
    script = """
        import functools, sys, rpcloader

        @functools.singledispatch
        def describe(sample):
            return "other"

        @describe.register
        def _(sample: list):
            return [describe(item) for item in sample]

        class Collate:
            @functools.singledispatchmethod
            def __call__(self, sample):
                return describe(sample)

            @__call__.register
            def _(self, sample: bytes):
                return "bytes"

        data = [[1, "a"], b""]
        loader = rpcloader.RemoteDataLoader(data, None, collate_fn=Collate(), workers=sys.argv[1])
        print(list(loader))
        describe.register(int, lambda _: "int")
        print(list(loader))
    """
    expected = "[['other', 'other'], 'bytes']\n[['int', 'other'], 'bytes']\n"
    assert output_of(tmp_path, script, node) == expected
