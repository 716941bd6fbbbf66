"""What makes two calls the same, and above all what doesn't."""

import argparse
import collections
import contextlib
import ctypes
import dataclasses
import decimal
import enum
import functools
import io
import itertools
import logging
import os
import re
import shutil
import sys
import textwrap
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import RotatingFileHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from rpcloader import RpcLoaderError
from rpcloader.cache.function import cached
from rpcloader.cache.keys import files
from rpcloader.cache.keys.fingerprint import ArgumentsFingerprint, FunctionFingerprint
from rpcloader.cache.keys.libraries import installed
from rpcloader.cache.stores.memory import CacheCounter


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


Pair = collections.namedtuple("Pair", "a b")


def key_of(*args, **kwargs):
    return ArgumentsFingerprint(args, kwargs).digest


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
    "globals()": "K = X\nf = lambda x: globals()['K']",
    "partial": "import functools\nf = functools.partial(max, X)",
    "builtin method": "f = {1: X}.get",
    "memo": "import functools\nf = functools.cache(lambda x: X)",
    "library's decorator": "import torch\n@torch.no_grad()\ndef f(x): return X",
    "dispatch": "import functools\nf = functools.singledispatch(str)\nf.register(int, lambda x: X)",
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
    import os, numpy as np, torch, types
    K, TABLE, ARRAY, TENSOR = 0, {"a": [0]}, np.zeros(2), torch.zeros(2)
    settings = types.ModuleType("settings"); settings.k = 0
    class C:
        shared = 0
        def __init__(self): self.own = 0
        def __call__(self, x, k=0):
            return (K, TABLE["a"][:], ARRAY.sum(), TENSOR.sum().item(), settings.k, self.shared,
                    self.own, k, helper(), os.getenv("CACHE_TEST"), str(torch.ones(1).dtype))
    def helper(): return 0
    f = C()
