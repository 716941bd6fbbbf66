"""Loaders as libraries write them: under install(), make_remote, or with our class as base."""

import copy
import multiprocessing
import pickle
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import rpcloader
from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning
from rpcloader.integrations import make_remote
from tests.integrations.page import run_snippet
from tests.toys import Made, Numbers, Sharded, assert_same

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")


def is_on_a_node(_=None):
    """Also true in the fork that checks the nodes, but not in the trainer or torch's workers."""
    return get_worker_info() is not None and multiprocessing.parent_process() is None


def placed(length=8):
    return Made(length, lambda index: (index, is_on_a_node()))


def all_on_nodes(batches):
    return {bool(flag) for batch in batches for flag in batch[1]} == {True}


class Forever:
    drawn = 0

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        while True:
            for indices in self.inner:
                self.drawn += 1
                yield indices


class SizedForever(Forever):
    def __len__(self):
        return len(self.inner)


def endless(base, repeat=Forever):
    class Endless(base):
        """As in Ultralytics and timm: one iterator for all epochs."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.inner)

        def __iter__(self):
            return islice(self.iterator, len(self))

        def reset(self):
            assert not any(worker.is_alive() for worker in self.iterator._workers)
            self.iterator._shutdown_workers()
            self.iterator = self._get_iterator()

    return Endless


def two_steps(base):
    class TwoSteps(base):
        """As in PyTorch Geometric: its own method collates, and a last step runs in the trainer."""

        def __init__(self, dataset, **kwargs):
            self.factor = 10
            super().__init__(dataset, collate_fn=self.collate, **kwargs)

        def collate(self, samples):
            return [self.factor * index for index, _ in samples], [is_on_a_node()]

        def _get_iterator(self):
            return ((*batch, is_on_a_node()) for batch in super()._get_iterator())

    return TwoSteps


@pytest.fixture(params=["install", "make_remote", "base class"])
def build(request, nodes):
    """Takes a function from a base class to a subclass, and that subclass's arguments."""
    if request.param == "install":
        with rpcloader.install(nodes):
            yield lambda kind, *args, **options: kind(DataLoader)(*args, **options)
    elif request.param == "make_remote":
        yield lambda kind, *args, **options: make_remote(
            kind(DataLoader)(*args, **options), workers=nodes
        )
    else:
        yield lambda kind, *args, **options: kind(RemoteDataLoader)(*args, workers=nodes, **options)


def test_a_subclass_keeps_its_last_step_and_its_own_collation(build):
    loader = build(two_steps, placed(4), batch_size=2, num_workers=1)
    assert list(loader) == [([0, 10], [True], False), ([20, 30], [True], False)]


def test_a_subclass_keeps_one_iterator_and_resets_it_after_a_change(build):
    loader = build(endless, placed(), 2, num_workers=1)
    assert all_on_nodes([*loader, *loader])
    loader.dataset.make = lambda index: (-index, is_on_a_node())
    loader.reset()
    assert [batch[0].tolist() for batch in loader] == [[0, -1], [-2, -3], [-4, -5], [-6, -7]]


