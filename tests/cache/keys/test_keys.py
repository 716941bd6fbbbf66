"""What makes two calls the same, and above all what doesn't."""

import argparse
import collections
import dataclasses
import decimal
import enum
import glob
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import textwrap
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from rpcloader import RpcLoaderWarning
from rpcloader.cache.call import _Function
from rpcloader.cache.function import cached
from rpcloader.cache.keys import files
from rpcloader.cache.keys.libraries import installed
from rpcloader.cache.stores.memory import CacheCounter
from tests.cache.files import native_read, rewrite


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


Pair = collections.namedtuple("Pair", "a b")


def key_of(*args, **kwargs):
    return _Function(dict, (), None).digest_of_arguments(args, kwargs).digest


def unlike_values():
    grid = np.arange(6).reshape(2, 3)
    return [
        *(None, 0, False, 0.0, -0.0, 0j, 1, True, 1.0, "1", b"1", bytearray(b"1"), 10**5000),
        *((), [], {}, set(), frozenset(), "", b"", (1, 2), [1, 2], Pair(1, 2), ((1,), 2), {1, 2}),
        *(("a", "b"), ("ab",), {"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: 1}, {"1": 1}),
        *(collections.OrderedDict(a=1), collections.OrderedDict(a=2), collections.deque([1, 2])),
        *(range(3), range(4), slice(1, 2), slice(1, 3), Path("a"), "a", Path("b")),
        *(np.int32(1), np.int64(1), np.float32(1), np.str_("a"), np.dtype("f4"), np.dtype("f8")),
        *(grid, grid.T, grid.reshape(3, 2), grid.astype("u8"), grid[:, ::2], grid + 1, np.array(1)),
        *(
            np.array(["a"]),
            np.array([None]),
            np.ma.array([1], mask=[0]),
            np.ma.array([1], mask=[1]),
        ),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.array([1], "M8[s]")),
        *(torch.tensor(1), torch.tensor([1]), torch.tensor(1.0), torch.ones(2).bfloat16()),
        *(torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), torch.empty(0)),
        *(torch.float32, torch.float16, torch.device("cpu"), torch.Size([1, 2])),
        *(Image.new("L", (2, 2)), Image.new("L", (2, 2), 1), Image.new("L", (1, 4))),
        *(Record(1), Record(2), Colour.RED, Colour.BLUE, decimal.Decimal(1), re.compile("a")),
        *(argparse.Namespace(a=1), argparse.Namespace(a=2), io.BytesIO(b"1"), io.BytesIO(b"2")),
        *([*range(1000)], [*range(999), 0], [*range(999), 999.0], int, float, np.sin, np.cos),
        *(lambda: 1, lambda: 2, torch.add, torch.sub, "a".join, "b".join, str.upper, str.lower),
    ]


def test_unlike_arguments_have_unlike_keys_and_like_ones_the_same():
    keys = list(map(key_of, unlike_values()))
    assert [place for place, key in enumerate(keys) if keys.count(key) > 1] == []
    assert keys == list(map(key_of, unlike_values()))
    assert len({key_of(1, 2), key_of((1, 2)), key_of(1, b=2), key_of(1, c=2), key_of(1)}) == 5


NESTED = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a'(,", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("a(", max_size=1), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(NESTED, NESTED)
def test_keys_are_equal_exactly_if_the_data_is(one, other):
    assert (key_of(one) == key_of(other)) == (repr(one) == repr(other))


def module_from(source, name="users"):
    module = types.ModuleType(name)
    exec(compile(textwrap.dedent(source), f"/{name}.py", "exec"), vars(module))
    return module


