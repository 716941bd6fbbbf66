"""Programs that were written for torch's workers get what those would give them."""

import fcntl
import multiprocessing
import os
import random
import time
from contextlib import nullcontext
from itertools import chain, combinations, islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

import rpcloader
from rpcloader import (
    DatasetMismatchError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderWarning,
    WorkerPool,
)
from rpcloader.trainer.epochs.checkpoint_format import end_epoch, unpack
from tests.relay import Relay
from tests.toys import (
    Made,
    Numbers,
    assert_same,
    die,
    first_time,
    log_line,
    read_log,
    through_a_file,
)
from tests.trainer.remote_loader import habits
from tests.trainer.remote_loader.habits import Program

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning", "ignore:This DataLoader will create"
)


@pytest.fixture(autouse=True)
def rank_zero(monkeypatch):
    monkeypatch.setenv("RANK", "0")


def programs(states):
    return st.builds(
        Program,
        num_workers=st.integers(1, 3),
        batch_size=st.integers(1, 4),
        order=st.sampled_from([*habits.ORDERS]),
        reseeding=st.sampled_from([*habits.RESEEDINGS]),
        init=st.sampled_from([*habits.WORKER_INIT_FNS]),
        held=st.sampled_from([*habits.HELD_SEEDS]),
        state=st.sampled_from(states),
        persistent=st.booleans(),
        has_generator=st.booleans(),
        seeds_by_rank=st.booleans(),
        first_pass=st.none() | st.integers(1, 2),
    )


def on_two_ranks(program, kind, **options):
    passes = []
    for rank in "01":
        with mock.patch.dict(os.environ, RANK=rank, WORLD_SIZE="2"):
            passes += program.passes(program.loader(kind, **options))
    return passes


def column(samples, number):
    return [sample[number] for sample in samples]


@settings(max_examples=10)
@given(programs(habits.STATES))
@example(Program(1, 4, "shuffled", has_generator=True, first_pass=1))
@example(Program(3, 1, "its own, eager", state="counter", persistent=True, first_pass=2))
def test_seeding_by_worker_gives_torchs_batches_bit_for_bit(pool, program):
    ours = on_two_ranks(program, RemoteDataLoader, workers=pool, seeding="worker")
    assert ours == on_two_ranks(program, DataLoader)


@settings(max_examples=12)
@given(programs(["none"]), st.sampled_from(["auto", "sample"]))
@example(Program(order="model parallel", reseeding="alike"), "auto")
@example(Program(order="model parallel", init="by rank", held="by epoch"), "sample")
@example(Program(init="fixed", held="by rank"), "auto")
@example(Program(order="data parallel", init="own, fixed", persistent=True), "auto")
def test_passes_and_ranks_draw_alike_exactly_where_torchs_do(pool, program, seeding):
    def equalities(passes):
        """For each generator, and each two passes over the same indices."""
        return {
            (generator, first, second): column(one, generator) == column(other, generator)
            for (first, one), (second, other) in combinations(enumerate(passes), 2)
            if column(one, 0) == column(other, 0)
            for generator in (1, 2, 3, 4)
        }

    ours = on_two_ranks(program, RemoteDataLoader, workers=pool, seeding=seeding)
    torchs = on_two_ranks(program, DataLoader)
    assert [column(samples, 0) for samples in ours] == [column(samples, 0) for samples in torchs]
    assert equalities(ours) == equalities(torchs)
    for samples in ours:
        drawn = [value for sample in samples for value in sample[1:5]]
        assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("state", habits.STATES[1:])
def test_a_dataset_that_depends_on_its_worker_gets_torchs_own(pool, caplog, state):
    program = Program(order="shuffled", state=state)
    expected = program.passes(program.loader(DataLoader))
    assert program.passes(program.loader(RemoteDataLoader, workers=pool)) == expected
    [line] = [record.message for record in caplog.records if "depends on" in record.message]
    assert "own 2 worker(s)" in line and "raise num_workers" in line


