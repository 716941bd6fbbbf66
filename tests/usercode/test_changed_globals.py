"""Each way of changing a module, before a dataset is sent and after, against a local dataset."""

import functools
import importlib
import os
import pickle
import sys

import numpy as np
import pytest

from rpcloader import (
    DatasetMismatchError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderError,
    WorkerPool,
)
from tests.scripts import write_files
from tests.toys import Made

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")

SOURCE = """
    import argparse, functools, types, math as backend, os, threading
    import numpy as np

    LOCK, PAD = threading.Lock(), object()
    AUGMENT, SIZE, REPLACED = None, 1, [1]
    ARGS = argparse.Namespace(size=1)
    HELD, TABLE, WEIGHTS = {"size": 1}, {"pad": PAD}, np.zeros(300_000)
    GUARDED = types.SimpleNamespace(lock=LOCK, sizes=[1, 1], names={"a", "b"}, mean=np.ones(3))
    __private = {"size": 1}

    class Small:
        size = 1

    class Large:
        size = 2

    CHOSEN = Small

    def plain():
        return "plain"

    def other():
        return "other"

    def times(factor):
        def scaled():
            with LOCK:
                return factor * SIZE
        return scaled

    scaled = times(1)

    def private():
        return __private["size"]

    @functools.wraps(other)
    def misnamed():
        return "misnamed"

    def default(options=HELD, *, pad=PAD):
        return options["size"], pad is PAD

    def machine(name=os.environ.get("NODE_NAME")):
        return name

    class Base:
        inherited = 1

    class Reader(Base):
        def __init__(self):
            self.held, self.args, self.pad, self.old = HELD, ARGS, PAD, REPLACED

        @staticmethod
        def transform():
            return "transform"

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return (
                AUGMENT and AUGMENT(), plain(), scaled(), private(), default(), misnamed(),
                CHOSEN.size, self.transform(), self.inherited, backend.__name__,
                self.held["size"], self.args.size, self.pad is PAD, TABLE["pad"] is PAD,
                float(WEIGHTS[0]), getattr(Small, "late", None), self.old[0], REPLACED[0],
            )
"""

# The name "__main__" makes its functions those of a script.
SCRIPT = """
    import cmath, functools

    def patch(owner, name):
        @functools.wraps(original := getattr(owner, name))
        def patched(*args):
            return "patched", original(*args)
        setattr(owner, name, patched)
"""

