"""torchdata's StatefulDataLoader: its order, our checkpoints, and its own checkpoints."""

import os
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import rpcloader
from rpcloader import RemoteDataLoader, RpcLoaderError, RpcLoaderWarning, WorkerPool
from rpcloader.integrations import make_remote
from tests.toys import Made, through_a_file

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning",
    "ignore:.*(num_workers=0 is one stream|iterating the dataset changed)",
    "ignore:'set_vital'",
    "ignore:This DataLoader will create",
)

SIZE, EPOCHS = 10, 3


def sample(index):
    """The last value tells a node from the trainer's workers."""
    return [index, int(torch.randint(1 << 20, ())), "NODE_NAME" in os.environ]


def share():
    """Worker 1 has fewer samples than worker 0."""
    info = get_worker_info()
    return [range(7), range(7, SIZE)][info.id] if info else range(SIZE)


class Stateless(IterableDataset):
    def __iter__(self):
        return map(sample, share())


class StatefulStream(IterableDataset):
    """Counts its passes, which only persistent workers remember."""

    def __init__(self):
        self.done = self.passes = 0

    def __iter__(self):
        for index in share()[self.done :]:
            self.done += 1
            yield sample(index + 100 * self.passes)
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Position:
    def __init__(self, items, make):
        self.items, self.make, self.done = items, make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.items):
            raise StopIteration
        self.done += 1
        return self.make(self.items[self.done - 1])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StreamOfStatefulIterators(IterableDataset):
    def __iter__(self):
        return Position(share(), sample)


def table():
    return Made(SIZE, sample)


KINDS = {
    "shuffled": lambda: (table(), {"shuffle": True}),
    "unbatched": lambda: (table(), {"shuffle": True, "batch_size": None}),
    "persistent": lambda: (table(), {"shuffle": True, "persistent_workers": True}),
    "replacement": lambda: (table(), {"sampler": RandomSampler(range(SIZE), replacement=True)}),
    "distributed": lambda: (table(), {"sampler": StatefulDistributedSampler(range(SIZE), 1, 0)}),
    "rare snapshots": lambda: (table(), {"shuffle": True, "snapshot_every_n_steps": 2}),
    "stream": lambda: (Stateless(), {}),
    "stateful stream": lambda: (StatefulStream(), {"snapshot_every_n_steps": 2}),
    "persistent stream": lambda: (StatefulStream(), {"persistent_workers": True}),
    "stateful iterator": lambda: (StreamOfStatefulIterators(), {}),
}


def new(kind="shuffled", seed=0):
    torch.manual_seed(seed)
    dataset, options = KINDS[kind]()
    return StatefulDataLoader(
        dataset, collate_fn=np.array, **{"batch_size": 2, "num_workers": 2} | options
    )


def train(loader, first_epoch=0, save=True, epochs=EPOCHS):
    """Returns each epoch's rows, and checkpoints as (epoch, rows of it that were read, state)."""
    rows, saved = [], []
    for epoch in range(first_epoch, epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        rows.append([])
        for batch in loader:
            rows[-1] += batch.reshape(-1, 3).tolist()
            if save:
                saved.append((epoch, len(rows[-1]), through_a_file(loader.state_dict())))
        if save:
            saved.append((epoch + 1, 0, through_a_file(loader.state_dict())))
    return rows, saved


def rest(rows, epoch, done):
    return [rows[epoch][done:], *rows[epoch + 1 :]]


def column(rows, number):
    return [[row[number] for row in epoch] for epoch in rows]


def places(rows):
    return {"node" if flag else "local" for epoch in column(rows, 2) for flag in epoch}


def some(saved):
    """From the middle of the second epoch, from its last step, and from after its end."""
    second = [each for each in saved if each[0] == 1 and each[1]]
    return [second[2], second[-1], next(each for each in saved if each[:2] == (2, 0))]


@pytest.fixture(scope="module")
def unverified(nodes):
    """These samples say where they were made, so they must not be compared with the trainer's."""
    with WorkerPool(nodes, verify=False) as pool:
        pool.submit(int).result()
        yield pool


@pytest.fixture
def served(unverified):
    with rpcloader.install(unverified):
        yield


def shut_down(loader):
    loader._iterator = None  # Left to the garbage collector, torch waits 5 s for each worker.


QUICK = ("shuffled", "stateful stream")


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.libraries) for k in KINDS]
)
def test_it_has_torchdatas_order_and_resumes_from_either_kind_of_checkpoint(unverified, kind):
    local = new(kind)
    expected, theirs = train(local)
    shut_down(local)
    with rpcloader.install(unverified):
        rows, ours = train(new(kind))
        assert column(rows, 0) == column(expected, 0) and places(rows) == {"node"}
        for epoch, done, state in some(ours):
            (loader := new(kind, seed=1)).load_state_dict(state)
            assert train(loader, epoch, save=False)[0] == rest(rows, epoch, done)
        for epoch, done, state in some(theirs):
            (loader := new(kind, seed=1)).load_state_dict(state)
            moved, later = train(loader, epoch)
            assert column(moved, 0) == column(rest(expected, epoch, done), 0)
            assert places(moved) == {"node"}
            # Our first checkpoint after the move resumes too.
            again, done_again, state = later[0]
            (loader := new(kind, seed=2)).load_state_dict(state)
            assert train(loader, again, save=False)[0] == rest(moved, again - epoch, done_again)


