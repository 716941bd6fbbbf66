import copy
import multiprocessing
import os
import pickle
import queue
import random
import signal
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderError, WorkerCrashError, WorkerPool
from tests.nodes import wait_until
from tests.toys import (
    BULKY,
    Augmented,
    Made,
    Numbers,
    assert_same,
    die,
    first_time,
    indices_of,
    log_line,
    read_log,
)

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning", "ignore:a plain DataLoader"
)


class Shifted(Numbers):
    def __init__(self, length=6, log=None):
        super().__init__(length)
        self.shift, self.steps, self.calls = 0, [], 0
        self.config = {"weights": torch.zeros(2)}
        if log:
            log_line(log, os.environ["NODE_NAME"])

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.shift + sum(self.steps)

    def set_epoch(self, epoch):
        self.shift = 100 * epoch

    def double(self, value):
        return 2 * value

    def count_call(self):
        self.calls += 1
        return self.calls

    def add_step(self, step):
        self.steps.append(step)

    def bump(self):
        self.config["weights"].add_(1)

    def set_subset(self, epoch):
        self.drawn = random.random()


def epoch_of(loader):
    return torch.cat(list(loader)).tolist()


def test_a_handle_reads_like_the_real_dataset(nodes):
    with RemoteDataset(nodes, Numbers, 10, width=BULKY) as ds:
        assert (len(ds), ds[-1][0], ds.classes, ds.width) == (10, 9, ("even", "odd"), BULKY)
        assert_same(ds.__getitems__([3, 1]), [Numbers(10, BULKY)[i] for i in (3, 1)])
        assert [index for index, _ in ds] == [*range(10)]
        futures = [ds.fetch(i % 10) for i in range(100)]
        assert [future.result()[0] for future in futures] == [*range(10)] * 10
        assert isinstance(ds.fetch(10).exception(), IndexError)
        assert not hasattr(ds, "missing") and not isinstance(ds, IterableDataset)
    with pytest.raises(RpcLoaderError, match="closed"):
        ds[0]


def test_keywords_belong_to_the_constructor_once_ours_came_by_position(node):
    def make(**keywords):
        return [keywords]

    assert RemoteDataset(node, make, workers=3, dataset="x")[0] == {"workers": 3, "dataset": "x"}
    assert RemoteDataset(workers=node, dataset=make, self=1)[0] == {"self": 1}
    assert RemoteDataset(node, dataset=make)[0] == {}
    with pytest.raises(TypeError, match="RemoteDataLoader"):
        RemoteDataset(node, Numbers())
    with pytest.raises(TypeError, match="returned a NoneType, not a dataset"):
        RemoteDataset(node, lambda: None)


def test_it_is_built_once_per_node_whatever_is_made_of_it(nodes, tmp_path):
    ds = RemoteDataset(nodes, Shifted, 10, log=tmp_path / "log")
    parts = data.random_split(ds, [7, 3])
    assert sorted(i for p in parts for i in epoch_of(RemoteDataLoader(p, 2))) == [*range(10)]
    twin = copy.deepcopy(ds)
    twin.set_epoch(1)
    assert (twin[0], ds[0]) == (100, 0)
    assert sorted(read_log(tmp_path / "log")) == [["a"], ["b"]]


def test_every_node_builds_with_the_same_seeds(nodes):
    def make():
        return [torch.rand(1).item(), random.random(), hash("text")]

    def built_on(node):
        torch.manual_seed(1)
        random.seed(1)
        return list(RemoteDataset(node, make))

    assert built_on(nodes[0]) == built_on(nodes[1])


def test_samples_read_one_by_one_are_augmented_afresh(node):
    ds = RemoteDataset(node, Augmented)
    assert len(torch.cat([ds[0][2] for _ in range(5)]).unique()) == 15