"""


@pytest.mark.parametrize(
    "change",
    [
        *("K = 1", "TABLE['a'][0] = 1", "TABLE['a'].append(1)", "ARRAY[0] = 1", "TENSOR[0] = 1"),
        *("settings.k = 1", "C.shared = 1", "f.shared = 1", "f.own = 1", "helper = lambda: 1"),
        *("C.__call__.__defaults__ = (1,)", "helper.__code__ = (lambda: 1).__code__"),
        *("os.environ['CACHE_TEST'] = '1'", "torch.set_default_dtype(torch.float64)"),
        "C.__call__ = lambda self, x: 1",
    ],
)
def test_a_change_between_two_calls_is_seen(cache, change, monkeypatch, request):
    monkeypatch.setenv("CACHE_TEST", "0")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    module = module_from(CHANGEABLE)
    function = cached(module.f)
    before = function(1)
    assert function(1) == before and cache.hits == 1
    exec(change, vars(module))
    assert function(1) == module.f(1) != before


def test_attributes_that_the_code_never_reads_leave_the_key_alone(cache):
    source = """
        import argparse, threading
        from rpcloader.cache.function import cached
        args = argparse.Namespace(size=2, rate=RATE)
        class Data:
            def __init__(self): self.args, self.epoch, self.thread = args, RATE, threading.local()
            @cached
            def load(self, index): return index * self.args.size * args.size
    """
    for rate in "123":
        assert module_from(source.replace("RATE", rate)).Data().load(1) == 4
    assert (cache.hits, cache.misses) == (2, 1)


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n from late_helper import K\n return K",
        "def f():\n import late_helper\n return getattr(late_helper, 'k'.upper())",
        "import importlib\ndef f(): return importlib.import_module('late_helper').K",
    ],
    ids=["import", "getattr", "import_module"],
)
def test_a_module_that_the_function_imports_itself_is_read(cache, source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value in (2, 3):
        (tmp_path / "late_helper.py").write_text(f"import torch\ntorch.rand(1)\nK = {value}")
        state = torch.get_rng_state()
        function = module_from(source).f
        assert cached(function)() == value and torch.equal(torch.get_rng_state(), state)
        del sys.modules["late_helper"]


def test_packages_and_their_switches_are_in_the_key(tmp_path, monkeypatch):
    def key():
        installed.cache_clear()
        return FunctionFingerprint(Image.open).digest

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


def native_read(path):
    """As C code would: Python's audit events don't show it."""
    fd = ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(fd, 100)
    finally:
        os.close(fd)


def rewrite(path, data):
    """With the same size and time, as `cp -p` may leave them."""
    was = os.stat(path)
    while os.stat(path).st_ctime_ns == was.st_ctime_ns:
        path.write_bytes(data)
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def mapped(path):
    array = np.memmap(path, mode="r")[:3]
    return lambda: array.tobytes()


def through_a_cached_helper(path):
    inner = cached(native_read)
    folder = str(path.parent)
    inner(f"{folder}/data")
    return lambda: inner(f"{folder}/data")


def by_index(table):
    return lambda index: native_read(table[index][0])


def in_a_thread(name):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(Path(f"{name}ta").read_bytes).result()


def beside_other_reads(folder):
    return (
        Path(os.devnull).read_bytes()
        + Path(__file__).read_bytes()[:0]
        + native_read(f"{folder}/data")
    )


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
    "in a folder": lambda p: (lambda d: native_read(f"{d}/data"), str(p.parent)),
    "in a folder, beside other reads": lambda p: (beside_other_reads, str(p.parent)),
    "in a partial": lambda p: (functools.partial(native_read, p),),
    "opened by Python": lambda p: (lambda name: Path(f"{name}ta").read_bytes(), str(p)[:-2]),
    "opened in a thread": lambda p: (in_a_thread, str(p)[:-2]),
    "below /dev": lambda p: (lambda name: Path(f"/dev/..{name}ta").read_bytes(), str(p)[:-2]),
    "picked from a long list": lambda p: (by_index([("", 0)] * 999 + [(str(p), 1)]), 999),
    "picked from a long dict": lambda p: (by_index(dict.fromkeys(range(999), (p,))), np.int64(5)),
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


def test_a_file_that_is_read_on_first_use_stands_behind_every_result(cache, tmp_path):
    source = f"""
        import functools
        @functools.cache
        def labels(): return open({str(tmp_path)!r} + "/" + "labels".strip()).read()
        def f(index): return labels()[index]
    """
    (tmp_path / "labels").write_bytes(b"ab")
    assert list(map(cached(module_from(source).f), (0, 1))) == ["a", "b"]
    rewrite(tmp_path / "labels", b"cd")
    assert list(map(cached(module_from(source).f), (1, 0))) == ["d", "c"]


def test_what_is_remembered_of_a_changed_file_is_not_kept(cache, tmp_path):
    source = """
        import functools
        @functools.cache
        def shard(path): return path.read_text()
        def f(path, index): return shard(path)[index]
    """
    (path := tmp_path / "shard").write_bytes(b"ab")
    running = cached(module_from(source).f)
    assert running(path, 0) == "a"
    rewrite(path, b"cd")
    running(path, 1)
    assert cached(module_from(source).f)(path, 1) == "d"


@pytest.mark.parametrize("is_there", [os.path.exists, lambda path: os.access(path, os.R_OK)])
def test_a_file_that_was_missing_is_seen_once_it_is_there(cache, tmp_path, is_there):
    function, stem = cached(lambda stem: is_there(f"{stem}.txt")), tmp_path / "label"
    assert (function(stem), function(stem), cache.hits) == (False, False, 1)
    (tmp_path / "label.txt").touch()
    assert function(stem) and os.stat in os.supports_fd


def test_calls_in_overlapping_threads_rest_on_their_neighbours_files_at_most(cache, tmp_path):
    def read(stem, index):
        os.write(begun, b".")
        os.read(gates[index], 1)
        return Path(f"{stem}{index}").read_bytes()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        pipes = [os.pipe() for _ in range(7)]
        for descriptor in itertools.chain(*pipes):
            stack.callback(os.close, descriptor)
        (has_begun, begun), gates = pipes[-1], [gate for gate, _ in pipes]
        function, calls = cached(read), []
        for index in range(6):  # Each call ends after the next has begun.
            (tmp_path / f"a{index}").write_bytes(b"old")
            calls.append(threads.submit(function, tmp_path / "a", index))
            os.read(has_begun, 1)
            if index:
                os.write(pipes[index - 1][1], b".")
                calls[index - 1].result()
        os.write(pipes[5][1], b"..")
        calls[5].result()
        rewrite(tmp_path / "a0", b"new")
        assert (function(tmp_path / "a", 5), cache.hits) == (b"old", 1)


def test_a_log_that_grows_and_a_folder_that_it_makes_cost_no_hits(cache, tmp_path):
    source = f"""
        import functools, logging, os
        @functools.cache
        def prepare(): os.path.exists("{tmp_path}/made") or os.mkdir("{tmp_path}/made")
        def f(index):
            prepare()
            logging.getLogger("cache test").warning("reading")
            return index
    """
    handler = RotatingFileHandler(tmp_path / "log", maxBytes=1 << 20)
    logging.getLogger("cache test").addHandler(handler)
    try:
        assert list(map(cached(module_from(source).f), (0, 1, 0, 1))) == [0, 1, 0, 1]
    finally:
        logging.getLogger("cache test").removeHandler(handler)
        handler.close()
    assert cache.hits == 2


def test_a_link_can_be_copied_during_a_call(cache, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    function = cached(lambda d: shutil.copy2(f"{d}/link", f"{d}/copy", follow_symlinks=False))
    assert os.readlink(function(tmp_path)) == "nowhere"


@pytest.mark.parametrize(
    "body",
    [
        "return [type(m).__name__ for m in torch.nn.ReLU().modules()]",
        "from late_helper import K; return [getattr(K, '__name__')]",
    ],
)
def test_what_it_cannot_reach_is_no_reason_to_refuse_it(cache, body, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helper.py").write_text("from torch.nn import ReLU as K\nrest = iter([])")
    function = cached(module_from(f"import torch\nrest = iter([])\ndef f(): {body}").f)
    assert (function(), function(), cache.hits) == (["ReLU"], ["ReLU"], 1)
    sys.modules.pop("late_helper", None)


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
    assert cache._memory.total(CacheCounter.ENTRIES) == 0


def test_locks_and_loggers_are_no_obstacle(cache):
    lock, logger = threading.Lock(), logging.getLogger("test")

    @cached
    def load(index):
        with lock:
            logger.debug("loading")
            print(end="", file=sys.stderr)
            return index

    assert (load(1), load(1), cache.hits) == (1, 1, 1)


def test_what_cannot_be_compared_is_refused_by_name(cache):
    settings = {"rows": iter([1, 2])}
    with pytest.raises(RpcLoaderError, match=r"settings\['rows'\] is an iterator"):
        cached(lambda: next(settings["rows"]))()
    with open(__file__) as file, pytest.raises(RpcLoaderError, match="argument 1 is an open file"):
        cached(len)(file)
    with pytest.raises(
        RpcLoaderError, match=r"argument x\[0\] is a _local, which can't be pickled"
    ):
        cached(dict)(x=[threading.local()])