@pytest.mark.parametrize("kind", ["shuffled", "stateful stream"])
def test_a_checkpoint_of_a_loader_without_workers_moves_over(unverified, kind):
    def without_workers():
        loader = new(kind)
        loader.num_workers, loader.prefetch_factor = 0, None
        return loader

    expected, saved = train(without_workers())
    with rpcloader.install(unverified, all_loaders=True):
        for epoch, done, state in some(saved):
            (loader := without_workers()).load_state_dict(state)
            moved, _ = train(loader, epoch, save=False)
            assert column(moved, 0) == column(rest(expected, epoch, done), 0)
            assert places(moved) == {"node"}


def test_a_state_from_before_the_first_batch_or_from_before_the_loop_is_kept(served):
    first = new()
    at_start = first.state_dict()
    rows, saved = train(first, epochs=1)
    for done, state in ((0, at_start), saved[1][1:]):
        (between := new(seed=1)).load_state_dict(state)
        (loader := new(seed=2)).load_state_dict(between.state_dict())
        assert train(loader, save=False, epochs=1)[0] == rest(rows, 0, done)
    loader.load_state_dict({})
    assert len(list(loader)) == len(loader)


def test_each_worker_goes_on_with_its_own_batches_after_a_move(unverified):
    def loader():
        dataset = Made(SIZE, lambda index: (index, get_worker_info().id))
        return StatefulDataLoader(dataset, None, num_workers=2)

    local = loader()
    assert len(list(islice(local, 3))) == 3
    (moved := loader()).load_state_dict(local.state_dict())
    shut_down(local)
    with rpcloader.install(unverified):
        assert list(moved) == [[index, index % 2] for index in range(3, SIZE)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_saves_and_loads_it(served, tmp_path):
    batches = iter(loader := new())
    next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": (resumed := new(seed=1))}, checkpoint_id=tmp_path)
    assert np.concatenate(list(resumed)).tolist() == np.concatenate(list(batches)).tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchdatas_own_distributed_checkpoint_fails_saying_what_to_do(unverified, tmp_path):
    dcp.save({"loader": (local := new())}, checkpoint_id=tmp_path)
    shut_down(local)
    with rpcloader.install(unverified), pytest.raises(dcp.CheckpointException, match="wrote these"):
        dcp.load({"loader": new()}, checkpoint_id=tmp_path)


def test_make_remote_serves_it_and_so_do_its_copies(unverified):
    expected, theirs = train(new(), epochs=1)
    original = new()
    original.state_dict()  # As Accelerate does, which starts torchdata's workers.
    with make_remote(original, workers=unverified) as loader:
        shut_down(original)
        loader.load_state_dict(theirs[0][2])
        rows, saved = train(loader, epochs=1)
        assert column(rows, 0) == column(rest(expected, 0, 2), 0) and places(rows) == {"node"}
        assert isinstance(loader, StatefulDataLoader) and loader.stats()["samples"]
    rebuilt = type(loader)(table(), 2, shuffle=True, num_workers=2, collate_fn=np.array)
    for each in (rebuilt, pickle.loads(pickle.dumps(make_remote(new(), workers=unverified)))):
        each.load_state_dict(saved[0][2])
        with each:
            assert train(each, save=False, epochs=1)[0] == rest(rows, 0, 2)


def test_our_checkpoint_says_what_to_do_where_it_cannot_be_loaded(unverified):
    with rpcloader.install(unverified):
        state = new().state_dict()
        unsendable = new()
        unsendable.dataset.rows = (row for row in range(3))
        unsendable.load_state_dict(state)
        with pytest.warns(RpcLoaderWarning), pytest.raises(RpcLoaderError, match="can't be sent"):
            iter(unsendable)
    with pytest.raises(ValueError, match="rpcloader run -- COMMAND"):
        new().load_state_dict(state)
    # As in a process without rpcloader.
    StatefulDataLoader.load_state_dict.__wrapped__(loader := new(), state)
    with pytest.raises(AssertionError, match="rpcloader run -- COMMAND"):
        StatefulDataLoader._get_iterator.__wrapped__(loader)
    with pytest.raises(ValueError, match=r"StatefulDataLoader's.*make_remote"):
        RemoteDataLoader(table(), workers=unverified).load_state_dict(state)


class StatefulTable(Made):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class SamplerOfStatefulIterators:
    """Its module doesn't show the iterator's class. Each call of iter() gives another order."""

    def __init__(self):
        self.kind, self.calls = Position, 0

    def __iter__(self):
        self.calls += 1
        return self.kind(np.roll(range(SIZE), self.calls).tolist(), int)

    __iter__.__module__ = "elsewhere"


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_stateful_iterator_keeps_it_local_in_torchdatas_order(unverified, batch_size):
    def loader():
        options = {"sampler": SamplerOfStatefulIterators(), "collate_fn": np.array}
        torch.manual_seed(0)
        return StatefulDataLoader(table(), batch_size, num_workers=1, **options)

    def resumed(state):
        (later := loader()).load_state_dict(state)
        return train(later, save=False, epochs=2)[0]

    expected, theirs = train(loader(), epochs=2)
    expected_rest, cause = resumed(theirs[0][2]), "iterator of its SamplerOfStatefulIterators"
    with rpcloader.install(unverified), pytest.warns(RpcLoaderWarning, match=cause):
        rows, saved = train(loader(), epochs=2)
        assert rows == expected and resumed(saved[0][2]) == expected_rest
    with pytest.raises(RpcLoaderError, match=cause):
        iter(make_remote(loader(), workers=unverified))


def test_an_iterator_class_that_the_sampler_does_not_use_is_no_obstacle(served):
    class Backwards:
        def __iter__(self):
            return reversed(range(SIZE))

    loader = StatefulDataLoader(table(), 2, sampler=Backwards(), num_workers=1, collate_fn=np.array)
    assert places(train(loader, epochs=1)[0]) == {"node"}


@pytest.mark.libraries
@pytest.mark.parametrize(("num_workers", "falls_back"), [(2, False), (2, True), (0, False)])
def test_accelerates_seedable_sampler_takes_effect_as_with_torchdata(
    nodes, unverified, num_workers, falls_back
):
    from accelerate.data_loader import prepare_data_loader

    def loader(seed=0):
        torch.manual_seed(seed)
        plain = torch.utils.data.DataLoader(
            table(), 2, shuffle=True, num_workers=num_workers, collate_fn=np.array
        )
        options = {"use_seedable_sampler": True, "use_stateful_dataloader": True, "data_seed": 5}
        return prepare_data_loader(plain, num_processes=1, process_index=0, **options)

    def epochs_of(adapter, first=0):
        adapter.set_epoch(first)
        return train(adapter, first, epochs=2)

    expected, _ = epochs_of(loader())
    if falls_back:
        with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning, match="not those that torch"):
            assert column(epochs_of(loader())[0], 0) == column(expected, 0)
        return
    with rpcloader.install(unverified, all_loaders=True):
        at_start = (first := loader()).state_dict()
        rows, saved = epochs_of(first)
        assert column(rows, 0) == column(expected, 0) and places(rows) == {"node"}
        for epoch, done, state in [(0, 0, at_start), saved[1], saved[5], saved[7]]:
            (resumed := loader(seed=1)).load_state_dict(state)
            assert column(epochs_of(resumed, epoch)[0], 0) == column(rest(rows, epoch, done), 0)


