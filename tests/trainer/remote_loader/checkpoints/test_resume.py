import copy
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning
from rpcloader.trainer.epochs.checkpoint_format import unpack
from tests.toys import (
    Augmented,
    Resumable,
    Sharded,
    assert_same,
    await_file,
    indices_of,
    log_line,
    read_log,
    through_a_file,
)

LENGTH, BATCH, EPOCHS = 20, 3, 3
PER_EPOCH = 7


class OwnState(data.Sampler):
    """Its order depends on nothing but its own state, which holds an array."""

    def __init__(self, seed):
        self.generator_ = np.random.default_rng(seed)
        self.order, self.position = None, 0

    def __iter__(self):
        if self.order is None:
            self.order = self.generator_.permutation(LENGTH)
        while self.position < LENGTH:
            self.position += 1
            yield int(self.order[self.position - 1])
        self.order, self.position = None, 0

    def state_dict(self):
        return {"rng": self.generator_.bit_generator.state, "at": (self.order, self.position)}

    def load_state_dict(self, state):
        self.generator_.bit_generator.state = state["rng"]
        self.order, self.position = state["at"]


class ShuffledByRandom(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(LENGTH), LENGTH))


# Each takes the seed of its process, which a resumed one does not share with the saved one.
SET_UPS = {
    "in order": lambda seed: {},
    "shuffle": lambda seed: {"shuffle": True},
    "generator": lambda seed: {"shuffle": True, "generator": torch.Generator().manual_seed(seed)},
    "persistent": lambda seed: {"shuffle": True, "persistent_workers": True},
    "no lookahead": lambda seed: SET_UPS["generator"](seed) | {"lookahead": 0},
    "random module": lambda seed: {"sampler": ShuffledByRandom()},
    "distributed": lambda seed: {"sampler": data.DistributedSampler(range(LENGTH), 1, 0)},
    "own state": lambda seed: {"sampler": OwnState(seed)},
    "torchdata": lambda seed: {"sampler": StatefulDistributedSampler(range(LENGTH), 1, 0)},
}


def new_process(workers, set_up, seed, dataset=None):
    torch.manual_seed(seed)
    random.seed(seed)
    dataset = dataset or Augmented(LENGTH)
    return RemoteDataLoader(dataset, BATCH, workers=workers, **SET_UPS[set_up](seed))


