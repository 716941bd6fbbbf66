"""Workers' seeds, and the generators that a dataset holds itself."""

import random
import time
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning, WorkerPool
from rpcloader.torch_compat.seeding import seed_all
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
IN_MODULE = random.Random(6)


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
    return RemoteDataLoader(dataset, 3, shuffle=True, workers=workers, **options)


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


def test_workers_start_with_the_seeds_that_torchs_would_have(pool, tmp_path):
    def starts(kind, **options):
        log = tmp_path / kind.__name__

        def init(worker):
            log_line(log, worker, get_worker_info().seed, torch.initial_seed(), *draws().tolist())

        torch.manual_seed(1)
        dataset = Numbers(40, hook=lambda _: time.sleep(0.005))
        list(kind(dataset, num_workers=2, worker_init_fn=init, **options))
        return set(map(tuple, read_log(log)))

    with WorkerPool(pool, verify=False) as unprobed:
        assert starts(RemoteDataLoader, workers=unprobed, seeding="batch") == starts(DataLoader)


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


@pytest.mark.parametrize("kind", [LateGenerator, Queue, LazyPermutation])
def test_a_dataset_that_depends_on_its_worker_gets_torchs_batches_or_one_warning(nodes, kind):
    def passes(kind_of_loader, **options):
        return [b.tolist() for b in two_epochs(kind_of_loader(kind(), 4, num_workers=2, **options))]

    assert passes(RemoteDataLoader, workers=nodes) == passes(DataLoader)
    with pytest.warns(RpcLoaderWarning, match='not repeatable.*leave seeding at "auto"') as caught:
        passes(RemoteDataLoader, workers=nodes, seeding="batch")
    assert len(caught) == 1
    with WorkerPool(nodes, verify=False) as pool:
        assert passes(RemoteDataLoader, workers=pool, seeding="batch")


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
