"""Hashes whole objects, so that equal ones give an equal digest in any process.

A pickle would not do: its bytes depend on which strings happen to be one object, and it names code
instead of reading it. So this walks the objects itself, and follows the user's functions into the
globals that they name. An installed library's code counts by its name. Nothing is imported.

Too much in a digest costs a cache miss, and too little gives a wrong batch.
"""

import copyreg
import functools
import hashlib
import io
import operator
import os
import pickle
import random
import stat
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Set
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import get_worker_info

from rpcloader.cache.keys import files
from rpcloader.cache.keys.files import FILE_LOOKUPS
from rpcloader.cache.keys.watch import MAX_ITEMS, Watch
from rpcloader.introspection.bytecode import absolute_name, digest_of_code, names_in
from rpcloader.introspection.functions import is_special
from rpcloader.introspection.object_graph import attributes_of, is_a
from rpcloader.introspection.ownership import is_installed_module
from rpcloader.payload.reducers import CACHED_FUNCTION, LOCKS
from rpcloader.payload.variables import MISSING
from rpcloader.torch_compat.generators import GENERATORS
from rpcloader.usercode.library_settings import NOTES_OF_LAST_CALL
from rpcloader.usercode.library_settings.configuration import is_gin_wrapper, reduce_library_object

SCALARS = frozenset([type(None), bool, int, float, complex, type(...), type(NotImplemented)])
_LOCKS = (*LOCKS, threading.Condition)
_MAX_WATCHED_ARRAY_BYTES = 1 << 14
# Each file that a function's own strings name costs a system call on every cache hit.
_MAX_HELD_FILES = 32
# Objects that pickle refuses or misjudges, and the attributes that describe each in full.
_DESCRIBED_BY: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    (staticmethod, classmethod): ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    CACHED_FUNCTION: ("__wrapped__",),
    (types.MemberDescriptorType, types.GetSetDescriptorType): ("__qualname__",),
}
# What code reads from the process without naming a global, by the names that give it away.
_AMBIENT: dict[tuple[str, ...], Any] = {
    **dict.fromkeys([("parse_args",), ("parse_known_args",), ("from_cli",)], lambda: sys.argv),
    ("get_worker_info", "id"): lambda: getattr(get_worker_info(), "id", None),
    ("get_worker_info", "num_workers"): lambda: getattr(get_worker_info(), "num_workers", None),
    ("get_worker_info", "dataset"): lambda: getattr(get_worker_info(), "dataset", None),
}
_LOOKUPS_BY_COMPUTED_NAME = frozenset(["globals", "eval", "exec", "__import__"])


class Unknowable(Exception):
    """An object can't be part of a key. The arguments are its dotted name and what it is."""


