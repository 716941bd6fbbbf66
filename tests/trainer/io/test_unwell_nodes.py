"""Nodes that answer but can't do their work. One healthy node keeps the stream as it would be."""

import os
import time
from itertools import islice

import pytest
import torch

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning, WorkerPool
from rpcloader.trainer.epochs import stream
from tests.nodes import wait_until
from tests.relay import Relay
from tests.toys import (
    BULKY,
    Augmented,
    Numbers,
    Resumable,
    Sharded,
    assert_same,
    die,
    first_time,
    indices_of,
    log_line,
    read_log,
)

LENGTH = 160


def on_b():
    return os.environ["NODE_NAME"] == "b"


def no_file(index):
    raise FileNotFoundError(f"{index}.jpg")


def hang(_):
    time.sleep(600)


def illness_of_b(fault, begins):
    """It begins once the file `begins` exists, so that b has passed its probes."""

    def hook(index):
        time.sleep(0.002)
        if on_b() and os.path.exists(begins):
            fault(index)

    return hook


def loader_on(workers, hook=None, width=2, **options):
    generator = torch.Generator().manual_seed(0)
    dataset = Augmented(LENGTH, width, hook)
    return RemoteDataLoader(dataset, 2, True, generator=generator, workers=workers, **options)


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        (no_file, r"it raised 'FileNotFoundError: \d+\.jpg'"),
        (lambda _: die(), "its workers ended with SIGKILL"),
        (lambda index: index % 4 or hang(index), "its workers are stuck"),
    ],
    ids=["raises", "killed", "hangs"],
)
def test_it_is_rested_with_one_warning_and_used_again_once_well(
    pool, nodes, tmp_path, fault, evidence
):
    reference, loader = loader_on(nodes[0]), loader_on(pool, illness_of_b(fault, tmp_path / "ill"))

    def is_resting_after_an_epoch():
        assert_same(list(loader), list(reference))
        return loader.stats()[f"node/{nodes[1]}/resting"]

    assert not is_resting_after_an_epoch()
    (tmp_path / "ill").touch()
    with pytest.warns(RpcLoaderWarning, match=f"{nodes[1]} is rested: {evidence}") as caught:
        wait_until(is_resting_after_an_epoch)
        assert f"{nodes[1]} is resting" in str(loader.stats())
        is_resting_after_an_epoch()
        (tmp_path / "ill").unlink()
        wait_until(lambda: not is_resting_after_an_epoch(), 60)
    assert len(caught) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_node_that_lacks_the_files_from_the_start_is_left_out(nodes, order):
    loader = loader_on(nodes[::order], lambda index: on_b() and no_file(index))
    with pytest.warns(RpcLoaderWarning, match=f"{nodes[1]} is (left out|rested).*FileNotFound"):
        assert_same(list(loader), list(loader_on(nodes[0])))
    assert loader.stats().nodes == [nodes[0]] and [*loader.stats().resting] == [nodes[1]]


@pytest.mark.filterwarnings("ignore:.* is rested")
def test_an_error_waits_for_the_healthy_node_to_reconnect(launchers, tmp_path):
    with (
        Relay(launchers[0]) as relay,
        WorkerPool([relay.address, launchers[1].address], min_nodes=2) as pool,
    ):
        iterator = iter(loader_on(pool, illness_of_b(no_file, tmp_path / "ill"), lookahead=2))
        batches = list(islice(iterator, 10))
        (tmp_path / "ill").touch()
        relay.cut()
        assert_same([*batches, *iterator], list(loader_on(launchers[0].address)))


def test_samples_read_from_a_handle_are_tried_elsewhere_too(pool):
    dataset = RemoteDataset(pool, Numbers, hook=lambda index: on_b() and no_file(index))
    with pytest.warns(RpcLoaderWarning, match="is rested"):
        assert [dataset[index][0] for index in range(8)] == [*range(8)]
        assert [dataset.fetch(index).result()[0] for index in range(8)] == [*range(8)]


@pytest.mark.filterwarnings("ignore:.* is (rested|left out)")
def test_a_true_bug_keeps_its_type_beside_a_broken_node(nodes):
    def hook(index):
        return no_file(index) if on_b() else index == 3 and 1 / 0

    iterator = iter(RemoteDataLoader(Numbers(6, hook=hook), workers=nodes))
    assert indices_of(islice(iterator, 3)) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert indices_of(iterator) == [4, 5]