class Wrapper(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        assert not isinstance(self.inner, RemoteDataset)
        return self.inner[index], "NODE_NAME" in os.environ or not self.inner.width


def test_wrappers_run_wholly_on_the_nodes(nodes):
    def compose(first, second):
        stacked = data.StackDataset(a=data.Subset(first, [4, 2, 0]), b=second)
        return data.ConcatDataset([stacked, stacked])

    first, second = RemoteDataset(nodes, Shifted), RemoteDataset(nodes, Numbers, 3)
    local = list(DataLoader(compose(Shifted(), Numbers(3)), 4))
    assert_same(list(RemoteDataLoader(compose(first, second), 4)), local)
    assert [on_node.item() for _, on_node in RemoteDataLoader(Wrapper(second))] == [True] * 3
    assert list(RemoteDataset(nodes, data.Subset, first, [5, 1])) == [5, 1]


def test_changes_reach_every_copy_from_the_next_epoch(nodes):
    ds = RemoteDataset(nodes, Shifted)
    loader = RemoteDataLoader(ds, lookahead=0)
    under_way = iter(loader)
    ds.set_epoch(1)
    assert epoch_of(under_way) == [*range(6)]
    assert epoch_of(loader) == [*range(100, 106)]
    ds.length = 3
    ds.apply(lambda real: real.steps.append(10))
    assert (len(ds), ds[0], epoch_of(loader)) == (3, 110, [110, 111, 112])
    ds.extra = RemoteDataset(nodes, Numbers, 2)
    assert (type(ds.extra), ds[0]) == (Numbers, 110)
    del ds.extra
    assert not hasattr(ds, "extra")


def test_each_change_draws_afresh_and_alike_on_all_nodes(nodes):
    handles, drawn = [RemoteDataset(node, Shifted) for node in nodes], []
    for epoch in (0, 1, 1):
        for ds in handles:
            ds.set_subset(epoch)
            drawn.append(ds.drawn)
            ds.apply(lambda real: real.set_subset(None))
            drawn.append(ds.drawn)
    assert sorted(map(drawn.count, set(drawn))) == [2] * 6


def test_a_change_that_raises_changes_nothing(node):
    def half_done(real):
        real.shift = 5
        raise ZeroDivisionError

    ds = RemoteDataset(node, Shifted)
    with pytest.raises(ZeroDivisionError):
        ds.apply(half_done)
    assert ds[0] == 0


def test_a_method_that_changes_the_dataset_changes_every_copy_once(nodes):
    class Drawing(Shifted):
        def redraw(self):
            self.shift = random.randrange(1 << 20)
            return self.shift

    ds = RemoteDataset(nodes, Drawing)
    assert (ds.double(4), ds.count_call(), ds.count_call(), ds.calls) == (8, 1, 2, 2)
    ds.add_step(1)
    ds.bump()
    assert ds.config["weights"].tolist() == [1, 1]
    shift = ds.redraw()
    assert epoch_of(RemoteDataLoader(ds)) == [index + shift + 1 for index in range(6)]


@pytest.mark.parametrize(
    "use", [lambda ds: ds[0], lambda ds: iter(RemoteDataLoader(ds)), copy.copy, pickle.dumps]
)
def test_an_edited_copy_is_refused_until_it_is_handed_back(node, use):
    ds = RemoteDataset(node, Shifted)
    steps = ds.steps
    assert ds[0] == 0
    steps.append(1)
    for _ in range(2):
        with pytest.raises(RpcLoaderError, match=r"^a copy .*'steps' was edited.*ds\.apply"):
            use(ds)
    ds.steps += [7]
    assert epoch_of(RemoteDataLoader(ds))[0] == 7
    ds.steps.append(1)
    with pytest.raises(RpcLoaderError, match="was edited"):
        len(ds.steps)
    ds.apply(lambda real: real.steps.append(1))
    assert ds[0] == 8


def test_a_methods_change_to_its_class_counts_and_so_does_an_edit_to_what_it_hands_out(node):
    class Scaled(Shifted):
        scale = 1

        def rescale(self):
            type(self).scale = 5

        def get_steps(self, copied):
            return list(self.steps) if copied else self.steps

        def __getitem__(self, index):
            return self.scale * super().__getitem__(index)

    ds = RemoteDataset(node, Scaled)
    ds.rescale()
    ds.get_steps(copied=True).append(1)
    assert epoch_of(RemoteDataLoader(ds)) == [*range(0, 30, 5)]
    ds.get_steps(copied=False).append(1)
    with pytest.raises(RpcLoaderError, match="'steps' was edited"):
        ds[0]


def test_a_plain_dataset_or_collate_fn_is_sent_again_only_if_it_changed(node):
    class Collate:
        scale = 1

        def __call__(self, samples):
            return os.getppid(), samples[0][0].sum().item() * self.scale

    dataset, collate = data.TensorDataset(torch.ones(1, BULKY)), Collate()
    loader = RemoteDataLoader(
        dataset, collate_fn=collate, workers=WorkerPool(node, verify=False), persistent_workers=True
    )
    [first], [second] = loader, loader
    assert first == second
    dataset.tensors[0].mul_(2)
    assert next(iter(loader))[1] == 2 * BULKY
    collate.scale = 3
    assert next(iter(loader))[1] == 6 * BULKY


def test_old_versions_are_freed(launchers):
    ds = RemoteDataset(launchers[1].address, Shifted)
    loader = RemoteDataLoader(ds)
    for epoch in range(8):
        ds.set_epoch(epoch)
        assert epoch_of(loader)[0] == 100 * epoch
    wait_until(lambda: max(t.replicas for t in launchers[1].status().trainers) == 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_handles_and_loaders_can_be_copied(nodes, clone):
    class Local(int):
        pass

    ds = RemoteDataset(nodes, Shifted)
    ds.set_epoch(2)
    loader = RemoteDataLoader(ds, 2)
    assert epoch_of(loader) == epoch_of(clone(loader)) == list(clone(ds)) == [*range(200, 206)]
    assert type(clone(RemoteDataset(nodes, lambda: [Local(1)]))[0]) is Local


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_plain_torch_loader_over_a_handle_is_correct(nodes, num_workers):
    loader = DataLoader(RemoteDataset(nodes, Augmented, 12), 3, num_workers=num_workers)
    first, second = list(loader), list(loader)
    assert indices_of(first) == indices_of(second) == [*range(12)]
    assert len(torch.cat([batch[2] for batch in first + second]).unique()) == 72


def test_a_forked_child_connects_for_itself_and_leaves_the_parent_alone(nodes):
    loader = RemoteDataLoader(RemoteDataset(nodes, Shifted), 2)
    under_way = iter(loader)
    next(under_way)

    def child():
        with pytest.raises(RpcLoaderError, match="forked"):
            next(under_way)
        assert epoch_of(loader) == [*range(6)]
        loader.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and epoch_of(under_way) == [2, 3, 4, 5]


def test_the_dataset_sees_the_trainers_rank_and_folder(node, monkeypatch, tmp_path):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    dataset = Made(1, lambda _: (*map(os.environ.get, names), os.getcwd()))
    loader = RemoteDataLoader(dataset, None, workers=node)
    assert next(iter(loader))[0] is None
    for name, value in zip(names, "314", strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    assert list(loader) == [["3", "1", "4", str(tmp_path)]]


def test_warnings_on_the_nodes_reach_the_trainer_once(nodes):
    dataset = Numbers(hook=lambda _: warnings.warn("odd file", FutureWarning, stacklevel=1))
    with pytest.warns(FutureWarning, match="odd file") as caught:
        list(RemoteDataLoader(dataset, workers=nodes))
    assert len(caught) == 1


class Threaded(Numbers):
    """Its thread would not survive a fork."""

    def __init__(self):
        super().__init__(6)
        self.asked, self.answers = queue.Queue(), queue.Queue()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            self.answers.put(self.asked.get())

    def __getitem__(self, index):
        self.asked.put(index)
        return self.answers.get()


def test_spawn_serves_a_dataset_that_cannot_be_forked(nodes):
    loader = RemoteDataLoader(RemoteDataset(nodes, Threaded), 2, multiprocessing_context="spawn")
    assert epoch_of(loader) == [*range(6)]


def test_a_constructor_may_use_a_process_pool(node):
    def make():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    assert list(RemoteDataset(node, make)) == [1, 2]


def test_workers_do_not_share_their_position_in_a_file(node, tmp_path):
    class Records(Numbers):
        def __init__(self):
            super().__init__(4)
            self.file = open(tmp_path / "records", "rb", buffering=0)  # noqa: SIM115
            self.file.read(1)

        def __getitem__(self, index):
            return self.file.read(1)

    (tmp_path / "records").write_bytes(bytes(range(100)))
    ds = RemoteDataset(node, Records)
    assert [ds[0], ds[0]] == [b"\1", b"\2"]
    assert RemoteDataset(node, data.Subset, ds, [0])[0] == b"\1"


class Delegating(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index]


def test_a_wrappers_own_loading_is_never_passed_by(node):
    assert epoch_of(DataLoader(Delegating(RemoteDataset(node, Shifted, 3)))) == [0, -1, -2]
    with pytest.raises(TypeError, match=r"can't override __getitem__.*holds a RemoteDataset"):
        type("Negated", (RemoteDataset,), {"__getitem__": lambda self, index: -1})


def test_setters_of_every_kind_reach_the_nodes(node):
    class Scaled(Shifted):
        scale = 1

        @classmethod
        def set_scale(cls, scale):
            cls.scale = scale

        def __getitem__(self, index):
            return super().__getitem__(index) * self.scale

    ds = RemoteDataset(node, lambda: Delegating(Scaled(2)))
    ds.set_epoch(1)
    ds.set_scale(2)
    assert (epoch_of(RemoteDataLoader(ds)), ds.double(1)) == ([-200, -202], 2)


@pytest.mark.parametrize("table", [lambda: [b"x" * (17 << 20), 0], lambda: np.arange(3 << 20)])
def test_a_change_inside_a_large_attribute_is_told_of_apply(node, table):
    class Large(Numbers):
        def __init__(self):
            super().__init__()
            self.holder = types.SimpleNamespace(table=table())

        def count(self):
            return len(self.holder.table)

        def first(self):
            return self.holder.table[0]

        def reverse(self):
            self.holder.table[:] = self.holder.table[::-1].copy()

    ds = RemoteDataset(node, Large)
    assert ds.count() == ds.count()
    first = ds.first()
    ds.reverse()
    assert ds.first() != first


def test_a_handles_methods_serve_as_collate_fn_and_worker_init_fn(node):
    class Own(Shifted):
        def start(self, _):
            self.shift = 10

        def collate(self, samples):
            return samples, sum(t.name == "rpcloader-io" for t in threading.enumerate())

    ds = RemoteDataset(node, Own, 2)
    loader = RemoteDataLoader(ds, 2, collate_fn=ds.collate, worker_init_fn=ds.start)
    assert list(loader) == [([10, 11], 0)]


def test_a_batch_sampler_may_yield_generators(node):
    batches = [(index for index in pair) for pair in ([0, 1], [2, 3])]
    assert epoch_of(RemoteDataLoader(Shifted(), batch_sampler=batches, workers=node)) == [*range(4)]


class Effectful(Numbers):
    def set_offset(self, fails_once=None):
        if fails_once and first_time(fails_once):
            raise ValueError("not yet")
        self.offset = random.random()

    def append_and_crash(self, path):
        log_line(path, "ran")
        die()

    def pid(self):
        return os.getpid()


def test_a_change_that_failed_draws_at_its_retry_as_it_does_on_other_ranks(node, tmp_path):
    unlucky, other = RemoteDataset(node, Effectful), RemoteDataset(node, Effectful)
    with pytest.raises(ValueError, match="not yet"):
        unlucky.set_offset(tmp_path / "failed")
    unlucky.set_offset(tmp_path / "failed")
    other.set_offset(tmp_path / "failed")
    assert unlucky.offset == other.offset


def test_a_method_that_loses_its_worker_is_not_run_again(node, tmp_path):
    dataset = RemoteDataset(node, Effectful)
    with pytest.raises(WorkerCrashError, match="append_and_crash"):
        dataset.append_and_crash(tmp_path / "log")
    assert len(read_log(tmp_path / "log")) == 1


def test_a_method_gets_a_new_worker_if_the_last_one_died_while_idle(node):
    dataset = RemoteDataset(node, Effectful)
    pid = dataset.pid()
    os.kill(pid, signal.SIGKILL)
    assert dataset.pid() != pid