@pytest.mark.parametrize("workers", ["inline", "unverified"])
def test_that_is_noticed_without_the_nodes_own_probes_too(node, workers):
    program = Program(state="counter")
    with WorkerPool(node, verify=False) if workers == "unverified" else WorkerPool(workers) as pool:
        ours = program.passes(program.loader(RemoteDataLoader, workers=pool), [0])
    assert ours == program.passes(program.loader(DataLoader), [0])


@pytest.mark.parametrize("has_state", [False, True])
def test_samples_that_are_merely_unseeded_stay_on_the_whole_pool(pool, has_state):
    loaded = []

    def make(_):
        loaded.append(None)
        return os.urandom(8), len(loaded) * has_state

    loader = RemoteDataLoader(Made(8, make), num_workers=1, workers=pool)
    with nullcontext() if has_state else pytest.warns(RpcLoaderWarning, match="not repeatable"):
        list(islice(loader, 2))
    assert unpack(loader.state_dict())["draws"]["seeding"] == ("worker" if has_state else "batch")


class LateMixup:
    """Like transformers' collators, it seeds itself on first use, and again in a new process."""

    generator = generator_pid = None

    def __call__(self, samples):
        if len(samples) < 2:
            return samples
        if self.generator_pid != os.getpid():
            self.generator = torch.Generator().manual_seed(get_worker_info().id)
            self.generator_pid = os.getpid()
        return [*samples, torch.rand((), generator=self.generator).item()]


def test_a_collate_fn_that_seeds_itself_is_noticed_and_resumes_in_persistent_workers(pool):
    def make(kind, **options):
        options |= {"num_workers": 2, "persistent_workers": True}
        return kind(range(8), 2, collate_fn=LateMixup(), **options)

    torchs, first = make(DataLoader), make(RemoteDataLoader, workers=pool)
    assert list(first) == list(torchs)
    resumed = make(RemoteDataLoader, workers=pool)
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == list(torchs)


def test_an_unread_iterator_leaves_persistent_workers_as_it_leaves_torchs(pool):
    def after_one(kind, **options):
        loader = Program(state="counter", persistent=True).loader(kind, **options)
        iter(loader)
        return list(loader)

    assert after_one(RemoteDataLoader, workers=pool, seeding="worker") == after_one(DataLoader)


def test_addresses_in_a_tensors_notes_dont_fail_a_replay(pool):
    def noted(_):
        tensor = torch.rand(2)
        tensor.applied_in = os.getpid()
        return {"nested": {"image": tensor}}

    loader = RemoteDataLoader(Made(6, noted), None, num_workers=1, seeding="worker", workers=pool)
    iterator = iter(loader)
    list(islice(iterator, 3))
    state, rest = loader.state_dict(), list(iterator)
    loader.load_state_dict(state)
    assert_same(list(loader), rest)


def test_a_resumed_run_may_seed_its_generator_before_it_makes_its_loader(node):
    def make(epoch):
        dataset = Unseeded()
        dataset.set_epoch(epoch)
        return RemoteDataLoader(dataset, None, workers=node)

    loader, passes = make(0), []
    for epoch in range(3):
        state = loader.state_dict()
        loader.dataset.set_epoch(epoch)
        passes.append(list(loader))
    resumed = make(2)
    resumed.load_state_dict(state)
    assert list(resumed) == passes[2]


def test_a_programs_own_resume_at_an_epochs_start_is_exact(pool):
    program = Program(order="shuffled", init="own, from the worker's seed")
    loader = program.loader(RemoteDataLoader, workers=pool)
    program.passes(loader, [0])
    saved, unbroken = torch.get_rng_state(), program.passes(loader, [1])
    loader = program.loader(RemoteDataLoader, workers=pool)
    torch.set_rng_state(saved)
    assert program.passes(loader, [1]) == unbroken


