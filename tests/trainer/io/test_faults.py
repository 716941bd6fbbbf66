"""Real processes die, freeze and come back, and the stream stays that of an undisturbed run."""

import ctypes
import errno
import os
import signal
import threading
import time
import warnings
from functools import partial
from itertools import islice

import psutil
import pytest
import torch
from torch.utils.data import default_collate

from rpcloader import (
    NodeUnavailableError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderWarning,
    WorkerCrashError,
    WorkerPool,
)
from rpcloader.net.discovery import Announcement
from tests.nodes import is_running, parse_address, wait_until
from tests.relay import Relay
from tests.toys import (
    BULKY,
    Augmented,
    Numbers,
    assert_same,
    await_file,
    die,
    first_time,
    indices_of,
    log_line,
    read_log,
)

LENGTH = 120
# Or the whole epoch may have arrived before the fault.
SHORT_LOOKAHEAD = 8


def loader_on(workers, before=None, width=BULKY, dataset=None, **options):
    """`before(index)` runs on the worker for each batch, with its first index."""

    def collate(samples):
        if before:
            before(samples[0][0])
        return default_collate(samples)

    dataset = dataset or Augmented(LENGTH, width)
    generator = torch.Generator().manual_seed(0)
    return RemoteDataLoader(
        dataset, 2, collate_fn=collate, generator=generator, workers=workers, **options
    )


@pytest.fixture(scope="module")
def undisturbed(node):
    return list(loader_on(node))


def once_at(position, marker, action):
    return lambda index: index == position and first_time(marker) and action()


def kill_template():
    # Once another worker has killed it, the parent is the launcher.
    if "rpcloader.node.child" in (parent := psutil.Process().parent()).cmdline():
        parent.kill()
    time.sleep(60)


@pytest.mark.parametrize(
    "fault",
    [die, partial(ctypes.string_at, 0), partial(os._exit, 3), kill_template],
    ids=["killed", "segfault", "exit", "template killed"],
)
def test_a_dead_process_is_replaced_and_its_batch_redone(node, undisturbed, tmp_path, fault):
    loader = loader_on(node, once_at(20, tmp_path / "died", fault))
    assert_same(list(loader), undisturbed)
    assert loader.stats()["retries"] + loader.stats()["duplicates"] >= 1


@pytest.mark.parametrize("width", [1, BULKY], ids=["pipelined", "alone"])
def test_a_batch_that_kills_three_workers_is_blamed_and_no_other(nodes, width):
    iterator = iter(loader_on(nodes, lambda index: index == 100 and die(signal.SIGSEGV), width))
    assert indices_of(islice(iterator, 50)) == [*range(100)]
    with pytest.raises(WorkerCrashError, match=r"\[100, 101\]\) crashed 3 workers with SIGSEGV"):
        next(iterator)
    assert indices_of(iterator) == [*range(102, LENGTH)]


def test_a_constructor_that_crashes_is_an_error_and_one_that_crashed_once_is_not(node, tmp_path):
    with pytest.raises(WorkerCrashError, match=r"3 times while building .* SIGABRT"):
        RemoteDataset(node, os.abort)
    assert len(RemoteDataset(node, lambda: (first_time(tmp_path / "x") and die()) or [1])) == 1


@pytest.mark.parametrize("width", [1, BULKY], ids=["pipelined", "alone"])
def test_a_stuck_batch_is_duplicated_and_its_worker_replaced(node, tmp_path, width):
    def stick():
        log_line(tmp_path / "stuck", os.getpid())
        time.sleep(600)

    loader = loader_on(node, once_at(100, tmp_path / "once", stick), width)
    assert indices_of(loader) == [*range(LENGTH)] and loader.stats()["duplicates"] >= 1
    [[pid]] = read_log(tmp_path / "stuck")
    wait_until(lambda: not psutil.pid_exists(int(pid)))
    assert indices_of(loader) == [*range(LENGTH)]


def test_the_fork_server_is_replaced(start_node):
    launcher = start_node()  # One that starts with work waiting forks more slowly ever after.
    ds = RemoteDataset(launcher.address, Numbers)
    min(launcher.descendants(), key=lambda process: process.pid).kill()
    assert ds[1][0] == RemoteDataset(launcher.address, Numbers)[1][0] == 1


def test_a_frozen_node_is_left_and_rejoins(launchers, nodes, undisturbed, caplog):
    with WorkerPool(nodes, min_nodes=2, node_timeout=1.5) as pool:
        loader = loader_on(pool, lookahead=SHORT_LOOKAHEAD)
        iterator = iter(loader)
        batches = list(islice(iterator, 5))
        launchers[1].signal(signal.SIGSTOP)
        try:
            batches += islice(iterator, 25)
            wait_until(lambda: f"lost {nodes[1]}" in caplog.text)
        finally:
            launchers[1].signal(signal.SIGCONT)
        assert_same([*batches, *iterator], undisturbed)
        loader.stats(reset=True)
        wait_until(lambda: list(loader) and nodes[1] in loader.stats().nodes)