@pytest.mark.parametrize("kind", [Numbers, Sharded])
@pytest.mark.parametrize(("error", "tries"), [(OSError, 2), (ValueError, 1)])
def test_on_a_single_node_an_os_error_gets_one_more_try(node, tmp_path, kind, error, tries):
    def hook(index):
        if index == 2:
            log_line(tmp_path / "log", index)
            raise error

    with WorkerPool(node, verify=False) as pool, pytest.raises(error):
        list(RemoteDataLoader(kind(4, hook=hook), num_workers=1, workers=pool))
    assert len(read_log(tmp_path / "log")) == tries


def test_a_call_that_raises_is_never_repeated(pool, tmp_path):
    with pytest.raises(FileNotFoundError):
        pool.submit(lambda: log_line(tmp_path / "log", "ran") or no_file(0)).result()
    assert len(read_log(tmp_path / "log")) == 1


@pytest.mark.parametrize("bytes_per_s", [300_000, 10_000], ids=["slow", "trickling"])
def test_a_late_transfer_is_made_again_elsewhere(launchers, bytes_per_s):
    expected = list(loader_on(launchers[0].address, width=BULKY))
    with (
        Relay(launchers[1], bytes_per_s=bytes_per_s) as relay,
        WorkerPool([launchers[0].address, relay.address], min_nodes=2) as pool,
        pytest.warns(RpcLoaderWarning, match=f"{relay.address} is rested: its link"),
    ):
        loader = loader_on(pool, width=BULKY)

        def is_resting_after_an_epoch():
            loader.generator.manual_seed(0)
            assert_same(sorted(indices_of(loader)), sorted(indices_of(expected)))
            return loader.stats().resting

        assert_same(list(loader), expected)
        wait_until(is_resting_after_an_epoch)
        list(loader)
        assert loader.stats()["duplicates"] and not loader.stats()["retries"]


@pytest.mark.parametrize("kind", [Sharded, Resumable])
@pytest.mark.parametrize(
    "fault", [no_file, lambda _: die(), hang], ids=["raises", "killed", "hangs"]
)
def test_a_stream_moves(pool, nodes, monkeypatch, kind, fault):
    def streams(workers, hook=None):
        torch.manual_seed(0)
        return RemoteDataLoader(
            kind(60, hook), 2, num_workers=4, workers=workers, trust_state=fault is hang
        )

    monkeypatch.setattr(stream, "_STUCK_AFTER_S", 0.5)
    with pytest.warns(RpcLoaderWarning, match=f"{nodes[1]} is rested") as caught:
        batches = list(streams(pool, lambda index: index > 20 and on_b() and fault(index)))
    assert_same(batches, list(streams(nodes[0])))
    assert len(caught) == 1


def test_a_node_that_cannot_build_the_dataset_is_left_out_and_tried_again(nodes, tmp_path):
    def make():
        return no_file(0) if on_b() and not (tmp_path / "mounted").exists() else Numbers()

    with pytest.raises(FileNotFoundError):
        RemoteDataset(WorkerPool(nodes, min_nodes=2), make)
    with pytest.raises(FileNotFoundError):
        RemoteDataset(nodes, no_file, 0)
    with pytest.warns(RpcLoaderWarning, match=f"{nodes[1]} is left out.*FileNotFound") as caught:
        loader = RemoteDataLoader(RemoteDataset(nodes, make))
        assert indices_of(loader) == [*range(40)] and [*loader.stats().resting] == [nodes[1]]
        (tmp_path / "mounted").touch()
        wait_until(lambda: list(loader) and nodes[1] in loader.stats().nodes)
    assert len(caught) == 1 and not loader.stats().resting


def test_a_loader_that_no_node_could_build_is_built_anew_at_the_next_epoch(node, tmp_path):
    class Late(Numbers):
        def __setstate__(self, state):
            vars(self).update(state)
            first_time(tmp_path / "once") and no_file(0)

    loader = RemoteDataLoader(Late(4), workers=node)
    with pytest.raises(FileNotFoundError):
        list(loader)
    assert indices_of(loader) == [0, 1, 2, 3]


def test_an_idle_data_connection_is_not_forgotten(launchers, caplog):
    with (
        Relay(launchers[0], forgets_after_s=2.5) as relay,
        WorkerPool(relay.address, node_timeout=3) as pool,
    ):
        upload = torch.ones(1 << 20)
        assert pool.submit(len, upload).result() == len(upload)
        connected_at = time.monotonic()
        wait_until(lambda: relay.forgotten or time.monotonic() > connected_at + 3.5)
        assert pool.submit(len, upload).result(10) == len(upload)
    assert not relay.forgotten and not caplog.records


@pytest.mark.parametrize("timeout_s", [67, 6555, float("inf")])
def test_a_long_node_timeout_drops_no_healthy_link(node, caplog, timeout_s):
    with WorkerPool(node, node_timeout=timeout_s) as pool:
        assert pool.submit(time.sleep, 1.8).result() is None
    assert not caplog.records