def test_a_stateful_map_style_dataset_keeps_it_local(served, nodes):
    loader = StatefulDataLoader(StatefulTable(SIZE, sample), 2, num_workers=1, collate_fn=np.array)
    cause = "map-style dataset has a state_dict"
    with pytest.warns(RpcLoaderWarning, match=cause):
        rows, saved = train(loader, epochs=1)
    loader.load_state_dict(saved[0][2])
    assert column(train(loader, epochs=1)[0], 0) == [list(range(2, SIZE))]
    assert places(rows) == {"local"}
    with pytest.raises(RpcLoaderError, match=cause):
        iter(make_remote(loader, workers=nodes))


def test_after_a_mismatch_torchdata_gives_its_own_batches_and_checkpoints(nodes):
    expected, _ = train(new(), epochs=2)
    with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning, match="not those that torch"):
        rows, saved = train(new(), epochs=2)
    assert rows == expected
    (loader := new(seed=1)).load_state_dict(saved[0][2])
    assert column(train(loader, epochs=2)[0], 0) == column(rest(expected, 0, 2), 0)


@pytest.mark.libraries
def test_a_hugging_face_stream_moves_over_and_then_resumes(unverified):
    import datasets

    def loader():
        stream = datasets.Dataset.from_dict({"index": range(24)}).to_iterable_dataset(4)
        stream = stream.map(lambda row: {"row": sample(row["index"])})
        return StatefulDataLoader(stream, 2, num_workers=2, collate_fn=stack_rows)

    expected, theirs = train(loader(), epochs=2)
    with rpcloader.install(unverified):
        (moved := loader()).load_state_dict(theirs[2][2])
        rows, ours = train(moved, epochs=2)
        assert column(rows, 0) == column(rest(expected, 0, 6), 0) and places(rows) == {"node"}
        (resumed := loader()).load_state_dict(ours[0][2])
        assert train(resumed, save=False, epochs=2)[0] == rest(rows, 0, 2)


def stack_rows(samples):
    return np.array([each["row"] for each in samples])