@pytest.mark.filterwarnings("ignore:127.0.0.2.* is rested")  # The relay may be, before it is lost.
@pytest.mark.parametrize("fault", ["cut", "swallow"])
def test_a_link_fails_in_the_middle_of_a_transfer(launchers, undisturbed, fault, caplog):
    with (
        Relay(launchers[1]) as relay,
        WorkerPool([launchers[0].address, relay.address], min_nodes=2, node_timeout=1.5) as pool,
    ):
        iterator = iter(loader_on(pool, lookahead=SHORT_LOOKAHEAD))
        first = next(iterator)
        relay.on_trip, relay.trip_after = getattr(relay, fault), BULKY * 4 * 3
        assert_same([first, *iterator], undisturbed)
        wait_until(lambda: f"lost {relay.address}" in caplog.text)
        wait_until(lambda: fault == "cut" or not launchers[1].status().trainers)


def test_every_node_gone_then_one_restarted(start_node, undisturbed, caplog):
    launcher = start_node()
    with WorkerPool(launcher.address, connect_timeout=1.5) as pool:
        ds = RemoteDataset(pool, Augmented, 4)
        ds.length, ds.width = LENGTH, BULKY
        iterator = iter(loader_on(pool, dataset=ds, lookahead=SHORT_LOOKAHEAD))
        batches = list(islice(iterator, 5))
        ds.width = 1  # Not for this epoch, on the new node either.
        children = launcher.descendants()
        launcher.kill()
        wait_until(lambda: not any(map(is_running, children)))
        with pytest.raises(NodeUnavailableError, match=f"{launcher.address}: connection refused"):
            while True:
                batches.append(next(iterator))
        assert "waiting up to 1.5 s for a node" in caplog.text
        start_node(port=launcher.port).warm()
        assert_same([*batches, *iterator], undisturbed)
        assert ds[0][1].shape == (1,)


@pytest.mark.parametrize(
    ("on_b", "reason"),
    [
        (lambda: Numbers(7), "length 7"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: torch.utils.data.Subset(Numbers(8), range(7, -1, -1)), "different samples"),
    ],
)
def test_a_later_joiner_that_differs_is_left_out(launchers, tmp_path, on_b, reason):

    Announcement(tmp_path, parse_address(launchers[0].address))
    ds = RemoteDataset(
        f"@{tmp_path}", lambda: on_b() if os.environ["NODE_NAME"] == "b" else Numbers(8)
    )
    loader = RemoteDataLoader(ds)
    assert indices_of(loader) == [*range(8)]
    Announcement(tmp_path, parse_address(launchers[1].address))
    with pytest.warns(RpcLoaderWarning, match=f"{launchers[1].address} is left out.*{reason}") as w:
        wait_until(lambda: indices_of(loader) != [*range(8)] or len(w))
    assert indices_of(loader) == [*range(8)] and loader.stats().nodes == [launchers[0].address]


def test_nodes_join_through_a_folder_and_drain_on_sigterm(start_node, undisturbed, tmp_path):
    def block_on_first(index):
        if index == 40 and os.environ["NODE_NAME"] == "first":
            (tmp_path / "blocked").touch()
            await_file(tmp_path / "never")

    first = start_node("--announce", tmp_path / "pool", name="first", workers=1)
    loader = loader_on(f"@{tmp_path}/pool", block_on_first)
    iterator = iter(loader)
    batches = list(islice(iterator, 20))
    wait_until((tmp_path / "blocked").exists)
    children = first.descendants()
    first.signal(signal.SIGTERM)
    second = start_node("--announce", tmp_path / "pool", name="second")
    assert_same([*batches, *iterator], undisturbed)
    assert first.process.wait(10) == 0 and not any(map(is_running, children))
    assert loader.stats().nodes == sorted([first.address, second.address])


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_slow_is_not_dead(node, caplog):
    with WorkerPool(node, node_timeout=1, connect_timeout=1) as pool:
        ds = RemoteDataset(pool, lambda: hold_the_gil(2) or Numbers(4))
        iterator = iter(loader_on(pool, lambda index: index and hold_the_gil(2), dataset=ds))
        first = next(iterator)
        hold_the_gil(2)
        assert indices_of([first, *iterator]) == [0, 1, 2, 3]
    assert not caplog.records


def test_a_template_that_always_dies_before_its_first_batch_is_an_error(node):
    with pytest.raises(WorkerCrashError, match=r"crashed 3 times .* SIGKILL"):
        list(loader_on(node, lambda _: kill_template()))


def test_workers_that_cannot_be_forked_are_an_error(node):
    def refuse():
        raise OSError(errno.ENOMEM, "no memory")

    class Unforkable(Numbers):
        def __setstate__(self, state):
            vars(self).update(state)
            os.fork = refuse

    with pytest.raises(WorkerCrashError, match="a failure to fork"):
        list(RemoteDataLoader(Unforkable(), workers=node))


def test_warnings_and_collation_on_the_users_threads_do_no_harm(node):
    def side(samples):
        warnings.warn(f"sample {samples[0][0]}", stacklevel=1)
        return default_collate(samples)

    def collate(samples):
        threading.Thread(target=side, args=(samples,)).start()
        return default_collate(samples)

    with pytest.warns(UserWarning, match="sample"):
        batches = list(RemoteDataLoader(Numbers(300, BULKY), collate_fn=collate, workers=node))
    assert [int(values.unique()) for _, values in batches] == [*range(300)]


def test_a_node_that_is_out_of_descriptors_says_so_and_serves_on(start_node):
    launcher = start_node(descriptors=100)
    handles = []
    with pytest.raises(WorkerCrashError, match="open files"):
        while len(handles) < 50:
            handles.append(RemoteDataset(launcher.address, Numbers))
    for handle in handles[1:]:
        handle.close()
    assert handles[0][3][0] == 3 and "ulimit -n" in launcher.log()
