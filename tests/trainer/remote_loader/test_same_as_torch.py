import collections
import dataclasses
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, default_collate, get_worker_info

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.trainer.epochs.checkpoint_format import unpack
from tests.toys import BULKY, Augmented, Made, Numbers, assert_same, await_file, indices_of

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


def sampling(kind, length, batch_size, drop_last, generator):
    batching = {"batch_size": batch_size, "drop_last": drop_last and batch_size is not None}
    every = range(length)
    if kind == "batch_sampler":
        inner = data.RandomSampler(every, generator=generator)
        return {"batch_sampler": data.BatchSampler(inner, batch_size or 1, drop_last)}
    return (
        batching
        | {
            "in order": lambda: {},
            "shuffle": lambda: {"shuffle": True},
            "replacement": lambda: {"sampler": data.RandomSampler(every, True, 9, generator)},
            "weighted": lambda: {
                "sampler": data.WeightedRandomSampler([1] * length, 7, True, generator)
            },
            "subset": lambda: {"sampler": data.SubsetRandomSampler(every[::2], generator)},
            "distributed": lambda: {"sampler": data.DistributedSampler(every, 2, 1)},
            "list": lambda: {"sampler": [*every][::-1]},
        }[kind]()
    )


KINDS = [
    "in order",
    "shuffle",
    "replacement",
    "weighted",
    "subset",
    "distributed",
    "list",
    "batch_sampler",
]


@settings(max_examples=30)
@given(
    length=st.integers(1, 30),
    kind=st.sampled_from(KINDS),
    batch_size=st.none() | st.integers(1, 7),
    drop_last=st.booleans(),
    own_generator=st.booleans(),
    persistent=st.booleans(),
    has_workers=st.booleans(),
    prefetch_factor=st.none() | st.integers(1, 3),
    width=st.sampled_from([1, BULKY]),
    seed=st.integers(0, 99),
)
def test_the_same_batches_and_the_same_use_of_the_generator(
    pool,
    length,
    kind,
    batch_size,
    drop_last,
    own_generator,
    persistent,
    has_workers,
    prefetch_factor,
    width,
    seed,
):
    def run(kind_of_loader, **options):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        options |= sampling(kind, length, batch_size, drop_last, generator)
        loader = kind_of_loader(
            Numbers(length, width), generator=generator, persistent_workers=persistent, **options
        )
        seen = [len(loader)]
        for epoch in range(3):
            if kind == "distributed":
                loader.sampler.set_epoch(epoch)
            seen += [(batch, torch.rand(1)) for batch in loader]
        return seen, torch.rand(1, generator=generator)

    num_workers = int(persistent or has_workers)
    ours = run(
        RemoteDataLoader, num_workers=num_workers, workers=pool, prefetch_factor=prefetch_factor
    )
    assert_same(ours, run(DataLoader, num_workers=num_workers))


def augmented(workers, epochs=2, seed=0, **options):
    torch.manual_seed(seed)
    loader = RemoteDataLoader(Augmented(24), 3, workers=workers, **options)
    return [batch for _ in range(epochs) for batch in loader]


def test_random_draws_depend_on_the_batch_and_not_on_the_nodes(nodes):
    batches = augmented(nodes)
    assert_same(augmented(nodes[1], worker_init_fn=id), batches)
    drawn = torch.cat([batch[2].flatten() for batch in batches])
    assert len(drawn.unique()) == len(drawn)


@pytest.mark.parametrize("change", ["seed", "persistent epoch"])
def test_random_draws_differ_with(pool, change):
    first = augmented(pool, persistent_workers=True)
    other = augmented(pool, seed=int(change == "seed"), persistent_workers=True)
    assert not (first[0][2] == other[8 if change == "persistent epoch" else 0][2]).any()


def test_anything_that_pickles_arrives_equal(pool):
    def make(index):
        return Box(
            {
                "pair": Pair(index, "é" * index),
                "image": Image.new("RGB", (200, 200), (index, 0, 0)),
                "array": np.full((BULKY, 2), index)[:, 0],
                "half": torch.full((BULKY,), index, dtype=torch.bfloat16),
                "mask": torch.arange(5) > index,
                "scalar": torch.tensor(index),
                "empty": torch.empty(0, 3),
                "sparse": torch.eye(3).to_sparse(),
            }
        )

    for index, got in enumerate(RemoteDataLoader(Made(3, make), None, workers=pool)):
        expected = data.default_convert(make(index))
        assert type(got) is Box and type(got.content["pair"]) is Pair
        for name in ("pair", "image"):
            assert got.content.pop(name) == expected.content.pop(name)
        assert_same(got.content, expected.content)


def test_getitems_and_collate_fn_run_on_the_node(pool):
    class Many(Numbers):
        def __getitems__(self, indices):
            return [index * 10 for index in indices]

    def collate(samples):
        return samples, "NODE_NAME" in os.environ

    with WorkerPool(pool, verify=False) as unchecked:  # The trainer's fork would say False.
        loader = RemoteDataLoader(Many(4), 2, collate_fn=collate, workers=unchecked)
        assert list(loader) == [([0, 10], True), ([20, 30], True)]


