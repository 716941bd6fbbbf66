"""However a trainer ends or pauses, nothing hangs and nothing is left behind."""

import gc
import signal
import threading

import psutil
import pytest
from torch.utils.data import get_worker_info

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from tests.nodes import ROOT, end_warm_starts, is_running, local_nodes, wait_until
from tests.scripts import running
from tests.toys import BULKY, Numbers, indices_of

ENDLESS = """
    import sys, time, torch
    from rpcloader import RemoteDataLoader

    class Slow:
        def __len__(self):
            return 1000
        def __getitem__(self, index):
            return index, torch.zeros(50_000)

    def collate(samples):
        time.sleep(600 if samples[0][0] > 2 else 0)
        return samples

    for index, _ in enumerate(RemoteDataLoader(Slow(), collate_fn=collate, workers=sys.argv[1])):
        if index == 2:
            print("training")
            if sys.argv[2] == "raise":
                raise KeyError("in the loop")
            if sys.argv[2] == "break":
                break
"""


@pytest.mark.parametrize(("ending", "code"), [("break", 0), ("raise", 1), ("interrupt", -2)])
def test_a_trainer_ends_cleanly_and_its_node_is_freed(launchers, tmp_path, ending, code):
    with running(tmp_path, ENDLESS, launchers[0].address, ending) as trainer:
        assert trainer.stdout.readline() == "training\n"
        if ending == "interrupt":
            trainer.send_signal(signal.SIGINT)
        errors = trainer.communicate(timeout=30)[1]
    assert trainer.returncode == code and errors.count("Traceback") == bool(code)
    launchers[0].wait_until_unused()


def test_a_killed_trainer_leaves_nothing_on_its_nodes_or_its_machine(launchers, tmp_path):
    with running(tmp_path, ENDLESS, f"local:1,{launchers[0].address}", "wait") as trainer:
        assert trainer.stdout.readline() == "training\n"
        local = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        wait_until(lambda: not any(map(is_running, local)))
    assert len(local) >= 2
    launchers[0].wait_until_unused()


PAUSING = """
    import sys, torch
    from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool

    pool = WorkerPool(sys.argv[1], node_timeout=1, connect_timeout=20)
    dataset = RemoteDataset(pool, lambda: [(i, torch.zeros(50_000)) for i in range(60)])
    seen = []
    for index, _ in RemoteDataLoader(dataset, timeout=20):
        seen.append(index.item())
        if len(seen) == 5:
            input("paused\\n")
    print(seen == list(range(60)))
"""


def test_a_suspended_trainer_is_dropped_and_comes_through(launchers, tmp_path):
    with running(tmp_path, PAUSING, launchers[0].address) as trainer:
        assert trainer.stdout.readline() == "paused\n"
        trainer.send_signal(signal.SIGSTOP)
        launchers[0].wait_until_unused()
        trainer.send_signal(signal.SIGCONT)
        assert trainer.communicate("\n")[0] == "True\n"


def test_a_trainer_that_freezes_before_its_first_heartbeat_is_dropped(launchers, tmp_path):
    script = f"""
        import os, signal, sys
        sys.path.append({str(ROOT)!r})
        from tests.nodes import dialed

        with dialed(sys.argv[1], "trainer", node_timeout=2):
            print("connected")
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    with running(tmp_path, script, launchers[0].address) as trainer:
        assert trainer.stdout.readline() == "connected\n"
        launchers[0].wait_until_unused()


def test_loaders_share_one_local_node_that_is_restarted_and_stopped():
    def count_workers(_):
        return get_worker_info().num_workers

    train = RemoteDataLoader(Numbers(8), 4, num_workers=3, collate_fn=count_workers)
    validate = RemoteDataLoader(Numbers(8), 4, num_workers=1, collate_fn=count_workers)
    assert (list(train), list(validate)) == ([3, 3], [1, 1])
    [local] = local_nodes()
    local.kill()
    assert list(train) == [3, 3]
    [restarted] = local_nodes()
    processes = restarted.children(recursive=True)
    train.close()
    assert list(validate) == [1, 1]
    validate.close()
    end_warm_starts()
    wait_until(lambda: not local_nodes() and not any(map(is_running, processes)))


@pytest.mark.parametrize("how", ["with", "collected"])
def test_no_thread_or_descriptor_outlives_a_pool(nodes, launchers, how):
    def usage():
        gc.collect()
        process = psutil.Process()
        return process.num_fds(), threading.active_count()

    def use(pool):
        ds = RemoteDataset(pool, Numbers, 8, BULKY)
        assert ds.fetch(1).result()[0] == 1
        assert indices_of([next(iter(RemoteDataLoader(ds, 2)))]) == [0, 1]

    before = usage()
    launchers[0].wait_until_unused()
    on_node = psutil.Process(launchers[0].pid).num_fds()
    if how == "with":
        with WorkerPool(nodes) as pool:
            use(pool)
    else:
        use(WorkerPool(nodes))
    wait_until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    launchers[0].wait_until_unused()
    wait_until(lambda: psutil.Process(launchers[0].pid).num_fds() <= on_node)


def test_nodes_come_from_the_environment(node, monkeypatch):
    monkeypatch.setenv("RPCLOADER_WORKERS", node)
    loader = RemoteDataLoader(RemoteDataset(None, Numbers, 2), num_workers=8)
    assert indices_of(loader) == [0, 1] and loader.stats().nodes == [node]
