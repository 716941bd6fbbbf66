"""Streams move to a new node, and off a slow or hung one, if that changes nothing but speed."""

import logging
import os
import time
import warnings
from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rpcloader import RemoteDataLoader, RpcLoaderWarning, WorkerPool
from rpcloader.net.discovery import Announcement
from rpcloader.system.processes import start_of
from rpcloader.trainer.epochs import stream_moves
from tests.nodes import parse_address, wait_until
from tests.toys import (
    Augmented,
    Resumable,
    Sharded,
    assert_same,
    await_file,
    die,
    first_time,
    indices_of,
    log_line,
    read_log,
)
from tests.trainer.epochs.streams import Buckets, Buffered, Counting, epochs, seeded

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "error::rpcloader.RpcLoaderWarning"
)
ENDLESS = 100_000


@pytest.fixture
def growing(nodes, tmp_path, caplog):
    """A pool of the first node, and a function that returns once the second serves a loader too."""
    caplog.set_level(logging.INFO, "rpcloader.trainer.epochs.stream_moves")

    def join(loader):
        Announcement(tmp_path / "pool", parse_address(nodes[1]))
        wait_until(lambda: nodes[1] in loader._core._versions._version.deployment.serving_nodes)

    with WorkerPool([nodes[0], f"@{tmp_path / 'pool'}"]) as pool:
        yield pool, join


def read_until(iterator, condition):
    batches = []
    wait_until(lambda: batches.append(next(iterator)) or condition())
    return batches


def share_of(node, loader):
    stats = loader.stats()
    return stats.get(f"node/{node}/samples_per_s", 0) / stats["samples_per_s"]


@pytest.mark.parametrize("in_order", [True, False])
def test_streams_with_a_trusted_state_move_at_once(growing, nodes, caplog, tmp_path, in_order):
    pool, join = growing
    dataset = Resumable(ENDLESS, lambda index: index < 4 and log_line(tmp_path / "log", index))
    options = {"num_workers": 4, "in_order": in_order, "trust_state": True}
    loader = seeded(RemoteDataLoader, dataset, 2, workers=pool, **options)
    iterator = iter(loader)
    batches = read_until(iterator, lambda: loader.stats()["batches"] > 20)
    join(loader)
    batches += read_until(iterator, lambda: caplog.text.count(" moves from ") == 2)
    loader.stats(reset=True)
    batches += islice(iterator, 41)
    if in_order:
        assert share_of(nodes[1], loader) == pytest.approx(0.5)
        expected = seeded(DataLoader, Resumable(ENDLESS), 2, num_workers=4)
        assert_same(batches, list(islice(expected, len(batches))))
        assert len(read_log(tmp_path / "log")) == 4  # None was replayed.
    for stream in range(4):
        own = [index for index in indices_of(batches) if index % 4 == stream]
        assert own == [*range(stream, 4 * len(own), 4)]


@pytest.mark.parametrize("persistent", [False, True])
def test_streams_without_one_move_at_the_next_epoch(growing, nodes, caplog, persistent):
    pool, join = growing
    options = {"num_workers": 2, "persistent_workers": persistent}
    loader = seeded(RemoteDataLoader, Counting(160), 2, workers=pool, **options)
    iterator = iter(loader)
    batches = list(islice(iterator, 12))
    join(loader)
    batches += iterator
    assert loader.stats().nodes == [nodes[0]]
    loader.trust_state = persistent  # New workers need no second reader, but those that persist do.
    iterator = iter(loader)
    batches += read_until(iterator, lambda: nodes[1] in loader.stats().nodes)
    batches += [*iterator, *loader]
    assert_same(batches, epochs(seeded(DataLoader, Counting(160), 2, **options), 3))


def test_an_epoch_too_short_for_a_move_leaves_it_to_the_next(growing, nodes):
    pool, join = growing
    options = {"num_workers": 2, "persistent_workers": True, "workers": pool}
    loader = RemoteDataLoader(Sharded(ENDLESS), 2, trust_state=True, **options)
    next(iter(loader))
    join(loader)
    next(iter(loader))
    batches = read_until(iter(loader), lambda: nodes[1] in loader.stats().nodes)
    assert len(set(indices_of(batches))) == 2 * len(batches)