def test_keys_need_not_be_integers(pool):
    loader = RemoteDataLoader({"a": 1, ("b", 2): 2}, None, sampler=[("b", 2), "a"], workers=pool)
    assert list(loader) == [2, 1]


def test_samples_of_mixed_dtypes_are_promoted_as_in_torch(pool):
    mixed = Made(4, lambda i: torch.full((BULKY,), i + 0.5).to([torch.int32, torch.float32][i % 2]))
    assert_same(list(RemoteDataLoader(mixed, 2, workers=pool)), list(DataLoader(mixed, 2)))


def test_a_sampler_may_reuse_its_list_and_raises_at_its_position(pool):
    def batches():
        reused = [0]
        for reused[0] in range(3):
            yield reused
        raise LookupError("no more")

    iterator = iter(RemoteDataLoader(Numbers(), batch_sampler=batches(), workers=pool))
    assert indices_of(next(iterator) for _ in range(3)) == [0, 1, 2]
    with pytest.raises(LookupError, match="no more"):
        next(iterator)
    assert not list(iterator)


def test_workers_are_set_up_as_in_torch_and_stay_if_they_are_persistent(node):
    def init(worker_id):
        get_worker_info().dataset.initialised = worker_id
        get_worker_info().dataset.initial_seed = torch.initial_seed()

    def collate(_):
        info = get_worker_info()
        assert info.dataset.initialised == info.id < info.num_workers == 2
        assert (torch.get_num_threads(), info.seed) == (1, info.dataset.initial_seed)
        return os.getpid()

    options = {"num_workers": 2, "persistent_workers": True, "workers": node}
    loader = RemoteDataLoader(Numbers(), collate_fn=collate, worker_init_fn=init, **options)
    assert len({pid for _ in range(3) for pid in loader}) <= 2


def test_a_collate_fn_may_keep_its_batch_for_the_next_one(node):
    kept = []

    def collate(samples):
        kept.append((samples[0][0], default_collate(samples)[1]))
        assert all((batch == index).all() for index, batch in kept)
        return kept[-1]

    loader = RemoteDataLoader(Numbers(20, BULKY), collate_fn=collate, workers=node)
    assert [(i, bool((batch == i).all())) for i, batch in loader] == [(i, True) for i in range(20)]


def test_out_of_order_delivery_does_not_wait_for_a_slow_batch(node, tmp_path):
    def collate(samples):
        if samples[0][0] == 0:
            await_file(tmp_path / "go")
        return default_collate(samples)

    iterator = iter(RemoteDataLoader(Numbers(6), collate_fn=collate, in_order=False, workers=node))
    early = indices_of([next(iterator)])
    (tmp_path / "go").touch()
    assert early != [0] and sorted(early + indices_of(iterator)) == [*range(6)]


@pytest.mark.parametrize(
    ("lookahead", "expected"), [(0, [1, 2, 3]), (5, [6, 7, 8]), (2048, [129, 132, 135])]
)
def test_the_sampler_runs_ahead_by_position_alone(pool, lookahead, expected):
    drawn = []
    sampler = (drawn.append(index) or index for index in range(1000))
    iterator = iter(
        RemoteDataLoader(Numbers(1000), sampler=sampler, workers=pool, lookahead=lookahead)
    )
    assert not drawn
    assert [next(iterator) and len(drawn) for _ in range(3)] == expected


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("order", [list, np.array, torch.tensor])
def test_an_order_that_is_already_a_list_is_drawn_far_ahead(pool, order, batch_size):
    class Listed:
        def __iter__(self):
            return iter(order(range(1000)))

    loader = RemoteDataLoader(Numbers(1000), batch_size, sampler=Listed(), workers=pool)
    next(iter(loader))
    assert unpack(loader.state_dict())["draws"]["drawn"] == 129


def test_a_new_epoch_after_break_sees_no_old_batch_and_two_can_run_at_once(pool):
    loader = RemoteDataLoader(RemoteDataset(pool, Numbers, 30, BULKY), 2, workers=pool)
    for _ in range(3):
        assert indices_of([next(iter(loader))]) == [0, 1]
    pairs = list(zip(loader, loader, strict=True))
    assert indices_of(a for a, _ in pairs) == indices_of(b for _, b in pairs) == [*range(30)]


def test_device_and_device_transform_work_on_the_cpu(pool):
    options = {"device": "cpu", "device_transform": lambda batch: (os.getpid(), batch[1] / 2)}
    [(pid, halves)] = RemoteDataLoader(Numbers(2), 2, workers=pool, **options)
    assert pid == os.getpid() and halves.tolist() == [[0, 0], [0.5, 0.5]]
    nested = Made(1, lambda _: Box({"a": [Pair(torch.ones(1), "text")]}))
    [moved] = RemoteDataLoader(nested, None, workers=pool, device="meta")
    assert moved.content["a"][0].left.is_meta


def test_batches_arrive_on_the_cpu_whatever_the_default_device_is(pool):
    eye = torch.eye(3)
    sample = [eye, eye[:0], eye.to_sparse(), torch.zeros(BULKY)]
    with torch.device("meta"):
        [batch] = RemoteDataLoader([sample], None, workers=pool)
    assert_same(batch, sample)