@pytest.mark.parametrize("persistent", [False, True])
def test_torchs_own_workers_survive_their_node(launchers, persistent):
    program = Program(order="shuffled", state="late generator", persistent=persistent)
    torchs = program.loader(DataLoader)
    expected = [*torchs, *torchs]
    with Relay(launchers[0]) as relay, WorkerPool(relay.address) as pool:
        loader, batches = program.loader(RemoteDataLoader, workers=pool), []
        for batch in chain.from_iterable([loader] * 2):
            batches.append(batch)
            if len(batches) in (3, 9, 14):
                relay.cut()
    assert batches == expected


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("state", ["own shard", "in collate_fn"])
def test_torchs_own_workers_resume_from_any_batch(pool, node, state, persistent):
    program = Program(3, 4, "shuffled", state=state, persistent=persistent)
    loader, unbroken, states = program.loader(RemoteDataLoader, workers=pool), [], {}
    for batch in chain.from_iterable([loader] * 3):
        unbroken.append(batch)
        states[len(unbroken)] = through_a_file(loader.state_dict())
    for done in (1, 5, 9):
        resumed = program.loader(RemoteDataLoader, workers=node)
        resumed.load_state_dict(states[done])
        assert [*chain.from_iterable([resumed] * (3 - done // 5))] == unbroken[done:]


def test_another_rank_resumes_torchs_own_workers_from_rank_zeros_state(pool, monkeypatch):
    program = Program(batch_size=1, order="data parallel", state="late generator")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = program.loader(RemoteDataLoader, workers=pool)
    list(islice(loader, 3))
    state = through_a_file(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    expected, resumed = (
        list(program.loader(DataLoader)),
        program.loader(RemoteDataLoader, workers=pool),
    )
    resumed.load_state_dict(state)
    head = list(islice(resumed, 3))
    resumed.load_state_dict(resumed.state_dict())
    assert head + list(resumed) == expected[3:]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"num_workers": 3}, "Set num_workers as the saved run did"),
        ({"batch_size": 3}, "depend on the workers that made the earlier ones"),
        ({}, "cut short"),
    ],
)
def test_a_state_that_torchs_own_workers_cannot_go_on_from_is_refused(pool, change, reason):
    options = {"workers": pool, "seeding": "worker"}
    loader = Program(persistent=True).loader(RemoteDataLoader, **options)
    next(iter(loader))
    state = loader.state_dict() if change else end_epoch(unpack(loader.state_dict()))
    with pytest.raises(ValueError, match=reason):
        Program(persistent=True, **change).loader(RemoteDataLoader, **options).load_state_dict(
            state
        )


def test_a_worker_whose_batches_cannot_be_made_again_is_an_error(pool, tmp_path):
    dataset = Made(9, lambda i: (i == 5 and first_time(tmp_path / "x") and die()) or os.urandom(4))
    with WorkerPool(pool, verify=False) as unprobed:
        loader = RemoteDataLoader(dataset, num_workers=1, seeding="worker", workers=unprobed)
        with pytest.raises(DatasetMismatchError, match=r"worker 0 does not repeat.*Seed every"):
            list(loader)


def test_on_torchs_own_workers_an_error_takes_its_batchs_place_and_batches_replay(pool):
    dataset = Made(6, lambda index: [1 / (index - 2), random.random()])
    loader = RemoteDataLoader(dataset, None, num_workers=2, seeding="worker", workers=pool)
    iterator = iter(loader)
    head = list(islice(iterator, 2))
    with pytest.raises(ZeroDivisionError, match="division"):
        next(iterator)
    rest = list(iterator)
    assert column(head + rest, 0) == [-0.5, -1, 1, 0.5, 1 / 3]
    assert [loader.replay(position) for position in (1, 4)] == [head[1], rest[1]]


