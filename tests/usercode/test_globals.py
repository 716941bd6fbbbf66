"""What the trainer has done to its modules and classes holds on the nodes, as after a fork."""

import importlib
import os
import pickle
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from rpcloader import RemoteDataLoader, RemoteDataset, RemoteModule, RpcLoaderError, WorkerPool
from tests.scripts import write_files
from tests.toys import Made

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

PROJECT = {
    "lab/__init__.py": "",
    "lab/config.py": """
        import argparse, os, threading, types

        parser = argparse.ArgumentParser()
        parser.add_argument("--size", type=int, required=True)
        ARGS = parser.parse_args()
        SCALE, UNUSED = 1, None
        OPTIONS = types.SimpleNamespace(flip=False)
        REGISTRY, VOCABULARY, LOCK = {}, {}, threading.Lock()
        MACHINE = os.environ.get("NODE_NAME", "trainer")
        FOLDER = f"/scratch/{MACHINE}"
    """,
    "lab/plugin.py": """
        from lab.config import REGISTRY

        class Negate:
            sign = -1

        REGISTRY["negate"] = Negate
    """,
    "lab/placed.py": """
        from . import config
        from .config import *
        from .config import FOLDER as ROOT

        def look(_):
            return [config.FOLDER, FOLDER, ROOT, MACHINE]
    """,
    "lab/special.py": """
        import sys, types

        class WithProperties(types.ModuleType):
            offset = 0

            @property
            def level(self):
                return _level

        sys.modules[__name__].__class__ = WithProperties
        _level = 1
    """,
    "lab/reader.py": """
        from lab import special

        def read(_):
            return special.level, special.offset
    """,
    "lab/sets.py": """
        import functools
        from os import environ
        from random import random
        from numpy.random import rand

        import torch
        from lab import config
        from lab.config import LOCK, OPTIONS, REGISTRY

        NOTHING = object()

        @functools.cache
        def signs():
            return [kind.sign for kind in REGISTRY.values()]

        def scale(given=NOTHING):
            with LOCK:
                return config.SCALE if given is NOTHING else "another sentinel"

        class One:
            def __len__(self):
                return 1

        class Settings(One):
            offset = 0

            def __getitem__(self, index):
                return scale(), self.offset, OPTIONS.flip, signs(), config.ARGS.size

        class Words(One):
            def __init__(self):
                config.VOCABULARY["built"] = 1

            def __getitem__(self, index):
                from lab.config import VOCABULARY
                return len(VOCABULARY), scale()

        class Drawn(One):
            def __getitem__(self, index):
                return random(), rand(), environ["NODE_NAME"]

        class Layer(torch.nn.Module):
            def forward(self, x):
                return x * scale()
    """,
}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    write_files(tmp_path, PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "argv", ["train.py", "--size=7"])
    importlib.import_module("lab.sets")
    yield sys.modules["lab"]
    for name in [name for name in sys.modules if name.split(".")[0] == "lab"]:
        del sys.modules[name]


def sample_of(loader):
    [sample] = loader
    return sample


@pytest.mark.parametrize("as_handle", [False, True])
def test_changes_to_modules_and_classes_arrive_with_the_next_epoch(node, lab, as_handle):
    lab.config.SCALE, lab.config.UNUSED = 10, lambda: sys.exit("this is never needed")
    dataset = RemoteDataset(node, lab.sets.Settings) if as_handle else lab.sets.Settings()
    loader = RemoteDataLoader(dataset, None, workers=node)
    assert sample_of(loader) == [10, 0, False, [], 7]
    lab.config.SCALE, lab.sets.Settings.offset, lab.config.OPTIONS.flip = 1, 5, True
    importlib.import_module("lab.plugin").Negate.sign = -2
    assert sample_of(loader) == [1, 5, True, [-2], 7]


def test_a_module_that_has_a_class_of_its_own_has_the_trainers_values(node, lab):
    reader = importlib.import_module("lab.reader")
    lab.special._level, lab.special.WithProperties.offset = 2, 3
    assert sample_of(RemoteDataLoader(Made(1, reader.read), None, workers=node)) == [2, 3]


def test_a_function_that_travels_by_value_may_not_name_such_a_module(node, lab):
    special = importlib.import_module("lab.special")
    with pytest.raises(TypeError, match="cannot pickle 'WithProperties'"):
        list(RemoteDataLoader(Made(1, lambda _: special.level), workers=node))


def test_a_function_may_mention_such_modules_of_torchs(node):
    def sample(_):
        return torch.backends.cudnn.enabled, torch.ops.aten.neg(torch.ones(()))

    assert sample_of(RemoteDataLoader(Made(1, sample), None, workers=node)) == [True, -1]


def test_so_may_the_setup_and_the_classes_of_a_handle_that_is_pickled(node):
    class Flags:
        def __getitem__(self, _):
            return torch.backends.cudnn.deterministic

    def setup():
        torch.backends.cudnn.deterministic = True

    with WorkerPool(node, setup=setup) as pool:
        pickled = pickle.dumps(RemoteDataset(pool, Flags))
    with pickle.loads(pickled) as copy:
        assert copy[0] is True


def test_only_a_variable_that_the_dataset_uses_makes_it_start_anew(node, lab):
    pool = WorkerPool(node, verify=False)  # The trainer's fork has another parent.
    loader = RemoteDataLoader(lab.sets.Settings(), collate_fn=lambda _: os.getppid(), workers=pool)
    template = sample_of(loader)
    lab.config.UNUSED = "changed"
    assert sample_of(loader) == template