# In each, `f(1)` depends on what stands in the place of X.
PROGRAMS = {
    "constant": "f = lambda x: x + X",
    "default": "def f(x, k=X): return x + k",
    "keyword default": "def f(x, *, k=X): return x + k",
    "global": "K = X\nf = lambda x: x + K",
    "global in a comprehension": "K = X\nf = lambda x: [x + K for _ in 'a']",
    "closure": "f = (lambda k: lambda x: x + k)(X)",
    "helper": "K = X\ndef g(x): return x + K\ndef f(x): return g(x)",
    "recursion": "def g(x): return f(x - 1) if x else X\ndef f(x): return g(x)",
    "table": "T = {'a': [lambda: X]}\nf = lambda x: T['a'][0]()",
    "long table": "T = [('a', X)] * 1000\nf = lambda x: T[x]",
    "long table of objects": "from pathlib import Path\nT = [Path('X')] * 999\nf = lambda x: T[x]",
    "array": "import numpy\nT = numpy.full(99999, X)\nf = lambda x: int(T[x])",
    "function attribute": "def f(x): return f.k\nf.k = X",
    "module": "import types\nm = types.ModuleType('m'); m.k = X\nf = lambda x: getattr(m, 'k')",
    "partial": "import functools\nf = functools.partial(max, X)",
    "builtin method": "f = {1: X}.get",
    "memo": "import functools\nf = functools.cache(lambda x: X)",
    "library's decorator": "import torch\n@torch.no_grad()\ndef f(x): return X",
    "dispatch": "import functools\nf = functools.singledispatch(str)\nf.register(int, lambda x: X)"
    "\nf(1)",
    "class attribute": "class C:\n k = X\n def m(self, x): return self.k\nf = C().m",
    "base's method": "class B:\n def n(s): return X\nclass C(B):\n def m(s, x): return s.n()\n"
    "f = C(); f.other = 1; f = f.m",
    "super": "class B:\n def m(s, x): return s.k\nclass C(B):\n def m(s, x): return super().m(x)\n"
    "c = C(); c.k = X; f = c.m",
    "property": "class C:\n p = property(lambda s: s.k)\n def __call__(s, x): return s.p\n"
    "f = C(); f.k = X",
    "getattr": "class C:\n def __call__(s, x): return getattr(s, 'k')\nf = C(); f.k = X",
    "__getattr__": "class C:\n def __getattr__(s, n):\n  if n == 'k': return s.d\n"
    "  raise AttributeError(n)\nc = C(); c.d = X\nf = lambda x: c.k",
    "__dict__": "class C:\n def __call__(s, x): return s.__dict__['k']\nf = C(); f.k = X",
    "__class__": "class C:\n k = X\n def __call__(s, x): return s.__class__.k\nf = C(); f.a = 0",
    "self passed on": "g = lambda o: o.k\nclass C:\n def __call__(s, x): return g(s)\n"
    "f = C(); f.k = X",
    "self in a lambda": "class C:\n def __call__(s, x): return (lambda: s.k)()\nf = C(); f.k = X",
    "either object": "import argparse\na, b = (argparse.Namespace(k=k) for k in (X, 0))\n"
    "f = lambda x: (a if x else b).k",
    "class method": "class C:\n k = X\n @classmethod\n def m(cls, x): return cls.k\nf = C.m",
    "static method": "class C:\n n = staticmethod(lambda: X)\n def m(s, x): return s.n()\n"
    "f = C(); f.a = 0; f = f.m",
    "constructor": "class C:\n def __init__(s): s.k = X\nf = lambda x: C().k",
    "slots": "class C:\n __slots__ = 'k',\n def __call__(s, x): return s.k\nf = C(); f.k = X",
    "hidden from pickle": "class C:\n def __getstate__(s): return {}\n"
    " def __call__(s, x): return getattr(s, 'k')\nf = C(); f.k = X",
    "weights": "import torch\nm = torch.nn.Linear(1, 1); m.weight.data[:] = X; m.bias.data[:] = 0\n"
    "f = lambda x: m(torch.ones(1)).item()",
    "compose": "from torchvision import transforms as T\nf = T.Compose([T.Lambda(lambda x: X)])",
    "memo as a special method": "import functools\nclass C:\n @functools.cache\n"
    " def __getitem__(s, x): return X\nc = C()\nf = lambda x: c[x]",
    "metaclass": "class M(type):\n k = X\nclass C(metaclass=M): pass\nf = lambda x: C.k",
    "module's special name": "import types\nm = types.ModuleType('m'); m.__file__ = '/X/m.py'\n"
    "f = lambda x: m.__file__",
    "annotation": "class C:\n kX: int\nf = lambda x: list(C.__annotations__)",
    "annotations that are no dict": "class C:\n __annotations__ = property()\n k = X\n"
    "f = lambda x: C.k",
    "struct": "import msgspec\nclass C(msgspec.Struct):\n k: int = X\nf = lambda x: C().k",
    "sentinel": "A, B = object(), object()\nK = (A, B)[X - 2]\nf = lambda x: K is A",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_whatever_a_function_reads_is_in_its_key(cache, name):
    def run(value, padding=""):
        module = module_from(padding + PROGRAMS[name].replace("X", str(value)))
        assert cached(module.f)(1) == module.f(1)

    run(2)
    run(3)
    assert (cache.hits, cache.misses) == (0, 2)
    run(2, "# Moved down.\n\n")
    assert cache.hits == 1


CHANGEABLE = """
    import os, sys, numpy as np, torch, types
    LONG, LARGE, LARGE_TENSOR = [*range(999)], np.zeros(9999), torch.zeros(9999)
    K, TABLE, ARRAY, TENSOR = 0, {"a": [0]}, np.zeros(2), torch.zeros(2)
    settings = types.ModuleType("settings"); settings.k = 0
    class C:
        shared = 0
        def __init__(self): self.own = 0
        def __call__(self, x, k=0):
            return (K, TABLE["a"][:], ARRAY.sum(), TENSOR.sum().item(), settings.k, self.shared,
                    LONG[0], LARGE.sum(), LARGE_TENSOR.sum().item(), sys.argv[-1],
                    self.own, k, helper(), os.getenv("CACHE_TEST"), str(torch.ones(1).dtype))
    def helper(): return 0
    f = C()
"""


@pytest.mark.parametrize(
    "change",
    [
        *("K = 1", "TABLE['a'][0] = 1", "TABLE['a'].append(1)", "ARRAY[0] = 1", "TENSOR[0] = 1"),
        *("settings.k = 1", "C.shared = 1", "f.shared = 1", "f.own = 1", "helper = lambda: 1"),
        *("LONG.reverse()", "LARGE[:] = 1", "LARGE_TENSOR[7] = 1", "sys.argv.append('--x')"),
        *("C.__call__.__defaults__ = (1,)", "helper.__code__ = (lambda: 1).__code__"),
        *("os.environ['CACHE_TEST'] = '1'", "torch.set_default_dtype(torch.float64)"),
        "C.__call__ = lambda self, x: 1",
    ],
)
def test_a_change_between_two_calls_is_seen(cache, change, monkeypatch, request):
    monkeypatch.setenv("CACHE_TEST", "0")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    module = module_from(CHANGEABLE)
    function = cached(module.f)
    before = function(1)
    assert function(1) == before and cache.hits == 1
    exec(change, vars(module))
    assert function(1) == module.f(1) != before


SWEEP = """
    import argparse, threading
    from rpcloader import cached
    args = argparse.Namespace(size=SIZE, rate=RATE)
    class Data:
        def __init__(self): self.args, self.epoch, self.thread = args, args.rate, threading.local()
        @cached(ignore=["args.rate", "epoch", "self.thread", "label"])
        def load(self, index, label): return index * self.args.size * args.size
"""


def test_ignored_arguments_attributes_and_globals_stay_out_of_the_key(cache):
    for rate, size in ("12", "22", "32", "33"):
        data = module_from(SWEEP.replace("RATE", rate).replace("SIZE", size)).Data()
        assert data.load(1, rate) == int(size) ** 2
    assert (cache.hits, cache.misses) == (2, 2)


def test_an_ignored_name_does_not_hide_its_namesake_in_another_object(cache):
    source = """
        import argparse
        class Data:
            def __init__(self, size): self.size, self.crop = 0, argparse.Namespace(size=size)
            def __call__(self): return self.crop.size
    """
    assert [cached(module_from(source).Data(size), ignore="size")() for size in (1, 2)] == [1, 2]


def test_a_parser_in_the_function_puts_the_command_line_in_the_key(cache, monkeypatch):
    def rest():
        return argparse.ArgumentParser().parse_known_args()[1]

    for word in "aab":
        monkeypatch.setattr(sys, "argv", ["train.py", word])
        assert cached(rest)() == [word]
    assert cache.hits == 1


@pytest.mark.parametrize(
    "body",
    ["from late_helper import K; return K", "import late_helper as m; return getattr(m, 'K')"],
)
def test_a_module_that_the_function_imports_itself_is_read(cache, body, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value in (2, 30):
        (tmp_path / "late_helper.py").write_text(f"import torch\ntorch.rand(1)\nK = {value}")
        function = module_from(f"def f(): {body}").f
        _Function(function, (), None).digest()
        assert "late_helper" not in sys.modules
        assert [cached(function)() for _ in range(3)] == [value] * 3
        del sys.modules["late_helper"]
    assert cache.hits == 2


def test_packages_and_their_switches_are_in_the_key(tmp_path, monkeypatch):
    def key():
        installed.cache_clear()
        return _Function(Image.open, (), None).digest().digest

    (tmp_path / "site-packages/codec-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    keys = [key(), key()]
    (tmp_path / "site-packages/codec-1.0.dist-info").rename(
        tmp_path / "site-packages/c-2.dist-info"
    )
    keys.append(key())
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    keys.append(key())
    installed.cache_clear()
    assert keys[0] == keys[1] and len(set(keys)) == 3


def mapped(path):
    array = np.memmap(path, mode="r")[:3]
    return lambda: array.tobytes()


def through_a_cached_helper(path):
    inner = cached(Path.read_bytes)
    folder = path.parent
    inner(folder / "data")
    return lambda: inner(folder / "data")


def in_a_thread(name):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(Path(f"{name}ta").read_bytes).result()


READERS = {
    "str": lambda p: (native_read, str(p)),
    "bytes": lambda p: (native_read, bytes(p)),
    "Path": lambda p: (native_read, p),
    "NumPy's str": lambda p: (lambda a: native_read(a[0]), np.array([str(p)])),
    "DirEntry": lambda p: (native_read, *os.scandir(p.parent)),
    "as MONAI has it": lambda p: (lambda d: native_read(d["image"][0]), {"image": [str(p)]}),
    "in a long list": lambda p: (lambda frames: native_read(frames[-1]), [""] * 999 + [str(p)]),
    "in an object": lambda p: (lambda r: native_read(r.value), Record(p)),
    "relative": lambda p: (native_read, p.name),
    "opened by Python": lambda p: (lambda name: Path(f"{name}ta").read_bytes(), str(p)[:-2]),
    "unbuffered": lambda p: (lambda name: open(f"{name}ta", "rb", 0).read(), str(p)[:-2]),  # noqa: SIM115
    "opened in a thread": lambda p: (in_a_thread, str(p)[:-2]),
    "below /dev": lambda p: (lambda name: Path(f"/dev/..{name}ta").read_bytes(), str(p)[:-2]),
    "through a descriptor": lambda p: (
        lambda name: np.fromfile(f"{name}ta", "u1").tobytes(),
        str(p)[:-2],
    ),
    "mapped": lambda p: (mapped(p),),
    "through a cached helper": lambda p: (through_a_cached_helper(p),),
}


@pytest.mark.parametrize("name", READERS)
def test_a_changed_file_is_read_again(cache, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "data"
    path.write_bytes(b"old")
    reader, *args = READERS[name](path)
    function = cached(reader)
    assert function(*args) == b"old"
    misses = cache.misses
    assert function(*args) == b"old" and cache.misses == misses
    rewrite(path, b"new")
    assert function(*args) == b"new"
    misses = cache.misses
    assert function(*args) == b"new" and cache.misses == misses


LOOKUPS = {
    "stat": os.path.exists,
    "lstat": os.path.lexists,
    "access": lambda path: os.access(path, os.R_OK),
    "pathlib": lambda path: Path(path).exists(),
    "glob": lambda path: bool(glob.glob(path)),
    "glob with a star": lambda path: bool(glob.glob(path + "*")),
}


@pytest.mark.parametrize("is_there", LOOKUPS.values(), ids=LOOKUPS)
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_a_file_is_seen_to_come_and_go(cache, tmp_path, is_there, make):
    function, stem = cached(lambda stem: is_there(f"{stem}.txt")), tmp_path / "label"
    assert (function(stem), function(stem), cache.hits) == (False, False, 1)
    make(tmp_path / "label.txt")
    assert function(stem) and os.stat in os.supports_fd
    (tmp_path / "label.txt").rename(tmp_path / "other")
    assert not function(stem)


def test_calls_in_overlapping_threads_are_each_kept(cache, tmp_path):
    paths = [tmp_path / name for name in "abcd"]
    for path in paths:
        path.write_bytes(path.name.encode() * 1000)
    barrier = threading.Barrier(len(paths), timeout=60)

    @cached(ignore="barrier")
    def read(path):
        if not hasattr(barrier, "is_passed"):
            barrier.wait()
        data = path.read_bytes()
        if not hasattr(barrier, "is_passed"):
            barrier.wait()
        return data

    with ThreadPoolExecutor(len(paths)) as threads:
        first = list(threads.map(read, paths))
    barrier.is_passed = True
    assert list(map(read, paths)) == first and cache.hits == len(paths)


def test_a_growing_file_that_the_object_names_is_reported_by_its_attribute(cache, tmp_path):
    data = module_from("class Data:\n def load(self): return 1").Data()
    data.log = tmp_path / "log"
    with pytest.warns(RpcLoaderWarning, match="`self.log` is different at every call"):
        for size in range(10):
            data.log.write_text("." * size)
            assert cached(data.load)() == 1


def test_temporary_files_cost_no_hits(cache):
    @cached
    def through_a_file(text):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "copy").write_text(text)
            return Path(folder, "copy").read_text()

    assert [through_a_file("a") for _ in range(3)] == ["a"] * 3 and cache.hits == 2


def test_a_link_can_be_copied_during_a_call(cache, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    function = cached(lambda d: shutil.copy2(f"{d}/link", f"{d}/copy", follow_symlinks=False))
    assert os.readlink(function(tmp_path)) == "nowhere"


def test_a_python_file_may_be_data(cache, tmp_path):
    function = cached(lambda stem: Path(f"{stem}.py").read_bytes())
    (tmp_path / "a.py").write_bytes(b"old")
    function(tmp_path / "a")
    rewrite(tmp_path / "a.py", b"new")
    assert function(tmp_path / "a") == b"new"


def test_a_variable_that_a_library_reads_stands_behind_the_result(cache, monkeypatch):
    for value in "aab":
        monkeypatch.setenv("CACHE_TEST", value)
        assert cached(os.path.expandvars)("$CACHE_TEST") == value
    assert cache.hits == 1


def test_a_link_that_leads_elsewhere_is_another_file(cache, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    for name in "ab":
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(name)
        assert cached(native_read)(tmp_path / "link") == name.encode()


def test_no_result_is_kept_of_a_file_that_is_still_changing(cache, tmp_path, monkeypatch):
    path = tmp_path / "data"
    path.write_bytes(b"old")

    def read_while_written(path):
        rewrite(path, b"new")
        return 1

    cached(read_while_written)(path)
    monkeypatch.setattr(files, "_TICK_NS", 600 * 10**9)
    cached(native_read)(path)
    assert cache.memory.total(CacheCounter.ENTRIES) == 0


def test_locks_and_loggers_are_no_obstacle(cache):
    lock, logger = threading.Lock(), logging.getLogger("test")

    @cached
    def load(index):
        with lock:
            logger.debug("loading")
            print(end="", file=sys.stderr)
            return index

    assert (load(1), load(1), cache.hits) == (1, 1, 1)


def test_what_cannot_be_compared_is_named_and_the_function_is_simply_called(cache):
    settings = {"rows": iter([1, 2])}
    function = cached(lambda: next(settings["rows"]))
    with pytest.warns(RpcLoaderWarning, match=r"`settings.rows` is an iterator.*ignore="):
        assert [function(), function()] == [1, 2]
    with open(__file__) as file, pytest.warns(RpcLoaderWarning, match="`file` is an open file"):
        assert cached(lambda file: file.read(1))(file) == '"'
    with pytest.warns(RpcLoaderWarning, match="`x` is a _local, which can't be pickled"):
        cached(dict)(x=[threading.local()])
    assert cache.hits == 0
