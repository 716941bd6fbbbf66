"""One call of a cached function, in a process that takes itself for a worker."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import get_worker_info
from torchvision import transforms
from torchvision.datasets.folder import default_loader

from rpcloader import RpcLoaderError, RpcLoaderWarning
from rpcloader.cache import node_cache
from rpcloader.cache.function import cached
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import seed_all


@cached
def double(number):
    """Twice as much."""
    return 2 * number


def test_off_a_node_it_only_calls():
    calls = []
    function = cached(lambda: calls.append(random.random()) or calls)
    assert function() is calls and function() is calls and len(calls) == 2


def test_it_pickles_wherever_the_function_would(tmp_path):
    Image.new("RGB", (2, 3)).save(tmp_path / "a.png")
    assert pickle.loads(pickle.dumps(double)) is double and double.__doc__ == "Twice as much."
    assert pickle.loads(pickle.dumps(cached(default_loader)))(tmp_path / "a.png").size == (2, 3)
    assert copy.deepcopy(cached(transforms.Compose([abs])))(-1) == 1


@pytest.mark.parametrize("bad", [3, classmethod(len), staticmethod(len), lambda: (yield)])
def test_what_is_no_plain_callable_is_refused_at_once(bad):
    with pytest.raises(TypeError, match="cached"):
        cached(bad)


def test_every_caller_gets_a_copy_of_its_own(cache):
    table = {"tensor": torch.zeros(100_000), "array": np.zeros((3, 2)).T, "list": [0]}
    table["image"] = Image.new("L", (2, 2))
    function = cached(lambda: table)
    kept = [function() for _ in range(4)]
    for number, result in enumerate(kept, 1):
        result["tensor"] += number
        result["array"] += number
        result["list"][0] += number
        result["image"].putpixel((0, 0), number)
    for number, result in enumerate([function(), *kept]):
        assert result["tensor"][-1] == result["array"][1, 1] == result["list"][0] == number
        assert result["image"].getpixel((0, 0)) == number
    assert cache.hits == 4 and not table["tensor"].any()


@pytest.mark.parametrize("size", [(0, 0), (3, 5), (900, 700)])
def test_an_rgb_image_is_as_good_as_a_decoded_one(cache, size):
    def make():
        image = Image.frombytes("RGB", size, bytes(range(255)) * 8000)
        image.info["dpi"] = (72, 72)
        return image

    function = cached(make)
    for image in [function(), function(), function()]:
        assert image == make() and image.info == {"dpi": (72, 72)}
        assert image.convert("RGBA") == make().convert("RGBA")
        if all(size):
            assert pickle.loads(pickle.dumps(image)).resize((2, 2)) == make().resize((2, 2))
            image.load()[0, 0] = (9, 9, 9)
            image.putalpha(7)
            assert image.getpixel((0, 0)) == (9, 9, 9, 7)
    assert cache.hits == 2


def test_a_miss_gives_the_very_layout_of_a_hit(cache):
    function = cached(lambda: [torch.arange(24).view(4, 6)[::2, ::3], *torch.ones(2000, 1), None])
    miss, hit = function(), function()
    assert miss[0].stride() == hit[0].stride() and torch.equal(miss[0], hit[0])
    assert cache.hits == 1 and sum(hit[1:-1]) == 2000


def holding(generator, draw):
    return lambda: draw(generator)


def forked_draw():
    with torch.random.fork_rng([]):
        return torch.rand(1)


@pytest.fixture
def worker():
    with torch_internals.as_a_worker(None):
        torch_internals.set_worker_info(0, 1, 7, "train")
        yield


DRAWERS = {
    "torch": lambda: torch.rand(1),
    "numpy": lambda: np.random.rand(),
    "random": lambda: random.random(),
    "reseeded": lambda: torch.manual_seed(5) and 1,
    "transform": lambda: transforms.RandomHorizontalFlip(0)(torch.ones(1, 1)),
    "held Generator": holding(np.random.default_rng(0), lambda g: g.random()),
    "held RandomState": holding(np.random.RandomState(0), lambda g: g.rand()),
    "held Random": holding(random.Random(0), lambda g: g.random()),
    "held by torch": holding(torch.Generator(), lambda g: torch.rand(1, generator=g)),
    "of the system": holding(random.SystemRandom(), lambda g: g.random()),
    "unseeded": lambda: np.random.default_rng().random(),
    "unseeded in a library": lambda: np.random.PCG64().random_raw(),
    "from the batch's seed": lambda: random.Random(torch.initial_seed()).random(),
    "from the worker's seed": lambda: get_worker_info().seed % 1000,
    "under fork_rng": forked_draw,
}


@pytest.mark.parametrize("name", DRAWERS)
def test_a_function_that_draws_is_refused_every_time(cache, worker, name):
    function = cached(DRAWERS[name])
    for seed in range(2):
        seed_all(seed)
        with pytest.raises(RpcLoaderError, match=r"is refused: .*random numbers"):
            function()


def test_a_draw_from_an_argument_or_for_some_inputs_only_is_refused(cache):
    function = cached(lambda rng, noisy: rng.random() if noisy else 0)
    assert [function(np.random.default_rng(seed), False) for seed in (0, 1)] == [0, 0]
    with pytest.raises(RpcLoaderError, match="draws random numbers from a Generator"):
        function(np.random.default_rng(), True)


def test_a_generator_seeded_from_the_arguments_is_pure(cache):
    function = cached(lambda index: np.random.default_rng(index).random())
    assert function(1) == function(1) != function(2) and cache.hits == 1


class Plain:
    def read(self, index):
        return index


class Augmenting(Plain):
    @cached
    def load(self, index):
        return super().read(index)

    def __getitem__(self, index):
        return self.load(index), torch.initial_seed(), get_worker_info().seed, torch.rand(1).item()


def test_the_seed_may_be_read_outside_the_cached_part(cache, worker):
    samples = [seed_all(3) or Augmenting()[1] for _ in range(2)]
    assert samples[0] == samples[1] and samples[0][:3] == (1, 3, 7) and cache.hits == 1


def test_the_workers_dataset_is_in_the_key(cache, worker):
    function = cached(lambda: get_worker_info().dataset)
    assert function() == "train"
    torch_internals.set_worker_info(0, 1, 7, "val")
    assert function() == "val"


def scaled(self, index):
    return self.scale * index


class Borrowing:
    scale, load = 2, cached(scaled)


def test_a_function_from_outside_its_class_becomes_a_method(cache):
    assert [Borrowing().load(3) for _ in range(2)] == [6, 6] and cache.hits == 1


def test_hit_and_miss_leave_the_generators_alone(cache):
    def draws(function):
        seed_all(0)
        return function(1), torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(double) == draws(double) == draws(double.__wrapped__) and cache.hits == 1


def test_a_function_that_changes_its_arguments_is_called_every_time(cache):
    function = cached(lambda sample: sample.update(image=1))
    samples = [{}, {}]
    with pytest.warns(RpcLoaderWarning, match="changes its arguments"):
        list(map(function, samples))
    assert samples == [{"image": 1}] * 2


class Reader:
    """Loads a table on first use, and notes what it read last."""

    def __init__(self):
        self.table = None

    def __call__(self, index):
        self.table = self.table or [0, 10, 20]
        self.last = [index]
        return self.table[index]


def test_what_is_loaded_on_first_use_costs_each_worker_one_miss(cache):
    for order in ([0, 1, 2], [0, 2, 1]):
        function = cached(Reader(), ignore="last")
        assert list(map(function, order)) == [10 * index for index in order]
    assert (cache.hits, cache.misses) == (2, 4)


class Sizing:
    @cached
    def load(self, index):
        self.original_size = 100 + index

    def __getitem__(self, index):
        self.load(index)
        return self.original_size


def test_an_attribute_that_each_call_sets_is_set_every_time_and_is_named(cache):
    dataset = Sizing()
    with pytest.warns(RpcLoaderWarning, match="`self.original_size` is different at every call"):
        assert [dataset[index] for index in (0, 1) * 10] == [100, 101] * 10


def test_a_counter_counts_every_call_once(cache):
    calls = []
    function = cached(lambda: calls.append(1))
    with pytest.warns(RpcLoaderWarning, match=r"ignore=\['calls'\]"):
        for _ in range(20):
            function()
    assert len(calls) == 20


def test_a_function_whose_results_follow_its_state_gives_what_it_gives_uncached(cache):
    last = [0]

    @cached
    def mix(value):
        mixed, last[0] = value + last[0], value
        return mixed

    assert list(map(mix, (1, 2, 2, 2, 1, 2))) == [1, 3, 4, 4, 3, 3] and cache.hits == 1


@pytest.mark.parametrize("options", [{"ignore": [1]}, {"version": object()}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))}= takes"):
        cached(len, **options)


def test_an_exception_is_raised_and_not_kept(cache):
    function = cached(int)
    for _ in range(2):
        with pytest.raises(ValueError, match="invalid literal"):
            function("x")
    with pytest.raises(RpcLoaderError, match="result can't be pickled"):
        cached(lambda: threading.Lock())()
    assert cache.hits == 0


def test_counts_are_taken_once_and_a_bypass_has_none(cache):
    with node_cache.bypassed():
        double(1)
    assert node_cache.take_counts() == (0, 0, 0)
    assert [double(1), double(1), double(1)] == [2, 2, 2]
    hits, misses, size = node_cache.take_counts()
    assert (hits, misses) == (2, 1) and size > 0 and node_cache.take_counts() == (0, 0, 0)
