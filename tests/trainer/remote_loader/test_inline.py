"""`workers="inline"` and `replay`: the pool's own batches, made where a debugger can stop."""

import bdb
import os
import random
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

import rpcloader
from rpcloader import RemoteDataLoader, RemoteDataset, RemoteModule, RpcLoaderError, WorkerPool
from rpcloader.trainer.remote_loader import replay
from tests.toys import (
    Augmented,
    Made,
    Numbers,
    Resumable,
    Sharded,
    assert_same,
    await_file,
    draws,
    indices_of,
)

SHARED_RNG = np.random.default_rng(0)
SHARD = None


class Holding(Augmented):
    def __init__(self, *args):
        super().__init__(*args)
        self.rng = random.Random(0)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.rng.random(), SHARED_RNG.random()


def reseed(_):
    torch.manual_seed(get_worker_info().seed)


class Drawing(Sharded):
    def sample(self, index):
        return index, SHARED_RNG.random()


class ToldItsShard(Sharded):
    def sample(self, index):
        return index, SHARD, int(os.environ["TEST_SHARD"])


def note_shard(worker):
    global SHARD
    SHARD, os.environ["TEST_SHARD"] = worker, str(worker)


def seed_everything():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    SHARED_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def two_epochs(make, workers, **options):
    """With the trainer's own draws between the batches."""
    seed_everything()
    with RemoteDataLoader(make(workers), 4, workers=workers, **options) as loader:
        return [(batch, draws(), SHARED_RNG.random()) for _ in range(2) for batch in loader]