@pytest.mark.parametrize("repeat", [Forever, SizedForever])
@pytest.mark.parametrize("length", [2, 3, 20])
def test_an_endless_sampler_is_drawn_no_further_than_torch_would(nodes, repeat, length):
    def run(base, **options):
        sampler, order, drawn = DistributedSampler(range(length), 1, 0), [], []
        loader = endless(base, repeat)(range(length), sampler=sampler, num_workers=1, **options)
        for epoch in range(4):
            sampler.set_epoch(epoch)
            for batch in loader:
                order.append(int(batch))
                drawn.append(loader.batch_sampler.drawn)
        return order, drawn

    (order, drawn), (torch_order, torch_drawn) = (
        run(RemoteDataLoader, workers=nodes),
        run(DataLoader),
    )
    assert order == torch_order
    for step, (ours, theirs) in enumerate(zip(drawn, torch_drawn, strict=True)):
        first_end = length + (repeat is SizedForever)  # Only a draw tells that it has no end.
        assert ours <= step + 1 + length
        assert ours <= max(theirs, first_end, (step // length + 1) * length)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Numbers, Sharded])
def test_the_same_batches_and_the_same_use_of_the_generator(nodes, kind, persistent):
    def run():
        torch.manual_seed(0)
        options = {"shuffle": kind is Numbers, "persistent_workers": persistent}
        loader = DataLoader(kind(20), 3, num_workers=2, **options)
        return [*loader, *loader, torch.rand(1)]

    with rpcloader.install(nodes):
        batches = run()
    assert_same(batches, run())


def test_it_reports_and_ends_with_its_block(nodes, capsys):
    loader, local = DataLoader(placed(), 2, num_workers=1), DataLoader(placed(2))
    with rpcloader.install(nodes[0]) as installed:
        assert all_on_nodes([*loader, *loader, *copy.copy(loader)]) and not all_on_nodes(local)
    assert not all_on_nodes(loader)
    stats = installed.stats()
    assert stats["DataLoader(Made of 8)"]["samples"] == 24 and "Bound by" in str(stats)
    serving, named, summary, left = capsys.readouterr().err.splitlines()
    assert named.endswith("it has num_workers=0. To serve it, pass all_loaders=True.")
    assert serving == f"rpcloader: serving DataLoader(Made of 8) from {nodes[0]}"
    assert "DataLoader(Made of 8): 24 samples at" in summary and "waiting" in summary
    assert "DataLoader(Made of 2) stayed on this machine: it has num_workers=0" in left


def test_all_loaders_is_not_advised_where_it_would_not_serve(nodes, capsys):
    with rpcloader.install(nodes[0], seeding="worker"):
        assert not all_on_nodes(DataLoader(placed(2)))
    advice = capsys.readouterr().err
    assert "Set num_workers=1 or more" in advice and "all_loaders" not in advice


def test_the_snippet(nodes):
    batches = []
    names = {"nodes": nodes, "train_set": placed(), "train_step": batches.append, "torch": torch}
    run_snippet("With no line changed", **names)
    assert all_on_nodes(batches)


def test_all_loaders_options_and_handles(nodes):
    with rpcloader.install(nodes, all_loaders=True, device_transform=lambda batch: batch[::-1]):
        assert all(flag for flag, _ in DataLoader(placed()))
    with rpcloader.install():
        loader = DataLoader(RemoteDataset(nodes, Numbers, 4), collate_fn=is_on_a_node)
        assert list(loader) == [True] * 4
    with pytest.raises(TypeError, match="can't set batch_size"):
        rpcloader.install(nodes, batch_size=2)
    with pytest.raises(ValueError, match="lookahead"):
        rpcloader.install(nodes, lookahead=-1)


def test_a_persistent_loader_that_collates_by_its_own_method_is_sent_without_its_iterator(nodes):
    class Collating(DataLoader):
        def collate(self, samples):
            return None, [is_on_a_node()]

    loader = Collating(range(4), num_workers=1, persistent_workers=True)
    loader.collate_fn = loader.collate
    with rpcloader.install(nodes):
        assert all_on_nodes([*loader, *loader])
    assert not all_on_nodes(loader)
    loader._iterator = None  # Left to the garbage collector, torch waits 5 s for its worker.


def test_one_that_does_not_pickle_stays_with_torch_and_says_why_once(nodes, capsys):
    dataset = placed()
    dataset.rows = (row for row in ())
    loader = DataLoader(dataset, 2, num_workers=1)
    with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning) as caught:
        assert len([*loader, *loader]) == 8
    [warning] = (w for w in caught if w.category is RpcLoaderWarning)  # Python warns of the fork.
    assert "DataLoader(Made of 8) stays on torch's workers" in str(warning.message)
    assert "dataset.rows (a generator) can't be pickled" in str(warning.message)
    assert "no loader was served" in capsys.readouterr().err


def test_one_that_failed_to_pickle_is_served_once_it_pickles(nodes):
    dataset = placed()
    dataset.rows = (row for row in range(3))
    loader = DataLoader(dataset, 2, num_workers=1)
    with rpcloader.install(nodes):
        with pytest.warns(RpcLoaderWarning, match="stays on torch's workers"):
            assert not all_on_nodes(loader)
        del dataset.rows
        assert all_on_nodes(loader)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return _MultiProcessingDataLoaderIter(self)


def test_one_that_makes_its_own_iterator_is_named(nodes):
    expected = "OwnIterator.* stays on torch's workers.*_get_iterator"
    loader = OwnIterator(range(4), num_workers=1)
    with rpcloader.install(nodes), pytest.warns(RpcLoaderWarning, match=expected):
        assert len(list(loader)) == 4
    with pytest.warns(RpcLoaderWarning, match=expected):
        assert len(list(make_remote(loader, workers=nodes))) == 4


class OnDevice(DataLoader):
    def __init__(self, dataset, device="somewhere", **kwargs):
        self.device = device
        super().__init__(dataset, **kwargs)


def test_make_remote_keeps_attributes_whose_names_we_use_through_copies_and_rebuilds(nodes):
    remote = make_remote(OnDevice(RemoteDataset(nodes, placed)), workers=nodes[1])
    copies = [pickle.loads(pickle.dumps(remote)), make_remote(remote), type(remote)(placed())]
    for loader in (remote, *copies):
        assert isinstance(loader, OnDevice) and loader.device == "somewhere"
        assert all_on_nodes(loader) and loader.stats().nodes == [nodes[1]]


class CountsItsCalls:
    calls = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.calls += 1
        return self.calls, int(torch.randint(1 << 20, ()))


def test_two_loaders_of_one_dataset_each_keep_their_own_persistent_workers(nodes):
    def in_turn():
        torch.manual_seed(0)
        dataset = CountsItsCalls()
        loaders = [DataLoader(dataset, None, num_workers=2, persistent_workers=True) for _ in "ab"]
        return [list(loader) for loader in loaders * 2]

    expected = in_turn()
    with rpcloader.install(nodes):
        assert in_turn() == expected