CHANGES = [
    "m.AUGMENT = m.other",
    "m.AUGMENT = lambda: 'from the script'",
    "m.plain, m.other = m.other, m.plain",
    "m.plain, m.other = m.other, m.plain",
    "patch(m, 'plain')",
    "m.CHOSEN = m.Large",
    "m.Reader.transform = staticmethod(m.other)",
    "m.scaled = m.times(3)",
    "m.SIZE = 5",
    "m.backend = cmath",
    "m.Reader.inherited = 2",
    "del m.Reader.inherited",
    "m.Small.late = 1",
    "vars(m)['__private']['size'] = 2",
    "m.HELD['size'] = 2",
    "m.REPLACED = [2]",
    "m.ARGS.size = 2",
    "m.TABLE['more'] = 1",
    "m.WEIGHTS = m.WEIGHTS + 4; m.WEIGHTS = m.WEIGHTS / 2",
    "m.WEIGHTS = m.WEIGHTS + 4; m.WEIGHTS = m.WEIGHTS / 2",
    "m.WEIGHTS[0] = 9",
    "patch(m.Reader, '__getitem__')",
]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The globals of a script that has imported the module as `m`."""
    write_files(tmp_path, {"changing.py": SOURCE, "script.py": SCRIPT})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    main = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    main.m = importlib.import_module("changing")
    exec((tmp_path / "script.py").read_text(), vars(main))
    yield vars(main)
    del sys.modules["changing"]


def loader_of(dataset, node, **options):
    return RemoteDataLoader(dataset, None, collate_fn=tuple, workers=node, **options)


@pytest.mark.parametrize("as_handle", [False, True])
def test_every_change_arrives_with_the_next_epoch(node, script, as_handle):
    local = script["m"].Reader()
    loader = loader_of(RemoteDataset(node, script["m"].Reader) if as_handle else local, node)
    for change in ["pass", *CHANGES]:
        exec(change, script)
        assert list(loader) == [local[0]], change


def test_changes_made_beforehand_arrive_and_are_not_sent_again(node, script):
    for change in CHANGES:
        exec(change, script)
    handle = RemoteDataset(node, script["m"].Reader)
    assert list(loader_of(pickle.loads(pickle.dumps(handle)), node)) == [script["m"].Reader()[0]]
    loader = RemoteDataLoader(handle, collate_fn=lambda _: os.getppid())
    assert list(loader) == list(loader)


def test_a_patch_can_be_undone_and_a_scripts_helper_redefined(node, script):
    exec("def helper(): return m.plain()\ndef sample(_): return [helper()]", script)
    exec("original, m.plain = m.plain, m.other", script)
    loader = loader_of(RemoteDataset(node, Made, 1, script["sample"]), node)
    assert list(loader) == [("other",)]
    exec("m.plain = original", script)
    assert list(loader) == [("plain",)]
    exec("def helper(): return SHIFT\nSHIFT = 1", script)
    assert list(loader) == [(1,)]
    script["SHIFT"] = 2
    assert list(loader) == [(2,)]


def test_a_closure_that_is_sent_sees_what_a_worker_does_to_its_module(node, script):
    exec("m.scaled = m.times(3)\ndef start(_): m.SIZE = 7", script)
    [sample] = loader_of(script["m"].Reader(), node, worker_init_fn=script["start"])
    assert sample[2] == 21


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ("sizes[1] = 2", r"sizes\[1\]"),
        ("names.add('c')", "names"),
        ("mean[2] = 0", "mean"),
        ("added = None", "added"),
    ],
)
def test_settings_that_cannot_be_pickled_are_served_only_while_unchanged(
    node, script, change, part
):
    exec("def sample(_): return m.GUARDED.sizes", script)
    loader = loader_of(Made(1, script["sample"]), node)
    assert list(loader) == [(1, 1)]
    exec(f"m.GUARDED.{change}", script)
    with pytest.raises(DatasetMismatchError, match=rf"changing\.GUARDED\.{part} differs.*per_node"):
        list(loader)
    with WorkerPool(node, per_node="changing.GUARDED", verify=False) as pool:
        assert list(loader_of(loader.dataset, pool)) == [(1, 1)]


def test_a_default_argument_from_the_machine_is_the_trainers_too(node, script):
    exec("def sample(_): return m.machine()", script)
    assert RemoteDataset(node, Made, 1, script["sample"])[0] is None


def test_a_scripts_caches_travel(node, script):
    exec("@functools.cache\ndef total(n): return n and n + total(n - 1)", script)

    class Cached(Made):
        @functools.cached_property
        def offset(self):
            return 100

        def __getitem__(self, index):
            return self.offset + self.make(index)

    assert RemoteDataset(node, Cached, 5, script["total"])[4] == 110


def test_an_open_text_file_is_refused_rather_than_copied(node, tmp_path):
    (tmp_path / "rows").write_text("é\nsecond\n", "utf8")
    with (
        open(tmp_path / "rows", encoding="utf8") as rows,
        pytest.raises(pickle.PicklingError, match=r"rows .* it is an open file"),
    ):
        list(RemoteDataLoader(Made(1, lambda _: rows.seek(3) and rows.readline()), workers=node))


def test_a_large_mapped_file_is_mapped_again_and_checked(node, tmp_path):
    def mapped(name, rows):
        np.lib.format.open_memmap(tmp_path / name, "w+", np.uint8, (rows, 1 << 20))[-1, -1] = 7
        return np.load(tmp_path / name, mmap_mode="r")

    def sample_of(array):
        made = RemoteDataset(node, Made, 1, lambda _: (array[-1, -1], array.filename, type(array)))
        return made[0]

    value, filename, kind = sample_of(mapped("small.npy", 1))
    assert (value, filename, kind) == (7, None, np.memmap)
    large = mapped("large.npy", 65)
    assert sample_of(large)[:2] == (7, str(tmp_path / "large.npy"))
    np.lib.format.open_memmap(tmp_path / "zeros.npy", "w+", np.uint8, large.shape)
    (tmp_path / "zeros.npy").replace(tmp_path / "large.npy")
    with pytest.raises(RpcLoaderError, match=r"large\.npy on the node is not what the trainer"):
        sample_of(large)
