"""The launcher stays up, and small, whoever connects and however few descriptors it has."""

import contextlib
import errno
import itertools
import os
import resource
import select
import socket

import psutil
import pytest
import torch

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderError, WorkerCrashError, WorkerPool
from rpcloader.net.messages import MAX_NODE_FRAME_BYTES, OpenFailed, OpenReplica, Resized
from rpcloader.payload import steps
from rpcloader.payload.pickling import pack_request
from tests.nodes import dialed, receive, send, wait_until
from tests.toys import BULKY, Made, Numbers, indices_of

CURVE_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(20, b"\0") + bytes(32)


def assert_serves(workers):
    loader = RemoteDataLoader(RemoteDataset(workers, Numbers, 8, BULKY), 2)
    assert indices_of(loader) == [*range(8)]


def is_hung_up(connection):
    with contextlib.suppress(ConnectionError):
        while select.select([connection], [], [], 0)[0]:
            if not connection.recv(4096):
                return True
        return False
    return True


def test_connections_without_the_key_are_bounded_in_number_and_time(start_node):
    launcher = start_node(descriptors=64, workers=16).warm()
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for port in (launcher.port, launcher.data_port)
            for _ in range(80)
        ]
        wait_until(lambda: sum(map(is_hung_up, idle)) >= len(idle) - 8, 4)
        assert_serves(launcher.address)
        wait_until(lambda: all(map(is_hung_up, idle)), 10)
    assert "allows only 1 workers; raise `ulimit -n`" in launcher.log()


def test_a_large_handshake_frame_is_refused_before_it_takes_memory(launchers):
    with socket.create_connection(("127.0.0.1", launchers[0].port)) as connection:
        connection.sendall(CURVE_GREETING + b"\x06" + (MAX_NODE_FRAME_BYTES + 1).to_bytes(8, "big"))
        wait_until(lambda: is_hung_up(connection), 3)


def test_it_outlives_a_time_without_any_free_descriptor(start_node):
    launcher = start_node().warm()
    process = psutil.Process(launcher.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    with WorkerPool(launcher.address) as pool:
        assert_serves(pool)
        process.rlimit(resource.RLIMIT_NOFILE, (8, limits[1]))
        with pytest.raises(WorkerCrashError, match="open files"):
            RemoteDataset(pool, Numbers)
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert_serves(pool)


def test_a_node_that_cannot_fork_a_worker_tells_the_trainer_how_many_it_has(start_node):
    def refuse_all_but_two_forks():
        fork, forks = os.fork, itertools.count()

        def limited():
            if next(forks) >= 2:
                raise BlockingIOError(errno.EAGAIN, "too many processes")
            return fork()

        os.fork = limited
        return ["the dataset"]

    step = pack_request(steps.Construct(refuse_all_but_two_forks, (), {})).inline()
    with dialed(start_node(workers=3).address, "trainer") as connection:
        send(connection, OpenReplica(1, 0, [step], 0, eager=True, isolated=False, seed=0))
        assert receive(connection, Resized | OpenFailed) == Resized(replica=1, workers=2)


def test_data_above_the_limit_on_file_sizes_is_refused_by_its_name(start_node):
    launcher = start_node(workers=1).warm()
    for process in (psutil.Process(launcher.pid), *launcher.descendants()):
        process.rlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
    large, refusal = 2 << 20, r"`ulimit -f` \(4,194,304 bytes\)"
    with WorkerPool(launcher.address, verify=False) as pool:
        for collate in (None, list):
            dataset = Made(2, lambda index: torch.zeros(8 if index else large))
            batches = iter(RemoteDataLoader(dataset, collate_fn=collate, workers=pool))
            with pytest.raises(RpcLoaderError, match=refusal):
                next(batches)
            assert len(list(batches)) == 1
        with pytest.raises(RpcLoaderError, match=r"4,194,304.*`ulimit -f`"):
            list(RemoteDataLoader(torch.zeros(1, large), workers=pool))
