"""Rank 0's state on every rank, with samplers that keep count of something themselves."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rpcloader import RemoteDataLoader, RpcLoaderWarning
from tests.toys import CountsEpochs, Made, through_a_file
from tests.trainer.remote_loader.drawing import sample

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")


def loader_of(sampler, length=24, make=sample, **options):
    torch.manual_seed(0)
    options |= {"sampler": sampler, "collate_fn": list, "workers": "inline"}
    return RemoteDataLoader(Made(length, make), 2, **options)


def split(rank, kind=DistributedSampler, length=24, world_size=2, **options):
    return kind(range(length), world_size, rank, **options)


def state_after(loader, steps=None):
    list(islice(loader, steps))
    return through_a_file(loader.state_dict())


def resumed(loader, state):
    loader.load_state_dict(state)
    return list(loader)


@pytest.mark.parametrize("change", [{"seed": 2}, {"shuffle": False}], ids=str)
@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler])
@pytest.mark.parametrize("rank", [0, 1])
def test_another_order_is_refused_on_every_rank(rank, kind, change):
    state = state_after(loader_of(split(0, kind)), 3)
    with pytest.raises(ValueError, match="repeated or skipped"):
        resumed(loader_of(split(rank, kind, **change)), state)


class SavesSeed(StatefulDistributedSampler):
    def state_dict(self):
        return super().state_dict() | {"seed": self.seed}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seed = state["seed"]


def test_a_sampler_may_take_its_seed_from_its_own_state():
    state = state_after(loader_of(split(0, SavesSeed, seed=1)), 3)
    whole = list(loader_of(split(0, SavesSeed, seed=1)))
    assert resumed(loader_of(split(0, SavesSeed, seed=2)), state) == whole[3:]


def test_an_unused_seed_may_be_anything():
    state = state_after(loader_of(split(0, shuffle=False, seed=None)), 2)
    assert len(resumed(loader_of(split(1, shuffle=False, seed=7)), state)) == 4


@pytest.mark.parametrize(
    ("saved", "then"),
    [({"length": 20}, {"length": 28}), ({"length": 21, "drop_last": True}, {"length": 21})],
    ids=["more samples", "no drop_last"],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_share_that_grew_between_epochs_comes_whole(rank, saved, then):
    def loader(rank, options):
        return loader_of(split(rank, StatefulDistributedSampler, **options), options["length"])

    batches = resumed(loader(rank, then), state_after(loader(0, saved)))
    assert [each[0] for batch in batches for each in batch] == list(split(rank, **then))


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_sampler_that_counts_its_epochs_goes_on_with_the_next(world_size):
    state = state_after(loader_of(split(0, CountsEpochs)))
    for rank in range(world_size):
        unbroken = loader_of(split(rank, CountsEpochs, world_size=world_size))
        list(unbroken)
        wanted = list(unbroken)
        assert resumed(loader_of(split(rank, CountsEpochs, world_size=world_size)), state) == wanted


@pytest.mark.parametrize("first", [-1, 1])
def test_it_may_count_from_any_number(first):
    def loader():
        sampler = split(0, CountsEpochs)
        sampler.epoch = first
        return loader_of(sampler)

    state = state_after(unbroken := loader())
    wanted = list(unbroken)
    assert resumed(loader(), state) == wanted


class SeedsEachEpoch(DistributedSampler):
    def set_epoch(self, epoch):
        self.epoch, self.seed = epoch, 1000 * epoch


@pytest.mark.parametrize("rank", [0, 1])
def test_set_epoch_may_choose_the_seed(rank):
    saved, unbroken = (loader_of(split(each, SeedsEachEpoch)) for each in (0, rank))
    saved.sampler.set_epoch(2), unbroken.sampler.set_epoch(2)
    state = state_after(saved, 3)
    batches = resumed(loader_of(split(rank, SeedsEachEpoch)), state)
    assert [each[0] for batch in batches for each in batch] == list(unbroken.sampler)[6:]


class SavesNoPlace(DistributedSampler):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def test_a_samplers_state_that_lacks_its_place_is_refused():
    state = state_after(loader_of(split(0, SavesNoPlace)), 2)
    with pytest.raises(ValueError, match="hold its place in the epoch"):
        resumed(loader_of(split(0, SavesNoPlace)), state)


class Remembers(RandomSampler):
    state_dict = load_state_dict = staticmethod(dict)


def test_a_samplers_state_that_another_rank_drops_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    state = state_after(loader_of(Remembers(range(24))))
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(RpcLoaderWarning, match="rank 1 starts its Remembers afresh"):
        loader_of(Remembers(range(24))).load_state_dict(state)


def test_one_rank_needs_no_stateful_sampler_between_epochs():
    state = state_after(loader_of(split(0, StatefulDistributedSampler)))
    assert len(resumed(loader_of(None, shuffle=True), state)) == 12


def test_ranks_agree_when_drop_last_changes_at_a_second_resume():
    state = state_after(loader_of(split(0, length=19, world_size=3), 19), 1)
    second = loader_of(split(0, length=19), 19)
    second.load_state_dict(state)
    state = state_after(second, 1)
    loaders = (loader_of(split(rank, length=19, drop_last=True), 19) for rank in range(2))
    assert [len(resumed(loader, state)) for loader in loaders] == [2, 2]


def test_persistent_workers_keep_their_seed_on_every_rank():
    state = state_after(loader_of(split(0), persistent_workers=True))
    unbroken = loader_of(split(1), persistent_workers=True)
    list(unbroken)
    wanted = list(unbroken), torch.rand(1)
    assert (resumed(loader_of(split(1), persistent_workers=True), state), torch.rand(1)) == wanted


def fails_twice(index):
    if index in (0, 13):
        raise OSError("corrupt")
    return index


def test_one_ranks_skipped_samples_are_not_charged_to_another():
    first, other = (
        loader_of(split(rank, shuffle=False), make=fails_twice, skip_errors=1) for rank in range(2)
    )
    assert len(resumed(other, state_after(first, 1))) == 5
    assert [each.index for each in other.skipped] == [13]