def train(loader, first_epoch=0):
    """Yields each batch, with a draw such as dropout would make."""
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield batch, torch.rand(1)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_new_process_goes_on_exactly(pool, node, set_up):
    loader = new_process(pool, set_up, 0)
    states, unbroken = [through_a_file(loader.state_dict())], []
    for step in train(loader):
        unbroken.append(step)
        states.append(through_a_file(loader.state_dict()))
    resumed = new_process(node, set_up, 1)
    for done in (0, 1, PER_EPOCH - 1, PER_EPOCH, PER_EPOCH + 3, 2 * PER_EPOCH):
        torch.manual_seed(done)
        if done or set_up != "random module":  # Until it has run, nothing shows that it uses that.
            resumed.load_state_dict(states[done])
            assert_same(list(train(resumed, done // PER_EPOCH)), unbroken[done:])


def test_a_resumed_run_can_be_saved_again_at_any_moment(pool):
    unbroken = list(train(new_process(pool, "own state", 0)))
    state, seen = {}, []
    while len(seen) < len(unbroken):
        loader = new_process(pool, "own state", len(seen))
        loader.load_state_dict(state)
        iter(loader)
        loader.load_state_dict(loader.state_dict())
        seen += islice(train(loader, len(seen) // PER_EPOCH), 4)
        state = through_a_file(loader.state_dict())
    assert_same(seen, unbroken)


def test_skipped_samples_are_not_loaded(pool, tmp_path):
    loader = new_process(pool, "shuffle", 0)
    skipped = indices_of(islice(loader, 4))
    dataset = Augmented(LENGTH, hook=lambda index: log_line(tmp_path / "log", index))
    resumed = new_process(pool, "shuffle", 1, dataset)
    resumed.load_state_dict(loader.state_dict())
    rest = indices_of(resumed)
    assert sorted(skipped + rest) == [*range(LENGTH)]
    assert {int(index) for (index,) in read_log(tmp_path / "log")} == set(rest)


def test_a_second_loader_in_the_checkpoint_does_not_wind_the_generator_back(pool):
    def run(loaders):
        return [batch for _ in range(2) for loader in loaders for batch in loader]

    saved = [new_process(pool, set_up, 0) for set_up in ("shuffle", "in order")]
    states = [loader.state_dict() for loader in saved]
    unbroken = run(saved)
    resumed = [new_process(pool, set_up, 1) for set_up in ("shuffle", "in order")]
    for loader, state in zip(resumed, states, strict=True):
        loader.load_state_dict(state)
    assert_same(run(resumed), unbroken)


def test_gaps_of_an_unordered_epoch_are_filled(pool, tmp_path, monkeypatch):
    def collate(samples):
        if samples[0][0] == 0:
            await_file(tmp_path / "go")
        return data.default_collate(samples)

    def make():
        return RemoteDataLoader(Augmented(8), collate_fn=collate, in_order=False, workers=pool)

    loader = make()
    early = indices_of(islice(loader, 4))
    state = through_a_file(loader.state_dict())
    (tmp_path / "go").touch()
    resumed = make()
    resumed.load_state_dict(state)
    assert 0 not in early and sorted(early + indices_of(resumed)) == [*range(8)]
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"out of order.*each rank"):
        make().load_state_dict(state)


def on_rank(monkeypatch, pool, rank, world_size=2, kind=data.DistributedSampler, seed=0, **options):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    torch.manual_seed(seed)
    sampler = kind and kind(range(LENGTH), world_size, rank)
    return RemoteDataLoader(Augmented(LENGTH), 2, sampler=sampler, workers=pool, **options)


@pytest.mark.parametrize("kind", [data.DistributedSampler, StatefulDistributedSampler])
def test_rank_zeros_state_serves_another_rank(pool, monkeypatch, kind):
    first = on_rank(monkeypatch, pool, 0, kind=kind)
    list(islice(train(first), 7))
    state = first.state_dict()
    unbroken = list(train(on_rank(monkeypatch, pool, 1, kind=kind)))
    resumed = on_rank(monkeypatch, pool, 1, kind=kind)
    resumed.load_state_dict(state)
    assert_same(list(train(resumed, 1)), unbroken[7:])


def test_what_another_rank_or_world_size_cannot_use_is_refused(pool, monkeypatch):
    first = on_rank(monkeypatch, pool, 0, kind=None, shuffle=True)
    next(iter(first))
    state = first.state_dict()
    with pytest.raises(ValueError, match=r"a shuffle that differs by rank.*each rank"):
        on_rank(monkeypatch, pool, 1, kind=None, shuffle=True, seed=1).load_state_dict(state)
    with pytest.raises(ValueError, match=r"world size \(from 2 to 4\).*no DistributedSampler"):
        on_rank(monkeypatch, pool, 0, 4, kind=None, shuffle=True).load_state_dict(state)
    first = on_rank(monkeypatch, pool, 0)
    list(first)
    state = first.state_dict()
    wider = on_rank(monkeypatch, pool, 3, 4)
    wider.load_state_dict(state)
    assert indices_of(wider) == list(wider.sampler)


def test_a_state_that_does_not_fit_is_refused_with_the_reason(pool):
    loader = RemoteDataLoader(Augmented(9), 3, workers=pool)
    next(iter(loader))
    state = loader.state_dict()
    for other, given, reason in [
        (RemoteDataLoader(Augmented(8), 3), state, "dataset_length=9"),
        (RemoteDataLoader(Augmented(9), 3, shuffle=True), state, "SequentialSampler"),
        (RemoteDataLoader(Resumable(), 3), state, "kind='map-style'"),
        (loader, state | {"version": 99}, "version 99"),
        (loader, {"epoch": 3}, "not one that"),
    ]:
        with pytest.raises(ValueError, match=reason):
            other.load_state_dict(given)


def test_a_sampler_that_does_not_repeat_is_refused(pool):
    loader = RemoteDataLoader(Augmented(9), sampler=[0, 1, 2], workers=pool)
    next(iter(loader))
    other = RemoteDataLoader(Augmented(9), sampler=[1, 0, 2], workers=pool)
    other.load_state_dict(loader.state_dict())
    iterator = iter(other)
    for _ in range(2):
        with pytest.raises(ValueError, match="repeated or skipped"):
            next(iterator)


def version_1_loaders(workers):
    generator = torch.Generator().manual_seed(0)
    return {
        "map": RemoteDataLoader(Augmented(20), 3, True, generator=generator, workers=workers),
        "sampler": RemoteDataLoader(Augmented(20), 3, sampler=OwnState(0), workers=workers),
        "streams": RemoteDataLoader(Resumable(20), 3, num_workers=2, workers=workers),
    }


@pytest.mark.parametrize("name", ["map", "sampler", "streams"])
def test_a_stored_state_of_version_1_still_resumes(pool, name):
    stored = torch.load(Path(__file__).parent / "samples/state-v1.pt", weights_only=True)[name]
    loader = version_1_loaders(pool)[name]
    loader.load_state_dict(stored["state"])
    assert_same([*loader, *loader], stored["rest of the epoch, and the next"])


@pytest.mark.parametrize("buffer", [[0], np.zeros(1, int), torch.zeros(1, dtype=torch.long)])
def test_a_sampler_that_refills_one_buffer_resumes(pool, buffer):
    class Refilling:
        def __iter__(self):
            for buffer[0] in range(12):
                yield buffer

    loader = RemoteDataLoader(Augmented(12), batch_sampler=Refilling(), workers=pool)
    seen = indices_of(islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    assert seen + indices_of(loader) == [*range(12)]


def test_ctrl_c_inside_the_sampler_does_not_end_the_epoch_in_silence(pool):
    interrupts = [KeyboardInterrupt()]

    class Interrupted:
        def __iter__(self):
            yield 0
            if interrupts:
                raise interrupts.pop()
            yield 1

    loader = RemoteDataLoader(Augmented(2), sampler=Interrupted(), lookahead=0, workers=pool)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="was interrupted"):
        next(iterator)
    loader.load_state_dict(loader.state_dict())
    assert indices_of(loader) == [1]


@pytest.mark.parametrize("seed_of", [lambda epoch: epoch, lambda epoch: 0])
@pytest.mark.parametrize("own", [True, False])
def test_a_loop_that_seeds_each_epoch_resumes(pool, own, seed_of):
    def make():
        generator = torch.Generator() if own else None
        return RemoteDataLoader(Augmented(8), 2, True, generator=generator, workers=pool)

    def run(loader, epoch):
        (loader.generator or torch).manual_seed(seed_of(epoch))
        return list(loader)

    loader, resumed = make(), make()
    run(loader, 0)
    state = loader.state_dict()
    unbroken = run(loader, 1)
    resumed.load_state_dict(state)
    assert_same(run(resumed, 1), unbroken)


class Numbered(Sharded):
    def __init__(self):
        super().__init__(4)
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def sample(self, index):
        return super().sample(index + 10 * self.epoch)


def numbered(pool, kind):
    """A loader of two batches, and what its loop calls set_epoch on."""
    if kind == "sampler":
        sampler = data.DistributedSampler(range(4), 1, 0)
        return RemoteDataLoader(Augmented(4), 2, sampler=sampler, workers=pool), sampler
    dataset = Numbered() if kind == "stream" else RemoteDataset(pool, Numbered)
    return RemoteDataLoader(dataset, 2, num_workers=1, workers=pool), dataset


@pytest.mark.parametrize("kind", ["sampler", "stream", "handle"])
def test_a_state_from_the_last_step_resumes_in_that_epoch_or_the_next(pool, kind):
    def run(loader, holder, first_epoch, states):
        for epoch in range(first_epoch, EPOCHS):
            holder.set_epoch(epoch)
            for batch in loader:
                states[epoch] = through_a_file(loader.state_dict())
                yield batch
            yield torch.rand(1)  # As a validation would draw.

    states = {}
    unbroken = list(run(*numbered(pool, kind), 0, states))
    for epoch in (0, 1):
        loader, holder = numbered(pool, kind)
        loader.load_state_dict(states[epoch])
        assert_same(list(run(loader, holder, epoch, {})), unbroken[3 * epoch + 2 :])
    loader, holder = numbered(pool, kind)
    loader.load_state_dict(states[0])
    holder.set_epoch(1)
    assert indices_of(loader) == indices_of(unbroken[3:5])


def test_a_loop_that_never_calls_set_epoch_goes_on_with_the_next_epoch(pool):
    loader, _ = numbered(pool, "sampler")
    first, second = ([loader.state_dict() for _ in loader][-1] for _ in range(2))
    loader.load_state_dict(second)
    assert len(list(loader)) == 2
    loader.load_state_dict(first)
    with pytest.warns(RpcLoaderWarning, match="last step of epoch 0.*is the next"):
        assert len(list(loader)) == 2
    assert type(loader.sampler.epoch) is int


def test_seeding_a_finished_epoch_again_warns(pool):
    loader = new_process(pool, "shuffle", 0)
    loader.load_state_dict([loader.state_dict() for _ in loader][-1])
    torch.manual_seed(0)
    with pytest.warns(RpcLoaderWarning, match="seed again"):
        iter(loader)


@pytest.mark.parametrize("kind", ["shuffle", "own state", "stream"])
def test_an_unused_iterator_does_not_use_up_the_state(pool, kind):
    def make(seed):
        if kind != "stream":
            return new_process(pool, kind, seed)
        torch.manual_seed(seed)
        return RemoteDataLoader(Sharded(LENGTH), BATCH, num_workers=1, workers=pool)

    loader, unbroken, states = make(0), [], {}
    for step in train(loader):
        unbroken.append(step)
        states[len(unbroken)] = loader.state_dict()
    resumed = make(1)
    for done in (PER_EPOCH + 2, 2 * PER_EPOCH):
        resumed.load_state_dict(states[done])
        iter(resumed)
        assert_same(list(train(resumed, done // PER_EPOCH)), unbroken[done:])


def test_a_refused_first_read_does_not_use_up_the_state(pool):
    loader = new_process(pool, "distributed", 0)
    list(islice(train(loader), PER_EPOCH + 2))
    loader.load_state_dict(loader.state_dict())
    loader.sampler.set_epoch(2)
    with pytest.raises(ValueError, match="Resume the loop at epoch 1"):
        list(loader)
    loader.sampler.set_epoch(1)
    assert len(list(loader)) == PER_EPOCH - 2


def test_a_copy_of_a_loader_saves_the_start_of_its_next_epoch():
    loader = new_process("inline", "shuffle", 0)
    list(loader)
    state = copy.deepcopy(loader).state_dict()
    assert unpack(state)["epoch"] == 1
    expected, resumed = list(loader), new_process("inline", "shuffle", 1)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected)
