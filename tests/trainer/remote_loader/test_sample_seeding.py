"""With seeding="sample", draws follow a sample's place in the epoch's order and nothing else."""

from functools import partial
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from rpcloader import RemoteDataLoader
from tests.toys import Made, Sharded, assert_same, through_a_file
from tests.trainer.remote_loader.drawing import dying_once, failing_on, listed, sample

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

LENGTH = 24


def loader_on(workers, batch_size=1, make=sample, seed=0, seeding="sample", **options):
    torch.manual_seed(seed)
    options |= {"collate_fn": list if batch_size else listed, "seeding": seeding}
    return RemoteDataLoader(Made(LENGTH, make), batch_size, workers=workers, **options)


def samples_of(*loaders):
    return sorted(chain.from_iterable(chain(*loaders)))


def become_rank(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


@pytest.fixture(scope="module")
def expected(pool):
    return samples_of(loader_on(pool, 4))


def test_draws_differ_by_sample_epoch_and_base_seed(pool):
    loader = loader_on(pool, 4, persistent_workers=True)
    samples = samples_of(loader, loader) + samples_of(loader_on(pool, 4, seed=1))
    assert len({draw for each in samples for draw in each[1:]}) == 3 * 3 * LENGTH


@pytest.mark.parametrize("options", [{"batch_size": 5}, {"batch_size": None}, {"in_order": False}])
def test_batches_and_pool_make_no_difference(node, expected, options):
    assert samples_of(loader_on(node, **options)) == expected


def test_a_dying_worker_makes_no_difference(pool, expected, tmp_path):
    make = partial(dying_once, tmp_path / "died")
    assert samples_of(loader_on(pool, 3, make)) == expected and (tmp_path / "died").exists()


def test_the_world_size_makes_no_difference(pool):
    def job(world_size, batch_size):
        samplers = [DistributedSampler(range(LENGTH), world_size, r) for r in range(world_size)]
        return sorted(
            chain(*(samples_of(loader_on(pool, batch_size, sampler=s)) for s in samplers))
        )

    assert job(1, 7) == job(3, 2)


@pytest.mark.libraries
@pytest.mark.parametrize("split_batches", [False, True])
def test_accelerates_shards_draw_as_one_rank_does(pool, expected, monkeypatch, split_batches):
    from accelerate.data_loader import BatchSamplerShard

    samples = []
    for rank in range(3):
        become_rank(monkeypatch, rank, 3)
        batches = BatchSampler(range(LENGTH), 9, drop_last=False)
        shard = BatchSamplerShard(batches, 3, rank, split_batches, even_batches=False)
        samples += samples_of(loader_on(pool, batch_sampler=shard))
    assert sorted(samples) == expected


def test_ranks_with_unrelated_samplers_share_draws_only_for_one_sample_at_one_place(
    pool, monkeypatch
):
    samples = []
    for rank, options in enumerate(
        [
            {"batch_size": 5, "shuffle": True},
            {"batch_sampler": Uneven()},
            {"batch_size": 2, "sampler": DistributedSampler(range(LENGTH), 1, 0)},
        ]
    ):
        become_rank(monkeypatch, rank, 3)
        samples += samples_of(loader_on(pool, **options))
    # Two samples happen to stand at the same place in two ranks' orders.
    assert len({each[1:] for each in samples}) == len(set(samples)) == 3 * LENGTH - 2


class Uneven:
    start = 0

    def __iter__(self):
        while (first := self.start) < LENGTH:
            self.start = min(LENGTH, first + 1 + first % 5)
            yield list(range(first, self.start))
        self.start = 0


class StatefulUneven(Uneven):
    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


@pytest.mark.parametrize("lookahead", [0, None])
@pytest.mark.parametrize("kind", [Uneven, StatefulUneven])
def test_uneven_batches_keep_their_places_through_resumes(pool, expected, kind, lookahead):
    state, batches = {}, []
    for seed, steps in enumerate([2, 3, None]):
        loader = loader_on(pool, seed=seed, batch_sampler=kind(), lookahead=lookahead)
        loader.load_state_dict(state)
        batches += islice(loader, steps)
        state = through_a_file(loader.state_dict())
    assert samples_of(batches) == expected


def test_a_sample_is_tried_with_its_own_draws_and_the_others_keep_theirs(pool, expected):
    unlucky = {expected[4], expected[6], expected[21]}
    loader = loader_on(pool, 4, partial(failing_on, unlucky), skip_errors=3)
    assert samples_of(loader) == sorted(set(expected) - unlucky)


@pytest.mark.parametrize(("saved", "then"), [("batch", "sample"), ("sample", "batch")])
def test_a_resumed_epoch_keeps_its_seeding_and_the_next_has_the_new_one(pool, saved, then):
    old = loader_on(pool, 4, seeding=saved)
    iterator = iter(old)
    next(iterator)
    state, rest = old.state_dict(), list(iterator)
    new = loader_on(pool, 4, seeding=then)
    second_epoch = [list(new), list(new)][1]
    new.load_state_dict(state)
    assert [list(new), list(new)] == [rest, second_epoch]


def test_streams_are_unaffected(pool):
    def stream(seeding):
        torch.manual_seed(0)
        return list(RemoteDataLoader(Sharded(8), 2, num_workers=2, workers=pool, seeding=seeding))

    assert_same(stream("sample"), stream("batch"))
