import logging
import os
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from rpcloader import (
    DatasetMismatchError,
    NodeUnavailableError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderError,
    RpcLoaderWarning,
    WorkerPool,
)
from rpcloader.trainer.client import deployment
from rpcloader.trainer.io import replica_io
from tests.toys import BULKY, Made, Numbers, Sharded, await_file, indices_of


class Corrupt(Exception):
    pass


def fail_at_2(index):
    if index == 2:
        raise Corrupt("sample 2")


def collate_or_fail(samples):
    fail_at_2(samples[0][0])
    return default_collate(samples)


class Unpicklable:
    def __reduce__(self):
        fail_at_2(2)


class Unloadable:
    def __reduce__(self):
        return fail_at_2, (2,)


def with_extra(extra, samples):
    return *default_collate(samples), extra() if samples[0][0] == 2 else None


def shown(error):
    return "".join(traceback.format_exception(error)) + str(getattr(error, "__notes__", ""))


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": Numbers(5, hook=fail_at_2)},
        {"dataset": Numbers(5, BULKY), "collate_fn": collate_or_fail},
        {"dataset": Numbers(5), "collate_fn": partial(with_extra, Unpicklable)},
        {"dataset": Numbers(5), "collate_fn": partial(with_extra, Unloadable)},
    ],
    ids=["getitem", "collate", "pickling", "unpickling"],
)
def test_an_exception_comes_at_its_position_and_iteration_goes_on(node, options):
    iterator = iter(RemoteDataLoader(workers=node, **options))
    assert indices_of([next(iterator), next(iterator)]) == [0, 1]
    with pytest.raises(Corrupt, match="sample 2") as caught:
        next(iterator)
    where = "batch 2 (indices [2])" if "collate_fn" in options else "batch 2, at index 2"
    for part in (node, where, 'raise Corrupt("sample 2")'):
        assert part in shown(caught.value)
    assert indices_of(iterator) == [3, 4]


def test_errors_while_setting_up_keep_their_type(node):
    with pytest.raises(Corrupt) as caught:
        RemoteDataset(node, fail_at_2, 2)
    assert f"{node}, while building the dataset" in shown(caught.value)
    with pytest.raises(Corrupt):
        list(RemoteDataLoader([Unloadable()], workers=node))
    with pytest.raises(Corrupt):
        list(RemoteDataLoader(Numbers(), workers=node, worker_init_fn=lambda _: fail_at_2(2)))


def test_stop_iteration_in_a_sample_does_not_end_the_epoch_in_silence(node):
    with pytest.raises(RpcLoaderError, match="StopIteration"):
        list(RemoteDataLoader(Made(3, lambda _: next(iter([]))), workers=node))


def test_an_attribute_that_will_not_pickle_is_named(node):
    dataset = Numbers(hook={"rows": (row for row in ())})
    with pytest.raises(
        TypeError, match=r"dataset\.hook\['rows'\] \(a generator\) can't be pickled"
    ):
        iter(RemoteDataLoader(dataset, workers=node))


def test_a_package_that_a_node_lacks_is_named_with_the_interpreter(node):
    with pytest.raises(ModuleNotFoundError, match=rf"'not_installed' on {node}.* is /.*python"):
        RemoteDataset(node, __import__, "not_installed")


def test_a_timeout_is_a_runtime_error_that_loses_nothing(node, tmp_path):
    def collate(samples):
        await_file(tmp_path / "go")
        return default_collate(samples)

    iterator = iter(RemoteDataLoader(Numbers(3), collate_fn=collate, timeout=0.3, workers=node))
    with pytest.raises(
        RuntimeError, match=rf"timed out after 0.3 seconds, .* batch 0 \(indices \[0\]\) on {node}"
    ):
        next(iterator)
    (tmp_path / "go").touch()
    seen = []
    while len(seen) < 3:
        try:
            seen += indices_of([next(iterator)])
        except RuntimeError as error:
            assert "timed out" in str(error)
    assert seen == [0, 1, 2]