def test_torchs_own_workers_cannot_skip_samples(pool):
    with pytest.raises(ValueError, match="skip_errors can't be used"):
        RemoteDataLoader(Numbers(), seeding="worker", skip_errors=1)
    loader = Program(state="counter").loader(RemoteDataLoader, workers=pool, skip_errors=1)
    with pytest.raises(ValueError, match='seeding="batch"'):
        list(loader)


@pytest.mark.parametrize("workers", ["nodes", "inline"])
def test_a_worker_has_an_id_below_num_workers_and_a_name_of_its_own(pool, workers):
    def describe(_):
        time.sleep(0.01)
        return ["only"][get_worker_info().id], multiprocessing.current_process().name

    chosen = pool if workers == "nodes" else workers
    loader = RemoteDataLoader(Made(16, describe), None, num_workers=1, workers=chosen)
    assert {tuple(sample) for sample in loader} == {("only", "Process-1")}
    assert multiprocessing.current_process().name == "MainProcess"


class Labels(Numbers):
    """Reads its file once in each worker, and keeps it open and locked, as h5py does."""

    file = None

    def __init__(self, path):
        super().__init__(8)
        self.path = path

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path)  # noqa: SIM115
            fcntl.flock(self.file, fcntl.LOCK_SH)
            self.label = int(self.file.read())
        return self.label


class StreamedLabels(Labels, torch.utils.data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(8))


