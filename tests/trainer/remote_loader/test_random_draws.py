"""Workers' seeds, and the generators that a dataset holds itself."""

import os
import random
import time
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, get_worker_info

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning, WorkerPool
from rpcloader.torch_compat.seeding import seed_all
from tests.nodes import wait_until
from tests.toys import Made, Numbers, die, draws, first_time, log_line, read_log

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

GENERATORS = {
    "Generator": (np.random.default_rng, lambda g: g.random()),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "RandomState on PCG64": (
        lambda s: np.random.RandomState(np.random.PCG64(s)),
        lambda g: g.randn(),
    ),
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand((), generator=g, dtype=torch.float64).item(),
    ),
}
IN_MODULE = random.Random(0)


class Holder:
    __slots__ = ("parts",)
    on_class = np.random.default_rng(0)


class Everywhere(Numbers):
    """Draws from a generator in each kind of place."""

    def __init__(self, hook=None):
        super().__init__(24, hook=hook)
        self.nested = Holder()
        self.nested.parts = [{name: make(1)} for name, (make, _) in GENERATORS.items()]
        enclosed = random.Random(2)
        self.closure, self.method = lambda: enclosed.random(), random.Random(3).random
        self.partial = partial(np.random.Generator.random, np.random.default_rng(4))

    def __getitem__(self, index):
        super().__getitem__(index)
        held = [GENERATORS[name][1](g) for part in self.nested.parts for name, g in part.items()]
        others = [self.closure(), self.method(), self.partial(), self.from_init.random()]
        return [*held, *others, Holder.on_class.random(), IN_MODULE.random()]


class Collate:
    def __init__(self):
        self.generator = random.Random(5)

    def __call__(self, samples):
        return [*chain(*samples), self.generator.random()]


def make_generator(_):
    get_worker_info().dataset.from_init = np.random.default_rng(get_worker_info().seed)


def everywhere(workers, dataset=None, seed=0):
    torch.manual_seed(seed)
    dataset = Everywhere() if dataset is None else dataset
    options = {"collate_fn": Collate(), "worker_init_fn": make_generator}
    return RemoteDataLoader(dataset, 3, workers=workers, **options)


def two_epochs(loader):
    return [*loader, *loader]


def test_held_generators_never_repeat_and_give_one_stream_on_any_pool(pool, node, tmp_path):
    batches = two_epochs(everywhere(pool))
    drawn = [*chain(*batches, *two_epochs(everywhere(pool, seed=1)))]
    assert len(set(drawn)) == len(drawn)
    assert two_epochs(everywhere(node, RemoteDataset(node, Everywhere))) == batches
    dying = Everywhere(lambda index: index == 10 and first_time(tmp_path / "died") and die())
    assert two_epochs(everywhere(pool, dying)) == batches and (tmp_path / "died").exists()


def test_held_generators_go_on_exactly_after_a_resume(pool):
    whole, loader = two_epochs(everywhere(pool)), everywhere(pool)
    head, state = [next(iter(loader))], loader.state_dict()
    loader = everywhere(pool, seed=9)
    loader.load_state_dict(state)
    assert head + two_epochs(loader) == whole


@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_that_start_alike_stay_in_step(pool, kind):
    make, draw = GENERATORS[kind]
    image, mask, other = make(7), make(7), make(8)
    paired = Made(8, lambda _: (draw(image), draw(mask), draw(other)))
    samples = list(RemoteDataLoader(paired, None, workers=pool))
    assert all(a == b != c for a, b, c in samples) and len({a for a, _, _ in samples}) == 8


def test_each_of_many_datasets_has_its_generator_found(pool):
    parts = [Made(1, partial(lambda g, _: g.random(), random.Random(n))) for n in range(300)]
    loader = RemoteDataLoader(ConcatDataset(parts), sampler=[299] * 8, workers=pool)
    assert len({batch.item() for batch in loader}) == 8


def test_samples_read_from_a_handle_do_not_repeat(pool):
    own = np.random.default_rng(0)
    dataset = RemoteDataset(pool, Made, 1, lambda _: own.random())
    futures = [dataset.fetch(0) for _ in range(16)]
    assert len({future.result() for future in futures}) == 16