def test_threads_that_the_workers_lack_are_named_when_they_hang(node, monkeypatch):
    class Threaded(Numbers):
        def __init__(self):
            super().__init__(2)
            self.executor = ThreadPoolExecutor(1)
            self.executor.submit(int).result()

        def __getitem__(self, index):
            return self.executor.submit(int, index).result()

    monkeypatch.setattr(deployment, "_SUSPECT_THREADS_AFTER_S", 0.2)
    dataset, remedy = RemoteDataset(node, Threaded), 'started threads.*context="spawn"'
    with pytest.warns(RpcLoaderWarning, match=remedy), pytest.raises(RuntimeError, match=remedy):
        list(RemoteDataLoader(dataset, timeout=1))
    assert list(RemoteDataLoader(dataset, None, multiprocessing_context="spawn")) == [0, 1]


def test_a_long_wait_logs_the_node_and_the_indices(node, tmp_path, monkeypatch, caplog):
    class Release(logging.Handler):
        def emit(self, record):
            if "batch 0" in record.getMessage():
                (tmp_path / "go").touch()

    monkeypatch.setattr(deployment, "_LONG_WAIT_S", 0.2)
    monkeypatch.setattr(deployment.logger, "handlers", [Release()])
    list(RemoteDataLoader([7], collate_fn=lambda _: await_file(tmp_path / "go"), workers=node))
    assert f"for batch 0 (indices [0]) on {node}" in caplog.text


@pytest.fixture
def dead_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_no_node_in_time_is_said_and_then_raised(dead_address, monkeypatch, caplog):
    monkeypatch.setenv("RPCLOADER_CONNECT_TIMEOUT", "0.6")
    with pytest.raises(NodeUnavailableError, match=f"{dead_address}: connection refused; start a"):
        RemoteDataset(dead_address, Numbers)
    assert "waiting up to 0.6 s for a node" in caplog.text


def test_an_empty_announce_folder_is_named(tmp_path):
    with pytest.raises(NodeUnavailableError, match="no launcher has announced itself"):
        RemoteDataset(WorkerPool(f"@{tmp_path}/pool", connect_timeout=0.2), Numbers)


