"""A mid-epoch state on another world size or batch size. Each rank's loader runs in its turn."""

from itertools import chain, islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.trainer.epochs.checkpoint_format import unpack
from rpcloader.trainer.epochs.dealing import Deal
from tests.stored.redeal_samples import LOADERS, STEPS
from tests.toys import CountsEpochs, Made, Sharded, through_a_file
from tests.trainer.remote_loader.drawing import listed, sample

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

LENGTH, EPOCH = 47, 3
DATASET = Made(LENGTH, sample)


def distributed(kind=data.DistributedSampler, **options):
    options = {"seed": 5} | options
    return lambda world_size, rank: kind(DATASET, world_size, rank, **options)


SPLIT = distributed()


@pytest.fixture(scope="module")
def pool(node):
    """One node and no probes, since each of the many loaders costs a set of processes."""
    with WorkerPool(node, verify=False) as pool:
        pool.submit(int).result()
        yield pool


@pytest.fixture
def job(pool):
    def run(world_size, batch_size, state=None, steps=None, sampler=SPLIT, epochs=1, **options):
        """Each rank's batches, and the state that rank 0 has after them."""
        batches, states = [], []
        options = {"seeding": "sample"} | options
        options["collate_fn"] = list if batch_size else listed
        for rank in range(world_size):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANK", str(rank))
                patch.setenv("WORLD_SIZE", str(world_size))
                torch.manual_seed(0)
                own = sampler(world_size, rank)
                loader = RemoteDataLoader(DATASET, batch_size, sampler=own, workers=pool, **options)
                loader.load_state_dict(state or {})
                batches.append([])
                for epoch in range(EPOCH, EPOCH + epochs):
                    if hasattr(own, "set_epoch"):
                        own.set_epoch(epoch)
                    batches[-1] += islice(loader, steps)
                states.append(through_a_file(loader.state_dict()))
        return batches, states[0]

    return run


def in_turn(ranks):
    """The ranks' samples in the epoch's order. They must have made the same steps."""
    assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    return [*chain(*zip(*(chain(*batches) for batches in ranks), strict=True))]


def indices(samples):
    return [each[0] for each in samples]


@settings(max_examples=60)
@given(*(st.integers(1, n) for n in (30, 7, 5)), st.booleans(), st.booleans(), st.booleans())
def test_a_whole_deal_is_what_torch_gives(length, replicas, size, shuffle, cut, drop_last):
    for rank in range(replicas):
        sampler = data.DistributedSampler(range(length), replicas, rank, shuffle, 9, cut)
        deal = Deal(length, 9 if shuffle else None, rank, replicas, size, cut, drop_last)
        assert list(deal) == list(data.BatchSampler(sampler, size, drop_last))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 2), (2, 2)], {}),
        ([(2, 4), (2, 3)], {"lookahead": 0}),
        ([(1, None), (3, 5)], {"sampler": distributed(shuffle=False)}),
        ([(3, 2), (2, 3), (2, 3), (1, None), (4, 1)], {}),
        ([(2, 1), (3, 2), (1, 9)], {"sampler": distributed(StatefulDistributedSampler)}),
    ],
    ids=["fewer ranks", "smaller batches", "unbatched", "many times", "stateful"],
)
def test_each_sample_comes_once_with_the_draws_that_it_would_have_had(job, shapes, options):
    whole, seen, state = in_turn(job(1, 16, **options)[0]), [], None
    for shape in shapes[:-1]:
        batches, state = job(*shape, state, steps=2, **options)
        seen += in_turn(batches)
    seen += in_turn(job(*shapes[-1], state, **options)[0])
    assert seen[:LENGTH] == whole
    padding = indices(seen[LENGTH:])
    assert padding == indices(whole[: len(padding)]) and len(padding) < shapes[-1][0]


def test_batch_seeds_do_not_repeat_and_the_next_epoch_is_an_ordinary_one(job):
    head, state = job(3, 2, steps=2, seeding="batch")
    rest, _ = job(2, 4, state, epochs=2, seeding="batch")
    seen = in_turn(head) + in_turn(rest)
    assert sorted(indices(seen[:LENGTH])) == [*range(LENGTH)]
    assert len({each[1:] for each in seen}) == len(seen)
    unbroken, _ = job(2, 4, epochs=2, seeding="batch")
    assert [batches[5:] for batches in rest] == [batches[6:] for batches in unbroken]


@pytest.mark.parametrize(
    ("cut", "drop_last", "steps", "count"),
    [(True, False, 2, 46), (False, True, 2, 44), (True, True, 3, 42), (False, True, 7, 42)],
)
def test_drop_last_applies_to_what_is_left(job, cut, drop_last, steps, count):
    options = {"sampler": distributed(drop_last=cut), "drop_last": drop_last}
    head, state = job(3, 2, steps=steps, **options)
    rest, after = job(2, 4, state, **options)
    assert in_turn(head) + in_turn(rest) == in_turn(job(1, 16)[0])[:count]
    assert unpack(after)["epoch"] == 1 and unpack(after)["draws"] is None