def test_workers_seeds_follow_the_base_seed_and_are_all_different(pool, tmp_path, monkeypatch):
    def seeds_of(base_seed, kill=False):
        log = tmp_path / f"{base_seed} {os.environ.get('RANK')} {kill} {time.time()}"

        def init(_):
            info = get_worker_info()
            if info.num_workers > 1:  # The others only probe.
                log_line(log, info.seed, torch.initial_seed())

        def hook(index):
            time.sleep(0.005)
            return (
                kill and get_worker_info().num_workers > 1 and first_time(f"{log} died") and die()
            )

        torch.manual_seed(base_seed)
        loader = RemoteDataLoader(Numbers(40, hook=hook), worker_init_fn=init, workers=pool)
        wait_until(lambda: list(loader) and len(read_log(log)) >= 4 + kill)
        assert all(seed == initial for seed, initial in read_log(log))
        return sorted(seed for seed, _ in read_log(log))

    first = seeds_of(1)
    assert seeds_of(1) == first and len(set(first)) == 4
    assert len(set(seeds_of(1, kill=True))) == 5
    assert not set(first) & set(seeds_of(2))
    monkeypatch.setenv("RANK", "1")
    assert not set(first) & set(seeds_of(1))


@pytest.mark.parametrize("number", [np.int64(2), np.array(2), torch.tensor(2)], ids=repr)
def test_an_epochs_number_may_be_any_librarys_integer(node, number):
    class Shuffling(Numbers):
        def set_epoch(self, _):
            self.drawn = draws().tolist()

    def drawn_after(*epochs):
        dataset = RemoteDataset(node, Shuffling)
        for epoch in epochs:
            dataset.set_epoch(epoch)
        return dataset.drawn

    assert drawn_after(number - 1, number) == drawn_after(2)

    class ByEpoch:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.random.default_rng(int(self.epoch)).permutation(9).tolist())

    def loader():
        return RemoteDataLoader(range(9), sampler=ByEpoch(), workers=node)

    first, second = loader(), loader()
    first.sampler.set_epoch(number)
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(iterator)


class LateGenerator(Numbers):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(0)
        return self.generator.random()


class Queue(Numbers):
    def __init__(self):
        super().__init__(8)
        self.waiting = list(range(100))

    def __getitem__(self, index):
        return self.waiting.pop()


class LazyPermutation(Numbers):
    """Reseeding gives each worker another permutation, where torch's would all have the same."""

    def __init__(self):
        super().__init__()
        self.generator, self.order = np.random.default_rng(0), None

    def __getitem__(self, index):
        self.order = self.generator.permutation(40) if self.order is None else self.order
        return self.order[index]


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (LateGenerator, "in the constructor or in worker_init_fn"),
        (Queue, r"changes dataset\.waiting, so samples may depend on earlier calls"),
        (LazyPermutation, r"changes dataset\.order"),
    ],
)
def test_what_cannot_be_made_repeatable_gets_one_warning(nodes, kind, advice):
    loader = RemoteDataLoader(kind(), 4, workers=nodes)
    with pytest.warns(RpcLoaderWarning, match=f"not repeatable.*{advice}") as caught:
        two_epochs(loader)
    assert len(caught) == 1
    with WorkerPool(nodes, verify=False) as pool:
        assert len(list(RemoteDataLoader(kind(), 4, workers=pool))) == len(loader)


class Split(Numbers):
    def __init__(self):
        super().__init__(8)
        self.drawn = draws().tolist()

    def __getitem__(self, index):
        return self.drawn


@pytest.mark.parametrize("seed", [1, 2])
def test_a_constructor_draws_as_it_would_in_the_trainer_on_every_node(pool, seed):
    seed_all(seed)
    expected = Split().drawn, draws().tolist()
    seed_all(seed)
    handle = RemoteDataset(pool, Split)
    assert (handle.drawn, draws().tolist()) == expected
    assert all(sample == expected[0] for sample in RemoteDataLoader(handle, None))