def test_a_large_variable_is_sent_and_its_growth_noticed(node, lab):
    lab.config.VOCABULARY.update(dict.fromkeys(map(str, range(200_000))))
    loader = RemoteDataLoader(lab.sets.Words(), None, workers=node)
    assert sample_of(loader)[0] == 200_001
    lab.config.VOCABULARY["more"] = 1
    assert sample_of(loader)[0] == 200_002
    with WorkerPool(node, max_message_bytes=3 << 20) as pool:
        loader = RemoteDataLoader(lab.sets.Words(), None, workers=pool)
        with pytest.raises(RpcLoaderError, match=r"VOCABULARY can't be sent.*max_message_bytes"):
            sample_of(loader)


def test_what_a_constructor_did_to_a_variable_outlasts_other_changes(node, lab):
    loader = RemoteDataLoader(RemoteDataset(node, lab.sets.Words), None)
    lab.config.SCALE = 3
    assert sample_of(loader) == [1, 3] and not lab.config.VOCABULARY


def test_per_node_keeps_a_nodes_own_global_under_each_name_that_imports_give_it(node, lab):
    look = importlib.import_module("lab.placed").look
    assert sample_of(RemoteDataLoader([0], collate_fn=look, workers=node)) == [
        *["/scratch/trainer"] * 3,
        "trainer",
    ]
    with WorkerPool(node, per_node=["lab.config.FOLDER"], verify=False) as pool:
        loader = RemoteDataLoader([0], collate_fn=look, workers=pool)
        assert sample_of(loader) == [*["/scratch/a"] * 3, "trainer"]
        lab.config.FOLDER = "/elsewhere"
        assert sample_of(loader)[0] == "/scratch/a"


def test_what_was_imported_from_a_library_is_the_nodes_own(node, lab):
    from random import random as draw

    def drawn(seed):
        torch.manual_seed(seed)
        dataset, collate = lab.sets.Drawn(), lambda sample: (draw(), *sample)
        return sample_of(RemoteDataLoader(dataset, None, collate_fn=collate, workers=node))

    # A copy of a generator would give the same for both seeds.
    first, second = drawn(0), drawn(1)
    assert len({*first[:3], *second[:3]}) == 6 and first[3] == "a"


def test_calls_and_modules_get_the_variables_too(node, lab):
    lab.config.SCALE = 4
    with WorkerPool(node) as pool, RemoteModule(pool, lab.sets.Layer) as layer:
        assert pool.submit(lab.sets.scale).result() == layer(torch.ones(1)).item() == 4


SHIFT = 0


def test_all_code_sent_by_value_shares_its_globals_and_classes(node, monkeypatch):
    class Labelled:
        names = ()

        def __init__(self):
            Labelled.names = ("cat", "dog")

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return SHIFT, len(self.names)

    def shift(_):
        global SHIFT
        SHIFT += 50

    loader = RemoteDataLoader(
        RemoteDataset(node, Labelled),
        None,
        collate_fn=lambda sample: (*sample, len(Labelled.names)),
        worker_init_fn=shift,
    )
    assert sample_of(loader) == (50, 2, 2)
    loader.worker_init_fn, loader.collate_fn = None, tuple
    monkeypatch.setitem(globals(), "SHIFT", 1)
    Labelled.names = ("bird",)
    assert sample_of(loader) == (1, 1)


def test_an_override_that_equals_its_bases_value_stays_an_override(node):
    class Base:
        size = 8

    class Fixed(Base):
        size = 8

    loader = RemoteDataLoader(
        [0],
        collate_fn=lambda _: [Base.size, Fixed.size],
        worker_init_fn=lambda _: setattr(Base, "size", 32),
        workers=node,
    )
    assert sample_of(loader) == [32, 8]


def test_the_default_dtype_is_the_trainers(node):
    torch.set_default_dtype(torch.float64)
    try:
        batch = sample_of(RemoteDataLoader(Made(1, lambda _: torch.ones(1)), workers=node))
    finally:
        torch.set_default_dtype(torch.float32)
    assert batch.dtype is torch.float64


def test_torch_distributed_tells_the_rank_but_joins_no_collective(node, request):
    def make():
        return Made(2, lambda i: dist.all_reduce(torch.ones(1)) if i else dist.get_rank())

    def wait():
        dist.barrier()
        dist.barrier(async_op=True).wait()
        return [0]

    assert not RemoteDataset(node, lambda: [dist.is_initialized()])[0]
    dist.group.WORLD = dist.ProcessGroup(2, 3)
    request.addfinalizer(lambda: setattr(dist.group, "WORLD", None))
    ds = RemoteDataset(node, make)
    assert ds[0] == 2
    with pytest.raises(RuntimeError, match="can join no collective"):
        ds[1]
    with pytest.raises(RpcLoaderError, match=r"barrier\(\) can't wait.*in the trainer"):
        RemoteDataset(node, wait)
    dist.group.WORLD = dist.ProcessGroup(0, 1)
    assert len(RemoteDataset(node, wait)) == 1


def test_the_trainers_filters_decide_on_a_librarys_warnings(node):
    def deprecated(_):
        warnings.warn_explicit("old", DeprecationWarning, torch.__file__, 1, "torch")

    def caught_with(**quiet):
        with warnings.catch_warnings(record=True) as caught, WorkerPool(node) as pool:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", **quiet)
            RemoteDataset(pool, Made, 1, deprecated)[0]
        return [str(warning.message) for warning in caught]

    assert (caught_with(module="numpy"), caught_with(module="torch$")) == (["old"], [])