def test_a_stream_is_not_read_twice_until_it_has_been_seen_to_repeat(
    growing, nodes, caplog, tmp_path
):
    pool, join = growing
    dataset = Resumable(ENDLESS, lambda index: log_line(tmp_path / "log", index))
    loader = RemoteDataLoader(dataset, 2, num_workers=2, workers=pool)
    iterator = iter(loader)
    list(islice(iterator, 12))
    join(loader)
    read_until(iterator, lambda: "pass trust_state=True" in caplog.text)
    list(islice(iterator, 12))
    read = [index for (index,) in read_log(tmp_path / "log")]
    assert len(set(read)) == len(read) and loader.stats().nodes == [nodes[0]]


def test_a_stream_that_has_repeated_moves_by_replay_and_not_by_its_state(growing, caplog, tmp_path):
    pool, join = growing
    dataset = Buckets(4000, lambda index: index == 8 and first_time(tmp_path / "died") and die())
    loader = RemoteDataLoader(dataset, 2, num_workers=2, workers=pool)
    iterator = iter(loader)
    batches = list(islice(iterator, 12))
    join(loader)
    batches += read_until(iterator, lambda: " moves from " in caplog.text)
    assert sorted(indices_of([*batches, *iterator])) == [*range(4000)]


def test_torchs_own_workers_move_to_a_node_that_joins(growing, caplog):
    pool, join = growing
    loader = seeded(
        RemoteDataLoader, Augmented(ENDLESS), num_workers=2, seeding="worker", workers=pool
    )
    iterator = iter(loader)
    batches = list(islice(iterator, 12))
    join(loader)
    batches += read_until(iterator, lambda: " moves from " in caplog.text)
    batches += islice(iterator, 12)
    expected = seeded(DataLoader, Augmented(ENDLESS), num_workers=2)
    assert_same(batches, list(islice(expected, len(batches))))


class Unrepeatable(Resumable):
    def sample(self, index):
        return index, os.urandom(4)


class FailsElsewhere(Resumable):
    def load_state_dict(self, state):
        os._exit(1)


@pytest.mark.parametrize("kind", [Buffered, Unrepeatable, FailsElsewhere])
def test_a_stream_that_cannot_be_shown_to_repeat_stays(growing, nodes, caplog, kind):
    pool, join = growing
    loader = RemoteDataLoader(kind(ENDLESS), 2, num_workers=2, workers=pool, trust_state=True)
    iterator = iter(loader)
    batches = list(islice(iterator, 12))
    join(loader)
    batches += read_until(iterator, lambda: " stays on " in caplog.text)
    batches += islice(iterator, 10 + len(batches) % 2)
    assert sorted(indices_of(batches)) == [*range(2 * len(batches))]
    assert loader.stats().nodes == [nodes[0]] and loader.stats()["retries"] == 0


def test_a_position_that_only_the_old_process_has_is_not_lost(growing, nodes, caplog):
    class GoesOn(Sharded):
        def __iter__(self):
            return vars(self).setdefault("source", (sample for sample in super().__iter__()))

    pool, join = growing
    options = {"num_workers": 2, "persistent_workers": True, "workers": pool}
    loader = RemoteDataLoader(GoesOn(ENDLESS), trust_state=True, **options)
    batches = list(islice(loader, 4))
    join(loader)
    batches += read_until(iter(loader), lambda: " stays on " in caplog.text)
    assert len(set(indices_of(batches))) == len(batches)


def on_b():
    return os.environ.get("NODE_NAME") == "b"


@pytest.fixture
def reviewed(pool, caplog, monkeypatch):
    """The pool, with its streams' speeds compared five times a second."""
    caplog.set_level(logging.INFO, stream_moves.__name__)
    monkeypatch.setattr(stream_moves, "_REVIEW_EVERY_S", 0.2)
    return pool


def slow_on_b(index):
    if index > 20 and on_b():
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("kind", "options"), [(Resumable, {"trust_state": True}), (Augmented, {"seeding": "worker"})]
)
def test_streams_leave_a_node_that_has_slowed_down(reviewed, nodes, caplog, kind, options):
    dataset = kind(ENDLESS, hook=slow_on_b)
    loader = seeded(RemoteDataLoader, dataset, num_workers=4, workers=reviewed, **options)
    iterator = iter(loader)
    batches = read_until(iterator, lambda: caplog.text.count(f"moves from {nodes[1]}") == 2)
    loader.stats(reset=True)
    batches += islice(iterator, 12)
    assert loader.stats().nodes == [nodes[0]] and f"{nodes[1]} is holding" in caplog.text
    expected = seeded(DataLoader, kind(ENDLESS), num_workers=4)
    assert_same(batches, list(islice(expected, len(batches))))


