"""Where a RemoteModule's process goes, and how it ends."""

import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from rpcloader import (
    NodeUnavailableError,
    RemoteModule,
    RpcLoaderError,
    WorkerCrashError,
    WorkerPool,
)
from rpcloader.compute.on_node import hosted_module
from tests.compute.models import Calling, hold, holders, pid
from tests.nodes import is_running, wait_until


def test_the_first_node_named_is_used(nodes):
    for order in (nodes, nodes[::-1]):
        with RemoteModule(order, nn.ReLU) as remote:
            assert remote.node == order[0]


def test_a_node_that_has_the_device_is_picked(nodes, monkeypatch):
    def only_on_b(device):
        return None if os.environ["NODE_NAME"] == "b" else "not here"

    monkeypatch.setattr(hosted_module, "device_problem", only_on_b)
    with RemoteModule(nodes, nn.Linear, (4, 4), device="meta") as remote:
        assert remote.node == nodes[1]
        assert remote.run(lambda m: (os.environ["NODE_NAME"], m.weight.is_meta)) == ("b", True)


def test_a_device_that_no_node_has_is_an_error_with_each_nodes_reason(nodes):
    with pytest.raises(RpcLoaderError, match="no node has the device 'cuda:99'") as caught:
        RemoteModule(nodes, nn.ReLU, device="cuda:99")
    reasons = str(caught.value).splitlines()[1:]
    assert [line.split(": ")[0].strip() for line in reasons] == nodes
    assert all(f"torch {torch.__version__}" in line for line in reasons)


def test_close_ends_the_process_and_leaves_the_pool(pool):
    with RemoteModule(pool, nn.Linear, (4, 4)) as remote:
        process, output = psutil.Process(remote.run(pid)), remote(torch.ones(4))
    remote.close()
    wait_until(lambda: not is_running(process))
    for use in (remote.state_dict, output.sum().backward):
        with pytest.raises(RpcLoaderError, match="RemoteModule has been closed"):
            use()
    assert pool.submit(abs, -1).result() == 1


def test_the_process_ends_with_the_last_graph_of_a_dropped_module(pool):
    remote = RemoteModule(pool, nn.Linear, (4, 4))
    x = torch.ones(4, requires_grad=True)
    process, output = psutil.Process(remote.run(pid)), remote(x)
    del remote
    output.sum().backward()
    assert x.grad is not None
    del output
    wait_until(lambda: not is_running(process))


def test_close_breaks_off_a_call(pool, tmp_path):
    started = tmp_path / "started"
    remote = RemoteModule(pool, Calling(lambda self: hold(started, tmp_path / "never")))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(remote)
        wait_until(lambda: holders(started))
        remote.close()
        with pytest.raises(RpcLoaderError, match="RemoteModule has been closed"):
            call.result()


def test_a_crash_is_reported_and_the_module_is_not_rebuilt(pool):
    remote = RemoteModule(pool, Calling(lambda self: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(WorkerCrashError, match=r"forward of the remote Calling .* SIGKILL"):
        remote()
    with pytest.raises(NodeUnavailableError, match="load a checkpoint"):
        remote.state_dict()


def test_an_interrupted_call_runs_to_its_end_and_the_weights_survive(pool, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"

    def forward(self):
        hold(started, gate)
        time.sleep(2.5)  # Longer than a node bears with a task that has been released.
        self.finished = True

    def interrupt():
        wait_until(lambda: holders(started))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    remote = RemoteModule(pool, Calling(forward))
    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        remote()
    gate.touch()
    assert remote.run(lambda module: module.finished)
    assert holders(started) == ["a"]


def test_a_forked_child_is_refused_and_does_no_harm(pool):
    remote = RemoteModule(pool, nn.Identity)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads.
        child = os.fork()
    if child == 0:
        status = 1
        try:
            with pytest.raises(RpcLoaderError, match="RemoteModule belongs to the process"):
                remote(1)
            remote.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert remote(1) == 1


def test_nothing_is_repeated_elsewhere_when_a_node_dies(start_node, node, tmp_path):
    """Calls and modules together, as a launcher of one's own is slow to start."""
    doomed = start_node(name="doomed", workers=1).warm()
    started, gate = tmp_path / "started", tmp_path / "gate"
    with WorkerPool([doomed.address, node], min_nodes=2) as pool:
        remote = RemoteModule(pool, nn.Linear, (4, 4))
        output = remote(torch.ones(4))
        futures = [pool.submit(hold, started, gate) for _ in range(6)]
        wait_until(lambda: len(holders(started)) == 3)
        doomed.kill()
        [lost] = wait_until(lambda: [future for future in futures if future.done()])
        gate.touch()
        with pytest.raises(NodeUnavailableError, match="not repeated"):
            lost.result()
        assert [future.result() for future in futures if future is not lost] == ["a"] * 5
        assert len(holders(started)) == 6

        for use in (output.sum().backward, remote.state_dict):
            with pytest.raises(NodeUnavailableError, match=doomed.address):
                use()