def test_a_listed_node_that_stays_away_gets_one_warning(node, dead_address):
    loader = RemoteDataLoader(Numbers(4), workers=[node, dead_address])
    with pytest.warns(RpcLoaderWarning, match=f"starting without {dead_address}") as caught:
        assert indices_of([*loader, *loader]) == [0, 1, 2, 3] * 2
    assert len(caught) == 1
    with pytest.raises(NodeUnavailableError, match="2 nodes"):
        RemoteDataset(WorkerPool([node, dead_address], min_nodes=2, connect_timeout=0.5), Numbers)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: RemoteDataLoader([1], workers="node:port"), "node:port"),
        (lambda: RemoteDataLoader([1], workers=[]), "workers|node"),
        (lambda: RemoteDataLoader([1], lookahead=-1), "lookahead"),
        (lambda: RemoteDataLoader([1], prefetch_factor=0), "prefetch_factor"),
        (lambda: RemoteDataLoader([1], num_workers=-1), "num_workers"),
        (lambda: WorkerPool("a", compress="yes"), "compress"),
        (lambda: WorkerPool("a", node_timeout=0), "node_timeout"),
        (lambda: WorkerPool("a", min_nodes=2), "min_nodes"),
    ],
)
def test_bad_options_are_refused_at_once(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


def test_a_batch_or_upload_above_the_limit_is_refused(node):
    with WorkerPool(node, max_message_bytes=1 << 20) as pool:
        sizes = Made(3, lambda i: torch.zeros(1 << 20 if i == 1 else 1))
        iterator = iter(RemoteDataLoader(sizes, workers=pool))
        next(iterator)
        with pytest.raises(RpcLoaderError, match=r"4,194,\d+ bytes is above max_message_bytes"):
            next(iterator)
        assert len(list(iterator)) == 1
        with pytest.raises(RpcLoaderError, match="An upload of"):
            iter(RemoteDataLoader(TensorDataset(torch.zeros(1 << 20)), workers=pool))


def on_b():
    return os.environ["NODE_NAME"] == "b"


def test_nodes_that_disagree_on_the_length_are_an_error(nodes):
    with pytest.raises(DatasetMismatchError, match=r"length 1[01] on .* but 1[01] on"):
        RemoteDataset(nodes, lambda: Numbers(10 + on_b()))


def test_an_initial_node_that_cannot_build_the_dataset_is_an_error_if_it_is_needed(pool):
    with pytest.raises(Corrupt):
        RemoteDataset(pool, lambda: fail_at_2(2 * on_b()) or Numbers())


@pytest.mark.parametrize("label", [int, str, torch.tensor, np.int64, torch.ones])
def test_copies_in_another_order_are_an_error(nodes, label):
    ds = RemoteDataset(nodes, Made, 100, lambda i: (0.5, label(99 - i if on_b() else i)))
    with pytest.raises(DatasetMismatchError, match="the same indices give different samples"):
        list(RemoteDataLoader(ds, collate_fn=len))


def test_lists_in_another_order_are_noticed_without_a_loaders_probes(nodes):
    def listed(kind):
        dataset = kind(4)
        dataset.source = {"files": sorted(["x.tar", "y.tar"], reverse=on_b()), "own": [on_b(), 7]}
        return dataset

    where = r"dataset\.source\['files'\] has its items in another order"
    with pytest.raises(DatasetMismatchError, match=where):
        RemoteDataset(nodes, listed, Sharded)
    ds = RemoteDataset(nodes, listed, Numbers)
    with pytest.raises(DatasetMismatchError, match=where):
        ds.fetch(0).result()


@pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")
def test_nodes_whose_floats_differ_beyond_rounding_are_an_error(nodes):
    def indices(error):
        ds = RemoteDataset(nodes, Made, 10, lambda i: (i, torch.tensor(1.0 + error * on_b())))
        return indices_of(RemoteDataLoader(ds))

    assert indices(2.6e-4) == [*range(10)]
    with pytest.raises(DatasetMismatchError, match=r"different samples: .* sample\[1\] is 1\.[05]"):
        indices(0.5)


@pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")
@pytest.mark.parametrize("kind", [str, Path])
def test_paths_under_each_nodes_own_root_and_object_ids_are_no_mismatch(nodes, kind):
    def make(index):
        root = "/scratch/job 7/data" if on_b() else "/tmp"
        return {"path": kind(f"{root}/{index % 3}/{index}.jpg"), "applied": [{"id": id(make)}]}

    assert len(list(RemoteDataLoader(RemoteDataset(nodes, Made, 60, make), collate_fn=len))) == 60


@pytest.mark.parametrize(
    "path",
    [
        lambda i: f"/data/{(99 - i) if on_b() else i}.jpg",
        lambda i: f"/data/{['cat', 'dog'][(i < 50) == on_b()]}/{i % 50}.jpg",
    ],
    ids=["other files", "other folders"],
)
def test_a_mismatch_names_the_index_the_field_and_both_values_unless_it_is_meant(nodes, path):
    def samples(workers):
        dataset = RemoteDataset(workers, Made, 100, lambda i: {"path": path(i)})
        return list(RemoteDataLoader(dataset, collate_fn=len))

    finding = r"at index \d+, sample\['path'\] is '/data/\S+' on \S+ but '/data/\S+' on .*verify="
    with pytest.raises(DatasetMismatchError, match=finding):
        samples(nodes)
    with WorkerPool(nodes, verify=False) as pool:
        assert len(samples(pool)) == 100


def test_another_torch_version_gets_one_warning(nodes, monkeypatch):
    monkeypatch.setitem(replica_io._OWN_LIBRARIES, "torch", "1.0")
    with pytest.warns(RpcLoaderWarning, match="the trainer 1.0") as caught:
        list(RemoteDataLoader(RemoteDataset(nodes, Numbers)))
    assert len(caught) == 1


def test_closing_the_pool_ends_its_iterators(node):
    with WorkerPool(node) as pool:
        iterator = iter(RemoteDataLoader(Numbers(), workers=pool))
        next(iterator)
    with pytest.raises(RpcLoaderError, match="closed"):
        next(iterator)


@pytest.mark.parametrize("trainer_has_it", [True, False])
def test_a_missing_file_that_the_trainer_has_is_explained(node, tmp_path, trainer_has_it):
    path = tmp_path / "labels.txt"
    if trainer_has_it:
        path.touch()

    def open_as_on_another_machine(_):
        raise FileNotFoundError(2, "No such file or directory", str(path))

    with pytest.raises(FileNotFoundError) as raised:
        list(RemoteDataLoader(range(1), collate_fn=open_as_on_another_machine, workers=node))
    notes = " ".join(raised.value.__notes__)
    assert ("The trainer has that file. Data files are not sent" in notes) == trainer_has_it
