import importlib
import os
import signal
import sys
import threading
from concurrent.futures import Executor, wait

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rpcloader import RemoteDataset, RpcLoaderError, WorkerCrashError, WorkerPool
from tests.compute.models import Box, hold, holders
from tests.nodes import wait_until


@pytest.fixture
def busy(pool, tmp_path):
    """Occupies both workers. Gives their futures, and the file that lets them finish."""
    started, gate = tmp_path / "started", tmp_path / "gate"
    futures = [pool.submit(hold, started, gate) for _ in range(2)]
    wait_until(lambda: len(holders(started)) == 2)
    return futures, gate


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("rows", [2, 50_000])
def test_tensors_and_arrays_go_both_ways(node, rows, encrypt):
    x = torch.randn(rows, 4)
    sent = {"float": x, "turned": x.T, "half": x.bfloat16(), "array": np.arange(rows)}
    with WorkerPool(node, encrypt=encrypt) as pool:
        doubled = pool.submit(lambda **parts: {k: v * 2 for k, v in parts.items()}, **sent)
    assert_close(doubled.result(0), {k: v * 2 for k, v in sent.items()}, rtol=0, atol=0)


def test_arguments_are_copied_at_once(pool, busy):
    x = torch.zeros(100_000)
    future = pool.submit(torch.sum, x)
    x += 1
    busy[1].touch()
    assert future.result() == 0


def test_backward_from_a_result_raises_instead_of_training_nothing(pool):
    def forward(layer):
        output = layer(torch.ones(2))
        return {"twice": [output, output], "sparse": output.to_sparse(), "layer": layer}

    layer = torch.nn.Linear(2, 2)
    result = pool.submit(forward, layer).result()
    output, again = result["twice"]
    assert output is again
    assert torch.equal(output, layer(torch.ones(2)))
    assert not result["sparse"].requires_grad
    assert result["layer"].weight.requires_grad
    with pytest.raises(RuntimeError, match="does not require grad"):
        output.sum().backward()


def test_map_keeps_order(pool):
    assert isinstance(pool, Executor)
    assert list(pool.map(pow, range(50), [2] * 50)) == [n * n for n in range(50)]


def test_closures_local_classes_and_the_users_modules_travel(pool):
    class Local:
        def __init__(self, value):
            self.value = value

    offset = 5
    box, local = pool.submit(lambda fn: (Box(fn), Local(fn + offset)), fn=1).result()
    assert box == Box(1) and type(local) is Local and local.value == 6


def test_a_module_imported_later_travels_while_calls_run(pool, tmp_path, monkeypatch):
    started, gate = tmp_path / "started", tmp_path / "gate"
    running = pool.submit(hold, started, gate)
    wait_until(lambda: holders(started))
    (tmp_path / "afterthought.py").write_text("def answer():\n    return 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert pool.submit(importlib.import_module("afterthought").answer).result() == 42
    finally:
        del sys.modules["afterthought"]
    gate.touch()
    assert running.result() == "a"


def test_calls_go_to_whichever_worker_is_free(nodes, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    with WorkerPool(nodes, min_nodes=2) as pool:
        slow = [pool.submit(hold, started, gate) for _ in range(3)]
        wait_until(lambda: len(holders(started)) == 3)
        assert len(set(pool.map(lambda _: os.getpid(), range(20)))) == 1
        gate.touch()
    assert {future.result(0) for future in slow} == {"a", "b"}


def test_an_exception_keeps_its_type_and_says_where(pool, node):
    error = pool.submit(int, "x").exception()
    assert type(error) is ValueError
    assert f"Raised on {node} in the call of int." in error.__notes__


def test_what_cannot_travel_is_named(pool):
    with pytest.raises(TypeError, match="can't be pickled to go to the nodes"):
        pool.submit(print, threading.Lock())
    with pytest.raises(TypeError, match="lock"):
        pool.submit(lambda: threading.Lock()).result()
    with RemoteDataset(pool, range, 3) as dataset, pytest.raises(TypeError, match="RemoteDataset"):
        pool.submit(len, dataset)


def test_a_call_that_crashes_its_worker_runs_once(pool, tmp_path):
    def crash():
        hold(tmp_path / "started", tmp_path)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(WorkerCrashError, match=r"crash crashed its worker with .*SIGKILL"):
        pool.submit(crash).result()
    assert list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
    assert holders(tmp_path / "started") == ["a"]


def test_a_waiting_call_can_be_cancelled_and_a_running_one_cannot(pool, busy, tmp_path):
    running, gate = busy
    cancelled, kept = pool.submit((tmp_path / "ran").touch), pool.submit(abs, -1)
    assert cancelled.cancel() and not running[0].cancel()
    gate.touch()
    pool.shutdown()
    assert kept.result(0) == 1 and not (tmp_path / "ran").exists()


def test_shutdown_without_waiting_lets_running_calls_finish(pool, busy):
    running, gate = busy
    waiting = pool.submit(abs, -1)
    pool.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(abs, -1)
    gate.touch()
    assert [future.result() for future in running] == ["a", "a"]
    wait_until(lambda: pool.connections.closed)


def test_shutdown_waits_for_a_result_that_is_being_unpickled(pool, tmp_path, monkeypatch):
    started, gate = tmp_path / "started", tmp_path / "gate"

    class Slow:
        def __reduce__(self):
            return hold, (started, gate)

    monkeypatch.setenv("NODE_NAME", "trainer")
    future = pool.submit(Slow)
    wait_until(lambda: holders(started))
    pool.shutdown(wait=False)
    closed_early = pool.connections.closed
    gate.touch()
    assert future.result() == "trainer" and not closed_early


def test_close_fails_unfinished_calls(pool, busy):
    futures = [*busy[0], pool.submit(abs, -1)]
    pool.close()
    assert not wait(futures, 30).not_done
    assert all(isinstance(future.exception(), RpcLoaderError) for future in futures)