@pytest.mark.parametrize("ending", ["at its end", "by break"])
@pytest.mark.parametrize("kind", ["auto", "sample", "worker", "handle", "stream"])
def test_workers_end_with_the_epoch(pool, tmp_path, kind, ending):
    path = tmp_path / "label"
    dataset = RemoteDataset(pool, Labels, path) if kind == "handle" else Labels(path)
    dataset = StreamedLabels(path) if kind == "stream" else dataset
    seeding = kind if kind in ("sample", "worker") else "auto"
    loader = RemoteDataLoader(dataset, None, num_workers=2, seeding=seeding, workers=pool)
    for epoch in range(3):
        with open(path, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.write(str(epoch))
        assert set(islice(loader, None if ending == "at its end" else 3)) == {epoch}


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_runs_in_each_epoch_unless_workers_persist(node, tmp_path, persistent):
    def init(_):
        get_worker_info().dataset.epoch = int((tmp_path / "epoch").read_text())

    dataset = Made(8, lambda _: get_worker_info().dataset.epoch)
    options = {"worker_init_fn": init, "persistent_workers": persistent, "num_workers": 1}
    with WorkerPool("inline") as inline:
        for workers in (node, inline):
            loader, seen = RemoteDataLoader(dataset, None, workers=workers, **options), []
            for epoch in range(3):
                (tmp_path / "epoch").write_text(str(epoch))
                seen.append(set(loader))
            assert seen == ([{0}] * 3 if persistent else [{0}, {1}, {2}])


def test_a_worker_that_cannot_start_fails_with_its_own_error(pool):
    for seeding in ("auto", "worker"):
        options = {"worker_init_fn": lambda _: {}["missing"], "seeding": seeding, "workers": pool}
        with pytest.raises(KeyError, match="missing"):
            list(RemoteDataLoader(Numbers(), num_workers=2, **options))


class Unseeded(Numbers):
    """As MONAI's transforms do, it seeds one generator from another that was never seeded."""

    def __init__(self):
        super().__init__(12)
        self.own = np.random.default_rng()
        self.derived, self.by_epoch = random.Random(int(self.own.integers(1 << 32))), None
        self.set_epoch(99)

    def set_epoch(self, epoch):
        self.by_epoch = np.random.RandomState(epoch)

    def __getitem__(self, _):
        return [self.own.random(), self.derived.random(), self.by_epoch.rand(), np.random.rand()]


@pytest.mark.parametrize("saved_at", [2, 4])
@pytest.mark.parametrize("is_remote", [False, True])
def test_unseeded_generators_agree_between_nodes_and_across_a_resume(nodes, is_remote, saved_at):
    def run(workers, state=None, first_epoch=0):
        dataset = RemoteDataset(workers, Unseeded) if is_remote else Unseeded()
        options = {"collate_fn": list, "worker_init_fn": lambda _: np.random.seed()}
        loader = RemoteDataLoader(dataset, 3, workers=workers, **options)
        loader.load_state_dict(state or {})
        for epoch in range(first_epoch, 3):
            dataset.set_epoch(epoch)
            yield from ((batch, through_a_file(loader.state_dict())) for batch in loader)

    batches, states = zip(*run(nodes), strict=True)
    for node in nodes:
        resumed = [batch for batch, _ in run(node, states[saved_at - 1], saved_at // 4)]
        assert resumed == list(batches[saved_at:])
    assert len({sample[2] for batch in batches for sample in batch}) == 36


class Curriculum:
    level = 0

    def __len__(self):
        return 300

    def __iter__(self):
        return (self.level for _ in range(300))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_sampler_that_reacts_to_training_is_heard_as_soon_as_in_torch(node, batch_size):
    def levels(kind, **options):
        loader, seen = (
            kind(range(9), batch_size, sampler=Curriculum(), num_workers=2, **options),
            [],
        )
        for step, batch in enumerate(loader):
            seen.append(np.max(np.asarray(batch)))
            loader.sampler.level = step // 40
        return seen

    assert levels(RemoteDataLoader, workers=node) == levels(DataLoader)


def test_the_verdict_names_lookahead_if_such_a_sampler_limits_the_rate(node):
    loader = RemoteDataLoader(range(9), sampler=Curriculum(), workers=node)
    list(loader)
    assert loader.stats().verdict.startswith("Bound by lookahead")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("is_remote", [False, True])
def test_what_a_sampler_does_to_the_dataset_arrives_in_that_epoch(pool, is_remote, num_workers):
    class Epochal(Numbers):
        def __getitem__(self, _):
            return self.epoch

    class Announcing:
        def __iter__(self):
            dataset.epoch = next(numbers)
            yield from range(2)

    dataset, numbers = RemoteDataset(pool, Epochal) if is_remote else Epochal(), iter(range(9))
    loader = RemoteDataLoader(
        dataset, None, sampler=Announcing(), num_workers=num_workers, workers=pool
    )
    assert [list(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_two_loaders_in_step_shuffle_as_torchs_do(pool):
    def pairs(kind, **options):
        torch.manual_seed(0)
        loaders = [kind(range(8), None, True, num_workers=1, **options) for _ in range(2)]
        return list(zip(*loaders, strict=True))

    assert pairs(RemoteDataLoader, workers=pool) == pairs(DataLoader)


def test_a_slow_worker_init_fn_runs_in_all_workers_at_once(node, tmp_path):
    def init(_):
        log_line(tmp_path / "log", "began")
        time.sleep(0.3)
        log_line(tmp_path / "log", "ended")

    with WorkerPool(node, verify=False) as unchecked:  # The check would start two more.
        loader = RemoteDataLoader(Numbers(8), worker_init_fn=init, workers=unchecked)
        list(loader)
        (tmp_path / "log").unlink()
        list(loader)
    assert read_log(tmp_path / "log") == [["began"]] * 3 + [["ended"]] * 3


def test_torchs_draws_without_workers_are_refused_or_left_to_torch(pool):
    dataset = Made(6, lambda index: torch.rand(()).item())
    with pytest.raises(ValueError, match=r"can't repeat torch's draws.*Set num_workers=1"):
        iter(RemoteDataLoader(dataset, None, workers=pool, seeding="worker"))

    def draws():
        torch.manual_seed(0)
        return list(DataLoader(dataset, None))

    with (
        rpcloader.install(pool, all_loaders=True, seeding="worker"),
        pytest.warns(RpcLoaderWarning, match="stays on torch's workers.*can't repeat"),
    ):
        served = draws()
    assert served == draws()