ALONE = {
    "in order": lambda: None,
    "shuffle": lambda: data.RandomSampler(DATASET),
    "generator": lambda: data.RandomSampler(DATASET, generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("alone", ALONE)
def test_a_single_rank_needs_no_distributed_sampler(job, alone):
    def sampler(world_size, rank):
        return SPLIT(world_size, rank) if world_size > 1 else ALONE[alone]()

    seen, state = [], None
    for shape in [(1, 4, 2), (1, 3, 1), (2, 2, 3), (1, 9, None)]:
        batches, state = job(*shape[:2], state, shape[2], sampler)
        seen += in_turn(batches)
    assert seen == in_turn(job(1, 16, sampler=sampler)[0])


def test_ranks_that_share_a_model_get_the_same_samples(job):
    def in_pairs(world_size, rank):
        return SPLIT(world_size // 2, rank // 2)

    head, state = job(4, 3, steps=2, sampler=in_pairs)
    pairs, _ = job(6, 6, state, sampler=in_pairs)
    apart, _ = job(4, 6, state)
    assert in_turn(pairs[::2]) == in_turn(pairs[1::2])
    for rest in (pairs[::2], apart):
        assert sorted(indices(in_turn(head[::2]) + in_turn(rest))[:LENGTH]) == [*range(LENGTH)]
    seen = in_turn(head[::2]) + in_turn(pairs[::2])
    assert len({each[1:] for each in seen}) == len(seen)


class Reversed(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class OtherStride(StatefulDistributedSampler):
    """Its order is torch's in epoch 0 alone."""

    def __iter__(self):
        twin = StatefulDistributedSampler(DATASET, self.num_replicas, self.rank, seed=self.seed)
        twin.set_epoch(1000 * self.epoch)
        return iter(twin)


def weighted(*_):
    return data.WeightedRandomSampler([1] * LENGTH, LENGTH)


def with_replacement(*_):
    return data.RandomSampler(DATASET, replacement=True)


@pytest.mark.parametrize(
    ("world_size", "saved", "then", "reason"),
    [
        (1, {"sampler": weighted}, {}, "comes from a WeightedRandomSampler"),
        (2, {"sampler": distributed(Reversed)}, {}, "a Reversed has an order of its own"),
        (2, {"sampler": distributed(OtherStride)}, {}, "has an order of its own"),
        (2, {"sampler": distributed(CountsEpochs)}, {}, "counts its own epochs"),
        (1, {"sampler": with_replacement}, {"sampler": SPLIT}, "saved run.*each sample once"),
        (1, {"sampler": lambda *_: None}, {}, "no DistributedSampler splits.* 3 ranks"),
        (2, {}, {"sampler": distributed(seed=6)}, "seed was 5, and here it is 6"),
        (2, {"in_order": False}, {"in_order": True}, "out of order"),
    ],
)
def test_what_cannot_be_dealt_out_again_is_refused(job, world_size, saved, then, reason):
    _, state = job(world_size, 2, steps=1, **saved)
    with pytest.raises(ValueError, match=rf"world size \(from {world_size} to 3\).*{reason}"):
        job(3, 2, state, **saved | then)


def test_so_are_streams_and_a_batch_samplers_own_batches(pool):
    class Buckets(data.BatchSampler):
        pass

    for make, reason in [
        (lambda n: {"dataset": Sharded(), "batch_size": n, "num_workers": 1}, "iterable dataset"),
        (lambda n: {"dataset": DATASET, "batch_sampler": Buckets(range(9), n, False)}, "Buckets"),
    ]:
        loader = RemoteDataLoader(**make(2), workers=pool)
        next(iter(loader))
        with pytest.raises(ValueError, match=rf"batch_size \(from 2 to 3\).*{reason}"):
            RemoteDataLoader(**make(3)).load_state_dict(loader.state_dict())


def test_another_ranks_unordered_state_is_refused_even_without_gaps(job):
    _, state = job(2, 12, steps=1, in_order=False, lookahead=0)
    with pytest.raises(ValueError, match="out of order"):
        job(2, 12, state, in_order=False)


def stored(release):
    return torch.load(Path(__file__).parents[3] / f"stored/samples/{release}/redeal.pt")


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_version_1_is_dealt_out_again(job, name):
    saved = stored("a05e4bf")[name]
    assert saved["state"]["version"] == 1
    world_size, kind, resumes_on = LOADERS[name]
    sampler = distributed(kind or data.DistributedSampler) if resumes_on > 1 else lambda *_: None
    rest = indices(in_turn(job(resumes_on, 5, saved["state"], sampler=sampler)[0]))
    done = world_size * STEPS * 2
    assert rest[: LENGTH - done] == saved["order"][done:LENGTH]


def test_a_state_of_version_1_with_another_seed_is_refused(job):
    with pytest.raises(ValueError, match="another seed"):
        job(2, 2, stored("a05e4bf")["3 to 2"]["state"], sampler=distributed(seed=6))


@pytest.mark.parametrize("world_size", [2, 1])
def test_a_stored_state_that_was_dealt_out_again_resumes(job, world_size):
    saved = stored("state-v2")
    assert in_turn(job(world_size, 3, saved["state"])[0])[: len(saved["rest"])] == saved["rest"]
