import copy
import os
import re
import signal
import time
from collections import namedtuple
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from rpcloader import (
    DatasetMismatchError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderWarning,
    WorkerCrashError,
    WorkerPool,
)
from rpcloader.trainer.epochs.checkpoint_format import end_epoch, unpack
from tests.relay import Relay
from tests.toys import (
    BULKY,
    Resumable,
    Sharded,
    assert_same,
    die,
    first_time,
    indices_of,
    log_line,
    read_log,
    through_a_file,
)
from tests.trainer.epochs.streams import Buckets, Buffered, Counting, epochs, seeded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@settings(max_examples=12)
@given(
    length=st.integers(0, 25),
    streams=st.integers(1, 5),
    batch_size=st.none() | st.integers(1, 4),
    drop_last=st.booleans(),
    persistent=st.booleans(),
)
def test_streams_equal_torchs_workers_bit_for_bit(
    pool, length, streams, batch_size, drop_last, persistent
):
    options = {"num_workers": streams, "persistent_workers": persistent, "batch_size": batch_size}
    options["drop_last"] = drop_last and batch_size is not None
    ours = seeded(RemoteDataLoader, Counting(length), workers=pool, **options)
    assert_same(epochs(ours), epochs(seeded(DataLoader, Counting(length), **options)))


@pytest.mark.filterwarnings("ignore:a plain DataLoader")
def test_a_handle_is_iterable_when_the_dataset_is(pool):
    ds = RemoteDataset(pool, Sharded, 9)
    assert isinstance(ds, IterableDataset) and [index for index, _ in ds] == [*range(9)]
    with pytest.raises(TypeError, match="has no len"):
        len(ds)
    expected = list(seeded(DataLoader, Sharded(9), 2, num_workers=2))
    assert_same(list(seeded(RemoteDataLoader, ds, 2, num_workers=2)), expected)
    assert_same(list(seeded(DataLoader, ds, 2, num_workers=2)), expected)


def test_no_workers_means_one_stream_outside_any_worker(pool):
    def check(_):
        assert get_worker_info() is None

    loader = RemoteDataLoader(Counting(2, check), workers=pool)
    with pytest.warns(RpcLoaderWarning, match="one stream|changed its") as caught:
        batches = epochs(loader)
    assert indices_of(batches) == [1000, 1001, 2000, 2001] and len(caught) == 2
    assert "changed its passes" in str(caught[1].message)
    assert not torch.equal(batches[0][1], batches[2][1])


def test_a_datapipe_is_shuffled_and_sharded_as_in_torch(pool):
    def pipe():
        return IterableWrapper(range(20)).shuffle().sharding_filter()

    ours = seeded(RemoteDataLoader, pipe(), 3, num_workers=2, workers=pool)
    assert_same(epochs(ours), epochs(seeded(DataLoader, pipe(), 3, num_workers=2)))


def test_an_error_comes_at_its_position_and_the_stream_goes_on(pool):
    dataset = Sharded(6, lambda index: 1 / (index - 2))
    iterator = iter(RemoteDataLoader(dataset, num_workers=2, workers=pool))
    assert indices_of(islice(iterator, 2)) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert indices_of(iterator) == [3, 4, 5]


@pytest.mark.parametrize(
    ("kind", "trusted"),
    [(Sharded, False), (Resumable, False), (Buckets, False), (Resumable, True), (Buffered, True)],
)
def test_a_stream_whose_process_dies_goes_on_unchanged(pool, tmp_path, kind, trusted):
    def hook(index):
        log_line(tmp_path / "log", index)
        if index == 40 and first_time(tmp_path / "died"):
            die()

    ours = seeded(
        RemoteDataLoader, kind(50, hook), 2, num_workers=2, workers=pool, trust_state=trusted
    )
    assert_same(list(ours), list(seeded(DataLoader, kind(50), 2, num_workers=2)))
    assert read_log(tmp_path / "log").count(["0"]) == (1 if kind is Resumable and trusted else 2)


def test_persistent_streams_survive_their_node_between_and_during_epochs(launchers):
    options = {"num_workers": 2, "persistent_workers": True}
    with Relay(launchers[0]) as relay, WorkerPool(relay.address) as pool:
        loader = seeded(RemoteDataLoader, Counting(40), 2, workers=pool, **options)
        batches = list(loader)
        relay.cut()
        batches += loader
        iterator = iter(loader)
        batches += islice(iterator, 5)
        relay.cut()
        batches += iterator
    assert_same(batches, epochs(seeded(DataLoader, Counting(40), 2, **options), 3))


def test_an_abandoned_persistent_epoch_is_not_repeated(pool):
    loader = RemoteDataLoader(
        Sharded(10**9), 2, num_workers=1, persistent_workers=True, workers=pool
    )
    drawn = torch.cat([batch[1] for _ in range(3) for batch in islice(loader, 3)])
    assert len(drawn.unique()) == drawn.numel()