CASES = {
    "shuffled": (lambda _: Holding(14), {"shuffle": True, "worker_init_fn": reseed}),
    "by sample": (lambda _: Holding(14), {"shuffle": True, "seeding": "sample"}),
    "a handle": (lambda workers: RemoteDataset(workers, Holding, 9), {}),
    "handles": (lambda w: ConcatDataset([RemoteDataset(w, Augmented, n) for n in (3, 5)]), {}),
    "streams": (lambda _: Sharded(22), {"num_workers": 3}),
    "sharded by a global": (
        lambda _: ToldItsShard(22),
        {"num_workers": 2, "worker_init_fn": note_shard},
    ),
    "persistent streams": (lambda _: Resumable(22), {"num_workers": 2, "persistent_workers": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_inline_gives_the_pools_batches_and_leaves_the_same_generators(node, case):
    make, options = CASES[case]
    assert_same(two_epochs(make, "inline", **options), two_epochs(make, node, **options))
    assert get_worker_info() is SHARD is os.environ.get("TEST_SHARD") is None


def test_inline_streams_start_from_the_same_state_of_a_modules_generator(node):
    ours, theirs = (two_epochs(lambda _: Drawing(16), w, num_workers=2) for w in ("inline", node))
    assert_same(ours, theirs)


def test_it_loads_on_the_callers_thread_and_only_when_asked():
    sys.loads_seen = seen = []
    dataset = Made(9, lambda i: sys.loads_seen.append((i, os.getpid(), threading.get_ident())) or i)
    try:
        next(iter(RemoteDataLoader(dataset, 2, workers="inline")))
    finally:
        del sys.loads_seen
    assert seen == [(index, os.getpid(), threading.get_ident()) for index in (0, 1)]


def test_the_users_own_objects_are_left_alone():
    pair = namedtuple("Pair", "index count")

    class Counting(Numbers):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return pair(index, self.calls)

    dataset, method = Counting(2), Counting.__getitem__
    batches = list(RemoteDataLoader(dataset, None, workers="inline"))
    assert [type(batch) for batch in batches] == [pair] * 2
    assert dataset.calls == 0 and Counting.__getitem__ is method


def test_an_error_is_of_the_scripts_own_class():
    class CorruptError(Exception):
        pass

    def fail(index):
        raise CorruptError(index)

    with pytest.raises(CorruptError) as raised:
        list(RemoteDataLoader(Made(1, fail), workers="inline"))
    assert raised.traceback[-1].name == "fail"


def test_a_stream_that_is_dropped_cleans_up_as_a_worker(tmp_path):
    class Tidy(Sharded):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                (tmp_path / str(get_worker_info().id)).write_text(str(torch.rand(1)))

    with RemoteDataLoader(Tidy(9), num_workers=1, workers="inline") as loader:
        next(batches := iter(loader))
        state = torch.get_rng_state()
    del batches
    assert (tmp_path / "0").exists() and torch.equal(torch.get_rng_state(), state)


def test_breakpoint_stops_in_the_dataset(monkeypatch):
    frames = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: frames.append(sys._getframe(1)))
    list(RemoteDataLoader(Made(1, lambda index: breakpoint() or index), workers="inline"))
    assert [(f.f_code.co_filename, f.f_locals["index"]) for f in frames] == [(__file__, 0)]


def test_quitting_the_debugger_is_no_bad_sample():
    def quit_at_one(index):
        if index == 1:
            raise bdb.BdbQuit

    with pytest.raises(bdb.BdbQuit):
        list(RemoteDataLoader(Numbers(4, hook=quit_at_one), 2, workers="inline", skip_errors=4))


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace(); pass"])
def test_a_debugger_on_a_node_says_what_to_do(node, stop):
    with pytest.raises(RpcLoaderError, match=r'no terminal.*workers="inline"'):
        list(RemoteDataLoader(Made(1, lambda _: exec(stop)), workers=node))


def test_ctrl_c_inside_a_stream_loses_nothing():
    def interrupt_once(index):
        if index == 5 and not vars(sys).setdefault("was_interrupted", False):
            sys.was_interrupted = True
            raise KeyboardInterrupt

    batches = iter(RemoteDataLoader(Sharded(8, interrupt_once), 4, num_workers=1, workers="inline"))
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert indices_of([first, *batches]) == list(range(8))
    del sys.was_interrupted


def test_handles_calls_and_served_loaders_work_inline():
    with WorkerPool("inline") as pool:
        dataset = RemoteDataset(pool, Numbers, 4)
        dataset.length = 3
        assert (len(dataset), dataset[2][0]) == (3, 2)
        assert pool.submit(os.getpid).result() == os.getpid()
    with rpcloader.install("inline"):
        assert list(DataLoader(Made(1, lambda _: os.getpid()), None, num_workers=1)) == [
            os.getpid()
        ]


def test_what_inline_cant_do_is_refused():
    with pytest.raises(ValueError, match="give it alone"):
        WorkerPool("inline,local")
    with pytest.raises(ValueError, match="a process of its own"):
        RemoteModule("inline", torch.nn.Linear, (1, 1))


@pytest.mark.parametrize("case", CASES)
def test_replay_makes_a_batch_again_and_disturbs_nothing(node, case):
    make, options = CASES[case]
    expected = [batch for batch, *_ in two_epochs(make, node, **options)]
    seed_everything()
    loader, seen = RemoteDataLoader(make(node), 4, workers=node, **options), []
    for _ in range(2):
        for position, batch in enumerate(loader):
            assert_same(loader.replay(position), batch)
            seen.append(batch)
            draws(), SHARED_RNG.random()
    assert_same(seen, expected)
    assert_same([loader.replay(0), loader.replay(-1)], [seen[len(seen) // 2], seen[-1]])


def test_replay_counts_batches_as_they_were_delivered(nodes, tmp_path):
    dataset = Numbers(4, hook=lambda index: index or await_file(tmp_path / "go"))
    with WorkerPool(nodes, verify=False, min_nodes=2) as pool:
        loader = RemoteDataLoader(dataset, in_order=False, workers=pool)
        for position, batch in enumerate(loader):
            (tmp_path / "go").touch()
            assert_same(loader.replay(position), batch)


def test_a_stream_that_does_not_repeat_is_not_passed_off_as_a_replay(node):
    class Unseeded(Sharded):
        def sample(self, index):
            return os.urandom(8)

    loader = RemoteDataLoader(Unseeded(2), num_workers=1, workers=node)
    list(loader)
    with pytest.warns(rpcloader.RpcLoaderWarning, match="differs from what the node made"):
        loader.replay(0)
    with pytest.raises(rpcloader.DatasetMismatchError, match="can't find its way"):
        loader.replay(1)


def test_a_persistent_streams_module_generator_goes_on_in_another_process(node):
    def loader():
        torch.manual_seed(0)
        return RemoteDataLoader(Drawing(4), num_workers=1, persistent_workers=True, workers=node)

    first, second = loader(), loader()
    list(first)
    second.load_state_dict(first.state_dict())
    wanted = list(first)
    assert_same([first.replay(0), *second], [wanted[0], *wanted])


def test_replay_has_the_dataset_as_its_epoch_had_it(node):
    dataset = Numbers(2, width=1)
    loader = RemoteDataLoader(dataset, workers=node)
    batches, dataset.width = list(loader), 5
    assert_same(loader.replay(1), batches[1])


def test_an_error_names_its_index_and_ends_with_the_line_that_reproduces_it(node):
    loader = RemoteDataLoader(Made(40, lambda i: 1 // (i - 27)), 20, workers=node)
    with pytest.raises(ZeroDivisionError) as raised:
        list(loader)
    where, advice = raised.value.__notes__
    assert where.endswith("in batch 1, at index 27.")
    with pytest.raises(ZeroDivisionError) as again:
        eval(advice.rpartition(": ")[2])
    assert again.traceback[-1].locals["i"] == 27


def test_replay_says_which_batches_it_remembers(node, monkeypatch):
    monkeypatch.setattr(replay, "_MAX_REMEMBERED_BYTES", 2000)
    loader = RemoteDataLoader(Numbers(20), workers=node)
    with pytest.raises(IndexError, match="begun no epoch"):
        loader.replay(0)
    list(loader)
    with pytest.raises(IndexError, match=r"batches 1\d to 19 can be"):
        loader.replay(0)


def test_a_training_steps_modes_stay_out_of_a_replay(node):
    loader = RemoteDataLoader(Made(1, lambda _: torch.rand(2, 2) @ torch.rand(2, 2)), workers=node)
    [batch] = loader
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same(loader.replay(0), batch)


def test_a_replay_that_would_see_a_changed_global_warns(node, monkeypatch):
    loader = RemoteDataLoader(Holding(1), workers=node)
    list(loader)
    monkeypatch.setitem(globals(), "SHARED_RNG", np.random.default_rng(7))
    with pytest.warns(rpcloader.RpcLoaderWarning, match="SHARED_RNG has changed"):
        loader.replay(0)


def test_a_fork_that_hangs_on_one_of_our_own_questions_obeys_the_timeout():
    def hang_in_a_fork(_, trainer=os.getpid()):  # noqa: B008
        if os.getpid() != trainer:
            threading.Event().wait(60)

    with WorkerPool("inline", connect_timeout=0.2) as pool:
        loader = RemoteDataLoader(
            Holding(4), num_workers=1, worker_init_fn=hang_in_a_fork, timeout=0.2, workers=pool
        )
        with pytest.raises(RuntimeError, match="timed out after"):
            list(loader)