class _OnlyBuiltins(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        raise pickle.PicklingError


class Digest:
    """A running hash of objects, and what turned up in them.

    `is_kept` marks a function's digest, which is made once and then watched. Any other digest is
    made for one call, and takes every string that names a file for an input.
    """

    def __init__(self, ignore: Iterable[str] = (), is_kept: bool = False) -> None:
        self.watch = Watch()
        self.files: files.Stamps = {}
        # For each of these files, the dotted name of the object that names it.
        self.file_holders: dict[str, str] = {}
        self.generators: dict[object, str] = {}
        # The user's classes, the user's `functools.cache` functions, and all names in their code.
        self.classes: list[type] = []
        self.memos: list[Any] = []
        self.names: set[str] = set()
        # The installed packages whose functions, classes or modules turned up.
        self.packages: set[str] = set()
        # A function such as `eval`, through which the code may read what it doesn't name.
        self.computed_lookup: str | None = None
        self._ignored: dict[str, set[str]] = defaultdict(set)
        for name in ignore:
            for parent, _, last in (name.rpartition("."), f"self.{name}".rpartition(".")):
                self._ignored[parent].add(last)
        self._is_kept, self._is_in_long_container = is_kept, False
        self._hash = hashlib.blake2s()
        # The objects are kept so that a temporary one's id can't come up again.
        self._seen: dict[int, tuple[int, object]] = {}

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def changed(self) -> str | None:
        """Returns the dotted name of an object that may have changed since it was added."""
        stale = (path for path, stamp in self.files.items() if files.stamp_of(path) != stamp)
        return self.watch.changed() or next(map(self.file_holders.get, stale), None)

    def finish(self) -> None:
        """Frees the list of all objects, which for a dataset can be large."""
        self._seen.clear()

    def say(self, *facts: object) -> None:
        self._hash.update(ascii(facts).encode())

    def add_variable(self, name: str, look: Any) -> None:
        if name not in self._ignored[""]:
            self.say(name)
            self.add(self.watch.value(name, look), name)

    def add_unless_ignored(self, obj: Any, name: str) -> None:
        if name not in self._ignored[""]:
            self.say(name)
            self.add(obj, name)

    def add(self, obj: Any, name: str) -> None:
        """Hashes `obj`. `name` is the dotted name by which `ignore` and messages know it."""
        kind = type(obj)
        if kind is str:
            self.say(obj)
            self._add_path(obj, name)
            if "${hydra:" in obj:
                self.packages.add("hydra")
        elif kind in SCALARS:
            self.say(hex(obj) if kind is int else obj, kind is int)  # A huge int has no repr.
        elif kind is bytes:
            self.say(hashlib.sha256(obj).digest())
            self._add_path(os.fsdecode(obj[:4097]), name)
        elif kind is tuple:
            self._add_container(obj, name)
        elif is_a(obj, PurePath) or kind is os.DirEntry:
            self.add((kind, os.fspath(obj)), name)
        elif is_a(obj, np.generic) and not is_a(obj, np.void):
            self.add((obj.dtype.str, str(obj) if is_a(obj, str) else obj.tobytes()), name)
        elif id(obj) in self._seen:
            self.say("again", self._seen[id(obj)][0])
        else:
            self._seen[id(obj)] = len(self._seen), obj
            self._add_new(obj, name)

    def _add_new(self, obj: Any, name: str) -> None:
        kind = type(obj)
        if obj is sys.modules:
            self.computed_lookup = "sys.modules"
        elif kind in (list, deque, set, frozenset, dict, types.MappingProxyType):
            self._add_container(obj, name)
        elif kind in (np.ndarray, np.memmap, bytearray, memoryview):
            self.say(kind.__name__)
            self._add_array(np.array(obj) if kind is bytearray else np.asanyarray(obj), name)
            if kind is bytearray:  # A view would keep the user from resizing the bytearray.
                self.watch.value(name, lambda: obj[:_MAX_WATCHED_ARRAY_BYTES], operator.eq)
        elif is_a(obj, torch.Tensor):
            self._add_tensor(obj, name)
        elif kind is types.FunctionType:
            self._add_function(obj)
        elif is_a(obj, type):
            self._add_class(obj)
        elif is_a(obj, types.ModuleType):
            self._add_module(obj, name)
        elif is_a(obj, types.BuiltinFunctionType):
            self.say(obj.__module__, obj.__name__)
            if obj.__module__ == "posix" and obj.__name__ in FILE_LOOKUPS:
                self.computed_lookup = f"a {obj.__name__} that is not called as os.{obj.__name__}"
            self.add(None if obj.__module__ else obj.__self__, name)
        elif parts := next((v for k, v in _DESCRIBED_BY.items() if issubclass(kind, k)), None):
            self.say(kind.__name__)
            self.memos += [obj] if kind is CACHED_FUNCTION else []
            for part in parts:
                self.add(getattr(obj, part), name)
        elif is_a(obj, random.SystemRandom) or issubclass(kind, GENERATORS):
            self.say("generator")  # A generator's state doesn't matter, because a draw is refused.
            if not is_a(obj, random.SystemRandom):  # Its draws are counted as entropy requests.
                self.generators[obj] = f"a {kind.__name__} that it holds or is given"
        elif kind in _LOCKS or obj is os.environ or (kind is object and self._is_kept):
            self.say(kind.__name__)
        elif is_a(obj, io.IOBase) and kind is not io.BytesIO:
            if not obj.closed and obj.readable() and obj not in (sys.stdout, sys.stderr):
                raise Unknowable(name, "an open file")
        elif kind is object or (hasattr(kind, "__next__") and kind is not io.BytesIO):
            raise Unknowable(name, "a bare object" if kind is object else "an iterator")
        elif is_a(obj, weakref.ref):
            self.add(obj(), name)
        elif is_a(obj, torch.UntypedStorage | torch.TypedStorage):
            self.add(torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj.untyped()), name)
        else:
            self._add_reduced(obj, name)

    def _add_path(self, text: str, name: str) -> None:
        if self._is_kept and (self._is_in_long_container or len(self.files) >= _MAX_HELD_FILES):
            return
        stamp = None if text in self.files or "\0" in text else files.stamp_of(text)
        # A held folder is left out, as its time changes with each checkpoint that is written there.
        if stamp and (stamp.kind == stat.S_IFREG or not self._is_kept):
            self.files[text], self.file_holders[text] = stamp, name
            self.say(*stamp)

    def _add_container(self, container: Any, name: str) -> None:
        is_mapping, is_long = isinstance(container, Mapping), len(container) > MAX_ITEMS
        self.say(type(container).__name__, len(container))
        if is_mapping and not is_long and all(type(key) is str for key in container):
            self._add_members(container, container, name)
            return
        if type(container) is not tuple:
            self.watch.container(name, container)
        items = sorted(container, key=repr) if isinstance(container, Set) else container
        may_skip_paths = is_long and (self._is_kept or set(map(type, items)) <= SCALARS)
        if may_skip_paths and (self._is_kept or not is_mapping) and self._add_in_bulk(items):
            return
        outer = self.watch, self._is_in_long_container
        if is_long:
            self.watch, self._is_in_long_container = Watch(), True
        for item in list(container.items() if is_mapping else items):
            self.add(item, name)
        self.watch, self._is_in_long_container = outer

    def _add_in_bulk(self, container: Any) -> bool:
        """Hashes plain data at the speed of C. Returns False if the container holds any other."""
        pickler = _OnlyBuiltins(pickled := io.BytesIO(), 4)
        pickler.fast = True  # Without a memo, equal data gives equal bytes.
        try:
            pickler.dump(container)
        except (pickle.PicklingError, ValueError, RecursionError):
            return False
        self.say(hashlib.sha256(pickled.getbuffer()).digest())
        return True

    def _add_members(
        self, members: Any, live: Any, name: str, skip: Set[str] = frozenset()
    ) -> None:
        """Adds attributes or named items. `live` is the dict in which they would change."""
        skip = skip | self._ignored[name]
        if skip:
            self.watch.value(name, lambda: live.keys() - skip, operator.eq)
            for key in live.keys() - skip:
                self.watch.value(f"{name}.{key}", partial(live.get, key))
        else:
            self.watch.items(name, live.keys())
            self.watch.items(name, live.values())
        for key, value in list(members.items()):
            if key not in skip:
                self.say(key)
                self.add(value, f"{name}.{key}")

    def _add_array(self, array: Any, name: str) -> None:
        self.say(str(array.dtype), array.shape, array.flags.f_contiguous)
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if type(whole) is np.memmap and whole.mode == "r" and _is_still_mapped(whole.filename):
            # The file may be far too large to read, so its stamp stands for its contents.
            path, start = str(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data
            self.files[path], self.file_holders[path] = files.stamp_of(path), name
            self.say(path, start, array.strides, self.files[path])
            return
        if array.dtype.hasobject or (array.dtype.kind in "US" and not self._is_kept):
            self.add(array.tolist(), name)
        else:
            self.say(
                hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view("u1").data).digest()
            )
        if self._is_kept and array.nbytes <= _MAX_WATCHED_ARRAY_BYTES:
            self.watch.value(name, array.tobytes, operator.eq)
        elif self._is_kept:
            step = (array.size // 64) | 1
            self.watch.value(name, lambda: array.flat[::step].tobytes(), operator.eq)

    def _add_tensor(self, tensor: torch.Tensor, name: str) -> None:
        self.add(type(tensor), name)
        self._add_attributes_of_tensor(tensor, name)
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            self._add_reduced(tensor, name)
            return
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        self.say(plain.dtype, plain.shape, plain.stride(), plain.device, tensor.requires_grad)
        dense = plain.cpu().resolve_conj().resolve_neg().contiguous()
        self._add_array(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy(), name)
        if not tensor.is_inference():  # `dense` may be a copy, so watch torch's count of changes.
            self.watch.value(name, lambda: tensor._version, operator.eq)

    def _add_attributes_of_tensor(self, tensor: torch.Tensor, name: str) -> None:
        self._add_members(vars(tensor), vars(tensor), name)

    def _add_reduced(self, obj: Any, name: str) -> None:
        """Adds any other object, by the parts that pickle would take from it."""
        kind, live = type(obj), attributes_of(obj)
        self.add(kind, name)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced: Any = reduce_library_object(obj)
            reduced = reduced or (reduce(obj) if reduce else obj.__reduce_ex__(4))
        except Exception as error:
            raise Unknowable(name, f"a {kind.__name__}, which can't be pickled") from error
        if isinstance(reduced, str):
            self.add((getattr(obj, "__module__", None), reduced, live.get("__wrapped__")), name)
            return
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        members, state = (state, None) if type(state) is dict else ({}, state)
        self.add((make, arguments, state, items and list(items), pairs and dict(pairs)), name)
        skip = NOTES_OF_LAST_CALL.get(kind.__module__, frozenset())
        if any(base in self.classes for base in kind.__mro__):
            members = members | live  # The user's `__getstate__` may hide what the code reads.
        elif members:
            skip = skip | (live.keys() - members.keys())
        self._add_members(members, live, name, skip)
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self.watch.value(name, partial(getattr, obj, slot.__name__, None))
        if is_a(obj, dict | list | set):
            self.watch.container(name, obj)

    def _add_function(self, function: types.FunctionType) -> None:
        name, namespace = function.__name__, function.__globals__
        code = self.watch.value(name, partial(getattr, function, "__code__"))
        global_names, names, _, imports = names_in(code)
        self.say("function", digest_of_code(code))
        if is_a_librarys := is_installed_module(namespace):
            self.say(namespace["__name__"], function.__qualname__)
            is_importable = _is_importable_from_a_library(function)
            if is_importable or is_gin_wrapper(function):
                self._note_package(namespace["__name__"])
            if is_importable:
                return
        for attribute in ("__defaults__", "__kwdefaults__"):
            self.add(self.watch.value(name, partial(getattr, function, attribute)), name)
        self._add_members(vars(function), vars(function), name)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # The user's `ignore` is not meant for the variables of a library's decorator.
            self.add_variable(
                f"{name}:{variable}" if is_a_librarys else variable, partial(_in_cell, cell)
            )
        if is_a_librarys:
            return
        self.names |= names
        for lookup in sorted(global_names & _LOOKUPS_BY_COMPUTED_NAME | names & {"import_module"}):
            self.computed_lookup = lookup
        if self.names >= {"scandir", "stat"}:
            self.computed_lookup = "the stat() of an entry of os.scandir"
        for variable in sorted(global_names):
            self.add_variable(variable, partial(namespace.get, variable, MISSING))
        used = [namespace.get(variable) for variable in sorted(global_names)]
        used += map(_in_cell, function.__closure__ or ())
        package = namespace.get("__package__") or "__main__"
        # `import a.b` binds the package a, and `from a.b import c` reads the module a.b.
        bound = {(i.module if i.names else i.module.partition(".")[0], i.level) for i in imports}
        for module in sorted(absolute_name(*each, package) for each in bound):
            # A call that imports one of the user's modules changes this digest, and is not kept.
            self.add_variable(module, partial(_users_module, module))
            used += [sys.modules.get(module)] if module in sys.builtin_module_names else []
            self._note_package(module)
        for value in used:
            self._add_library_variables(value, names, depth=3)
        for needed, look in _AMBIENT.items():
            if names.issuperset(needed):
                self.add_variable(needed[-1], look)

    def _add_library_variables(self, module: Any, names: Set[str], depth: int) -> None:
        """Adds variables that the code names and `_add_module` skips, such as `sys.argv`."""
        if depth and is_a(module, types.ModuleType):
            is_installed = is_installed_module(own := vars(module))
            for name in sorted(n for n in names & own.keys() if is_installed or is_special(n)):
                if type(value := own[name]) in (*SCALARS, str, list) or value is sys.modules:
                    self.add_variable(f"{module.__name__}.{name}", partial(own.get, name))
                elif is_a(value, type):
                    self._note_generators_of(value)
                self._add_library_variables(value, names, depth - 1)

    def _note_package(self, module: str) -> None:
        self.packages.add(module.partition(".")[0])

    def _note_generators_of(self, kind: type) -> None:
        """Notes the generators that are class attributes, as MONAI's random transforms have."""
        for base, name in _generator_attributes(kind):
            generator = vars(base)[name]
            self.generators[generator] = f"the {type(generator).__name__} of {kind.__name__}"

    def _add_class(self, kind: type) -> None:
        self.say("class", kind.__module__, kind.__qualname__, vars(kind).get("_fields"))
        module = sys.modules.get(kind.__module__)
        if "<locals>" not in kind.__qualname__ and module and is_installed_module(vars(module)):
            self._note_generators_of(kind)
            self._note_package(kind.__module__)
            return
        self.classes.append(kind)
        # Reading a class's annotations leaves an empty dict here. A native class has a descriptor.
        annotations = vars(kind).get("__annotations__")
        self.say(*(annotations if type(annotations) is dict else ()))
        # From Python 3.14 on a function makes them. It holds the class's line number, so only its
        # constants, which have the annotated names, go into the key.
        if isinstance(annotate := vars(kind).get("__annotate_func__"), types.FunctionType):
            self.say(*(name for name in annotate.__code__.co_consts if type(name) is str))
        if isinstance(kind, type(msgspec.Struct)):  # A Struct keeps its defaults in native code.
            self.add(getattr(kind, "__struct_defaults__", ()), kind.__name__)
        self.add((type(kind), *kind.__bases__), kind.__name__)
        # Python and pickle keep notes of their own in a class, some of them from first use on.
        own = dict(sorted(vars(kind).items()))
        notes = {n for n, v in own.items() if is_special(n) and not hasattr(type(v), "__get__")}
        notes |= {"_abc_impl", "__slotnames__", "__annotate_func__"}
        self._add_members(own, vars(kind), kind.__name__, notes)

    def _add_module(self, module: types.ModuleType, name: str) -> None:
        own = vars(module)
        self.say("module", own.get("__name__"))
        if is_installed_module(own):
            self._note_package(own["__name__"])
            return
        if not str(path := own.get("__file__") or ".py").endswith(".py"):
            self._add_path(path, name)  # The user's own compiled code counts by its file.
            return
        notes = {key for key in own if is_special(key)} - {"__getattr__"} | {"__warningregistry__"}
        self._add_members(dict(sorted(own.items())), own, name, notes)


def _users_module(name: str) -> object:
    module = sys.modules.get(name)
    return None if is_installed_module(getattr(module, "__dict__", {})) else module


def _in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(maxsize=4096)
def _generator_attributes(kind: type) -> list[tuple[type, str]]:
    members = ((base, name, value) for base in kind.__mro__ for name, value in vars(base).items())
    return [(base, name) for base, name, value in members if issubclass(type(value), GENERATORS)]


def _is_importable_from_a_library(function: types.FunctionType) -> bool:
    """Tells a library's own function from one that its decorator made around the user's code."""
    found: Any = sys.modules.get(function.__module__)
    if found is None or not is_installed_module(vars(found)):
        return False
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return function is getattr(found, "__func__", found)


def _is_still_mapped(path: Any) -> bool:
    """Whether the path still names the file that this process has mapped."""
    deleted = path and os.fsencode(f"{os.path.realpath(path)} (deleted)")
    return bool(path) and deleted not in Path("/proc/self/maps").read_bytes()