def test_a_stream_that_is_slow_everywhere_stays(reviewed, caplog):
    dataset = Resumable(ENDLESS, lambda index: index % 2 and time.sleep(0.5))
    loader = RemoteDataLoader(dataset, num_workers=2, workers=reviewed, trust_state=True)
    batches = read_until(iter(loader), lambda: "was no quicker" in caplog.text)
    assert " moves from " not in caplog.text and indices_of(batches) == [*range(len(batches))]


def test_a_slow_node_is_named_if_its_streams_cannot_be_read_twice(
    reviewed, nodes, caplog, tmp_path
):
    dataset = Resumable(ENDLESS, lambda i: log_line(tmp_path / "log", i) or slow_on_b(i))
    loader = RemoteDataLoader(dataset, num_workers=4, workers=reviewed)
    read_until(iter(loader), lambda: f"those on {nodes[1]} are holding" in caplog.text)
    read = [index for (index,) in read_log(tmp_path / "log")]
    assert len(set(read)) == len(read) and "pass trust_state=True" in caplog.text


def test_a_hung_nodes_streams_are_rescued_together(pool, monkeypatch, tmp_path):
    def hang_on_b(index):
        if on_b() and index >= 24:
            await_file(tmp_path / "never")

    class Rescued(Resumable):
        def load_state_dict(self, state):
            """No rescue can end until the other has begun."""
            super().load_state_dict(state)
            log_line(tmp_path / "rescues", "begun")
            while len(read_log(tmp_path / "rescues")) < 2:
                time.sleep(0.01)

    options = {"num_workers": 4, "trust_state": True, "workers": pool, "timeout": 30}
    iterator = iter(seeded(RemoteDataLoader, Rescued(60, hang_on_b), **options))
    batches = list(islice(iterator, 24))
    monkeypatch.setattr("rpcloader.trainer.epochs.stream._STUCK_AFTER_S", 1.0)
    with pytest.warns(RpcLoaderWarning, match="is rested"):
        batches += iterator
    assert_same(batches, list(seeded(DataLoader, Resumable(60), num_workers=4)))


def test_a_rescue_ends_with_a_stream_that_was_only_slow_to_end(pool, monkeypatch, tmp_path):
    class SlowToEnd(IterableDataset):
        place, is_rescuer = 0, False

        def __iter__(self):
            stream = get_worker_info().id
            while stream == 1 or self.place < 3:
                self.place += 1
                yield stream
            if self.is_rescuer:
                log_line(tmp_path / "rescuer", os.getpid())
            await_file(tmp_path / ("never" if self.is_rescuer else "rescuer"))

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place, self.is_rescuer = state["place"], True

    options = {"num_workers": 2, "trust_state": True, "workers": pool, "timeout": 30}
    iterator = iter(RemoteDataLoader(SlowToEnd(), None, **options))
    assert list(islice(iterator, 6)) == [0, 1] * 3
    monkeypatch.setattr("rpcloader.trainer.epochs.stream._STUCK_AFTER_S", 0.3)
    assert list(islice(iterator, 4)) == [1] * 4
    [(pid,)] = wait_until(lambda: read_log(tmp_path / "rescuer"))
    wait_until(lambda: not start_of(pid), 10)


@pytest.mark.parametrize("order", [1, -1])
def test_a_hung_node_does_not_hide_a_streams_error(nodes, order, monkeypatch, tmp_path):
    def hook(index):
        if index == 10 and on_b():
            await_file(tmp_path / "never")
        return 1 / (index - 10)

    monkeypatch.setattr("rpcloader.trainer.epochs.stream._STUCK_AFTER_S", 0.5)
    options = {"num_workers": 1, "trust_state": True, "workers": nodes[::order], "timeout": 30}
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError):
        warnings.filterwarnings("ignore", ".* is rested")
        list(RemoteDataLoader(Resumable(20, hook), **options))