def unrepeatable(kind, marker):
    class Unrepeatable(kind):
        def sample(self, index):
            if index == 20 and first_time(marker):
                die()
            return index, os.urandom(4)

    return Unrepeatable(30)


@pytest.mark.parametrize("kind", [Sharded, Resumable])
def test_a_replay_that_differs_is_an_error(pool, tmp_path, kind):
    loader = RemoteDataLoader(unrepeatable(kind, tmp_path / "x"), num_workers=1, workers=pool)
    iterator = iter(loader)
    assert indices_of(islice(iterator, 20)) == [*range(20)]
    for _ in range(2):
        with pytest.raises(DatasetMismatchError, match=r"repeat or skip.*trust_state"):
            next(iterator)


def test_a_stream_that_never_repeats_goes_on_from_a_trusted_state(pool, tmp_path):
    dataset = unrepeatable(Resumable, tmp_path / "x")
    loader = RemoteDataLoader(dataset, num_workers=1, workers=pool, trust_state=True)
    assert indices_of(loader) == [*range(30)]


def test_a_stream_that_never_repeats_goes_on_from_a_loaded_state(pool, tmp_path):
    (tmp_path / "x").touch()
    loader = RemoteDataLoader(unrepeatable(Resumable, tmp_path / "x"), num_workers=1, workers=pool)
    head = list(islice(loader, 7))
    loader.load_state_dict(loader.state_dict())
    assert indices_of([*head, *loader]) == [*range(30)]


def test_a_fault_after_a_resume_replays_only_from_the_loaded_state(pool, tmp_path):
    def hook(index):
        log_line(tmp_path / "log", index)
        if index == 40 and first_time(tmp_path / "died"):
            die()

    loader = seeded(RemoteDataLoader, Resumable(50, hook), 2, num_workers=1, workers=pool)
    head = list(islice(loader, 5))
    loader.load_state_dict(loader.state_dict())
    assert_same([*head, *loader], list(seeded(DataLoader, Resumable(50), 2, num_workers=1)))
    assert [read_log(tmp_path / "log").count([index]) for index in ("0", "30")] == [1, 2]


def test_a_long_replay_says_what_it_costs(pool, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rpcloader.trainer.epochs.stream._CHEAP_REPLAY_S", 0)
    dataset = Resumable(30, lambda index: index == 20 and first_time(tmp_path / "x") and die())
    assert indices_of(RemoteDataLoader(dataset, num_workers=1, workers=pool)) == [*range(30)]
    assert re.search(r"makes 20 batches again.*about \d+ s.*trust_state=True", caplog.text)


def test_a_sample_that_always_crashes_is_an_error(pool):
    dataset = Sharded(9, lambda index: index == 4 and die(signal.SIGSEGV))
    with pytest.raises(WorkerCrashError, match="batch 4 of stream 0 crashed 3 workers"):
        list(RemoteDataLoader(dataset, num_workers=1, workers=pool))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Counting, Resumable, Buffered])
def test_streams_resume_in_a_new_process(pool, node, kind, persistent):
    def make(workers, seed):
        options = {"num_workers": 2, "persistent_workers": persistent, "workers": workers}
        return seeded(RemoteDataLoader, kind(19), 2, seed=seed, **options)

    loader, unbroken, states = make(pool, 0), [], {}
    for _ in range(3):
        for batch in loader:
            unbroken.append(batch)
            states[len(unbroken)] = through_a_file(loader.state_dict())
    for done in (1, 10, 15):
        resumed = make(node, 1)
        resumed.load_state_dict(states[done])
        assert_same(epochs(resumed, 3 - done // 10), unbroken[done:])


def test_stream_positions_are_refused_on_another_rank(pool, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = RemoteDataLoader(Sharded(), num_workers=2, workers=pool)
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"streams.*each rank"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("in_order", [True, False])
def test_many_streams_of_large_batches_fit_through_no_budget_at_all(nodes, in_order):
    class Large(Sharded):
        def sample(self, index):
            return index, torch.zeros(BULKY)

    with WorkerPool(nodes, max_buffer_bytes=0) as pool:
        loader = RemoteDataLoader(Large(30), num_workers=5, in_order=in_order, workers=pool)
        assert sorted(indices_of(loader)) == [*range(30)]


def test_a_persistent_loader_can_be_rolled_back_and_copied(pool):
    loader = seeded(
        RemoteDataLoader, Counting(4), num_workers=1, persistent_workers=True, workers=pool
    )
    list(loader)
    state, twin = loader.state_dict(), copy.deepcopy(loader)
    second = list(loader)
    loader.load_state_dict(state)
    assert_same(list(loader), second)
    assert_same(list(twin), second)


class Endless(IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            time.sleep(0.005)
            self.position += 1
            yield self.position, torch.rand(()).item()


@pytest.mark.parametrize("between", ["nothing", "a lost node", "a new version", "a checkpoint"])
def test_an_abandoned_epoch_leaves_persistent_streams_where_it_leaves_torchs(launchers, between):
    options = {"num_workers": 2, "persistent_workers": True}
    torchs = seeded(DataLoader, Endless(), None, **options)
    with Relay(launchers[0]) as relay, WorkerPool(relay.address) as pool:
        loader = seeded(RemoteDataLoader, Endless(), None, workers=pool, **options)
        for count in (3, 1, 4):
            assert list(islice(loader, count)) == list(islice(torchs, count))
            if between == "a lost node":
                relay.cut()
            elif between == "a new version":
                loader.dataset.unrelated = count
            elif between == "a checkpoint":  # As Lightning saves one under limit_train_batches.
                loader.load_state_dict(through_a_file(end_epoch(unpack(loader.state_dict()))))


def test_torchs_persistent_workers_get_new_draws_from_a_handle(pool):
    ds = RemoteDataset(pool, Sharded, 2)
    first, second = epochs(DataLoader(ds, 2, num_workers=1, persistent_workers=True))
    assert not (first[1] == second[1]).any()


class KeepsItsState(Sharded):
    """Like Hugging Face's streams, it starts every pass from the last state that it was given."""

    def __init__(self, *args):
        super().__init__(*args)
        self.start = None

    def __iter__(self):
        self.done = self.start["done"] if self.start else 0
        for index in self.indices()[self.done :]:
            self.done += 1
            yield self.sample(index)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state


def test_a_loaded_state_applies_to_one_pass_only(pool, tmp_path):
    dataset = KeepsItsState(12, lambda index: index == 9 and first_time(tmp_path / "x") and die())
    loader = RemoteDataLoader(dataset, num_workers=1, persistent_workers=True, workers=pool)
    assert indices_of(epochs(loader)) == [*range(12)] * 2


def test_a_change_wins_over_what_a_pass_left_even_if_it_repeats_a_value(pool):
    ds = RemoteDataset(pool, Counting, 1)
    loader, seen = RemoteDataLoader(ds, num_workers=1, persistent_workers=True), []
    for passes in (0, 0, None, 5, 5):
        if passes is None:
            ds.unrelated = True
        else:
            ds.apply(lambda real, passes=passes: setattr(real, "passes", passes))
        seen += indices_of(loader)
    assert seen == [1000, 1000, 2000, 6000, 6000]


def test_passes_over_a_handle_follow_one_another(pool):
    ds = RemoteDataset(pool, Counting, 1)
    with pytest.warns(RpcLoaderWarning, match="changed its passes"):
        assert [index for _ in range(3) for index, _ in ds] == [1000, 2000, 3000]


class GoesOn(IterableDataset):
    def __iter__(self):
        vars(self).setdefault("source", (number for number in range(99)))
        return islice(self.source, 2)


class StartsAnew(IterableDataset):
    def __iter__(self):
        self.source = (number for number in range(99))
        return islice(self.source, 2)


class Wrapped(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class Hoarding(IterableDataset):
    def __init__(self):
        self.buffer = []

    def __iter__(self):
        self.buffer += [os.urandom(200_000) for _ in range(2)]
        return iter([len(self.buffer)])


def in_a_new_process(pool, dataset, **options):
    options |= {"num_workers": 1, "persistent_workers": True, "workers": pool}
    loader = RemoteDataLoader(dataset, 2, **options)
    epochs(loader)
    loader.load_state_dict(loader.state_dict())
    return torch.cat(list(loader)).tolist()


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapped], ids=["bare", "wrapped"])
def test_an_iterator_that_cannot_move_to_a_new_process_is_an_error_if_it_is_used(pool, wrap):
    with pytest.raises(DatasetMismatchError, match=r"iterator '.*source' can't be pickled"):
        in_a_new_process(pool, wrap(GoesOn()))
    assert in_a_new_process(pool, wrap(StartsAnew())) == [0, 1]


def test_a_buffer_that_is_too_large_to_move_is_an_error_unless_it_is_vouched_for(pool):
    with pytest.raises(DatasetMismatchError, match=r"buffer, which is too large.*trust_state"):
        in_a_new_process(pool, Hoarding())
    assert in_a_new_process(pool, Hoarding(), trust_state=True) == [2]


def test_a_stream_of_the_scripts_own_classes_resumes_in_another_run(pool):
    def make():
        pair = namedtuple("Pair", "left right")

        class Pairs(IterableDataset):
            def __iter__(self):
                return (pair(number, number) for number in range(4))

        return RemoteDataLoader(Pairs(), None, num_workers=1, workers=pool)

    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [pair.left for pair in second] == [1, 2, 3]
