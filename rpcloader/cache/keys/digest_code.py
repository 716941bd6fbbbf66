"""Digests code, and all that it reads.

The user's code is followed into the globals, enclosed variables and modules that it reads. Where it
only takes attributes from an object, as in `self.size` or `args.size`, only those count, so that
another learning rate or augmentation leaves the key as it is. Wherever that can't be told for sure,
all of the object counts. Too much in a key costs a miss, and too little gives a wrong batch.
"""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from rpcloader.cache.keys import bytecode, libraries
from rpcloader.cache.keys.bytecode import ITSELF, WHOLE, Uses
from rpcloader.cache.keys.digest_data import DataDigest, Unknowable
from rpcloader.payload.object_graph import attributes_of, is_a
from rpcloader.payload.reducers import CACHED_FUNCTION
from rpcloader.payload.variable_paths import MISSING, is_special
from rpcloader.torch_compat.generators import GENERATORS

_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)
# Objects that pickle refuses, and the attributes that say all there is to say of each.
_DESCRIBED_BY: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    CACHED_FUNCTION: ("__wrapped__",),
    types.MethodWrapperType: ("__name__", "__self__"),
}
_WRAPPERS_MODULE = "rpcloader.cache.function"


class CodeDigest(DataDigest):
    """Reads the user's code, and knows a library's by its name."""

    def __init__(self) -> None:
        super().__init__()
        # The user's classes, and all that the user's functions name.
        self.classes: list[type] = []
        self.names: set[str] = set()
        # Whether it has met a `functools.cache`, whose contents can't be watched.
        self.has_memo = False

    def _add_code(self, obj: Any) -> bool:
        kind = type(obj)
        if kind is types.FunctionType:
            self._add_function(obj)
        elif kind is types.MethodType:
            self._add_method(obj.__func__, obj.__self__)
        elif is_a(obj, type):
            self._add_class(obj)
        elif is_a(obj, types.ModuleType):
            self._add_module(obj, None)
        elif kind is types.CodeType:
            self._say(bytecode.digest_of(obj))
        elif is_a(obj, types.BuiltinFunctionType):
            self._say(obj.__module__, obj.__name__)
            # One that belongs to a module names it. Its owner is then that, or pybind11's record.
            self._add(sys.modules.get(obj.__module__) if obj.__module__ else obj.__self__)
        elif kind in _DESCRIPTORS:
            self._say(obj.__qualname__)
        elif base := next((base for base in _DESCRIBED_BY if issubclass(kind, base)), None):
            self._say(base.__name__)
            self.has_memo |= base is CACHED_FUNCTION
            self._add(tuple(getattr(obj, name) for name in _DESCRIBED_BY[base]))
        else:
            return False
        return True

    def _add_hidden(self, obj: Any, state: Mapping[str, object]) -> None:
        if any(kind in self.classes for kind in type(obj).__mro__):
            for name, value in list(attributes_of(obj).items()):
                if name not in state or state[name] is not value:
                    # A connection, most likely, whose address is among the rest.
                    with contextlib.suppress(Unknowable):
                        self._add((name, value))

    def _add_function(self, function: types.FunctionType) -> None:
        code = self.watch.place(partial(getattr, function, "__code__"))
        self._say("function", bytecode.digest_of(code))
        is_a_librarys = libraries.owns(function.__globals__)
        if is_a_librarys:
            self._say(function.__globals__["__name__"], function.__qualname__)
            if _is_in_a_library(function):
                return
        reads, name = bytecode.reads_of(code), function.__name__
        for attribute in ("__defaults__", "__kwdefaults__"):
            defaults = self.watch.place(partial(getattr, function, attribute))
            self._part(f" -> {name}.{attribute}", defaults)
        self._add_mapping(vars(function), are_attributes=True)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = self.watch.place(partial(_in_cell, cell))
            self._part(f" -> {name} -> {variable}", value, reads.variables.get(variable, WHOLE))
        if not is_a_librarys:
            self._add_surroundings(function, reads)

    def _add_surroundings(self, function: types.FunctionType, reads: bytecode.Reads) -> None:
        """What the user's function reads from its module, other modules and the process."""
        namespace, used = function.__globals__, reads.globals
        self.names |= reads.names
        finds_its_module = "modules" in reads.names and "__name__" in used
        if reads.names & {"globals", "eval", "exec"} or finds_its_module:
            used = {name: WHOLE for name in namespace if not is_special(name)} | used
        for name, uses in sorted(used.items()):
            self._say(name)
            value = self.watch.place(partial(namespace.get, name, MISSING))
            self._part(f" -> {function.__name__} -> {name}", value, uses)
        for name, names_from, level in reads.imports:
            if level or not libraries.provides(name.partition(".")[0]):
                try:
                    module = __import__(name, namespace, None, names_from or (), level)
                except ImportError:
                    continue  # The function may expect that.
                self._add_module(module, reads.names | set(reads.strings))
                if reads.names & {"getattr", "vars"}:  # It may take anything from a module.
                    taken = map(vars(module).get, names_from or ())
                    for each in taken if names_from and names_from != ITSELF else [module]:
                        if is_a(each, types.ModuleType):
                            self._add(each)
        if {"get_worker_info", "dataset"} <= reads.names:
            dataset = self.watch.place(lambda: getattr(get_worker_info(), "dataset", None))
            self._part(" -> get_worker_info().dataset", dataset)
        for text in reads.strings:
            self._add_path(text)
        variables = ["RANK", "WORLD_SIZE"] if reads.names & {"get_rank", "get_world_size"} else []
        if reads.names & {"environ", "getenv"}:
            named = (namespace.get(name) for name in sorted(used))
            variables += [*reads.strings, *(value for value in named if type(value) is str)]
        for name in filter(str.isidentifier, variables):
            self._add(self.watch.figure(partial(os.environ.get, name)))

    def _add_method(self, function: Any, owner: object) -> None:
        self._say("method")
        self._add(function)
        while _is_wrapper(function):
            function = function.__wrapped__
        uses = WHOLE
        is_plain = type(function) is types.FunctionType and function.__code__.co_argcount
        if is_plain and not libraries.owns(function.__globals__):
            code = function.__code__
            uses = bytecode.reads_of(code).variables.get(code.co_varnames[0], frozenset())
        self._part(" -> self", owner, uses)

    def _add_attributes(self, obj: Any, uses: Uses) -> None:
        """Only these of its attributes, if they can be looked up without running any code."""
        kind, names = type(obj), sorted({use[0] for use in uses})
        if is_a(obj, types.ModuleType):
            own = vars(obj)
            if libraries.owns(own) or "__getattr__" in own or "__dict__" in names:
                self._add(obj)
                self._note_shared_generators(obj, uses)
                return
        elif is_a(obj, type) or not _are_plain_attributes(obj, names):
            self._add(obj)
            return
        else:
            own = attributes_of(obj)
        if not self._is_new(obj, uses):
            return
        for name in names:
            self._say("attribute", name)
            value = self.watch.place(partial(own.get, name, MISSING))
            if value is MISSING:
                value = self.watch.place(partial(in_class, kind, name))
                if type(value) in (types.FunctionType, property):
                    for method in (value.fget, value.fset) if type(value) is property else [value]:
                        if method:
                            self._add_method(method, obj)
                    continue
                if type(value) is classmethod:
                    self._add(kind)
            self._part(f".{name}", value, frozenset(use[1:] for use in uses if use[0] == name))

    def _note_shared_generators(self, module: types.ModuleType, uses: Uses) -> None:
        """Of the classes taken from it. Not in the digest, as a lazy module may lack them yet."""
        for use in uses:
            found: Any = module
            for name in use:
                found = vars(found).get(name) if is_a(found, types.ModuleType) else found
            for generator in _generators_of(found) if is_a(found, type) else ():
                self.generators[generator] = f"the {type(generator).__name__} of {found.__name__}"

    def _add_class(self, kind: type) -> None:
        self._say("class", kind.__module__, kind.__qualname__, vars(kind).get("_fields"))
        module = sys.modules.get(kind.__module__)
        if "<locals>" not in kind.__qualname__ and module and libraries.owns(vars(module)):
            for generator in _generators_of(kind):  # MONAI's transforms share one.
                self._add(generator)
            return
        self.classes.append(kind)
        self._add((type(kind), *kind.__bases__))
        self.watch.items(vars(kind).values())
        for name, value in sorted(vars(kind).items()):
            # Python and pickle keep notes of their own in a class.
            is_note = is_special(name) and not hasattr(type(value), "__get__")
            if not is_note and name != "_abc_impl":
                self._say(name)
                self._part(f" -> {kind.__name__}.{name}", value)

    def _add_module(self, module: types.ModuleType, names: frozenset[str] | None) -> None:
        """With `names`, only the variables among them."""
        own = vars(module)
        self._say("module", own.get("__name__"))
        if libraries.owns(own) or not self._is_new(module, names):
            return
        if not str(path := own.get("__file__") or ".py").endswith(".py"):
            self._add_path(path)  # The user's own compiled code.
            return
        for name in sorted(own.keys() if names is None else own.keys() & names):
            if not is_special(name) or name == "__getattr__":
                self._say(name)
                value = self.watch.place(partial(own.get, name, MISSING))
                if is_a(value, types.ModuleType):
                    self._add_module(value, names)
                else:
                    self._part(f" -> {module.__name__}.{name}", value)


def _is_wrapper(function: Any) -> bool:
    """Whether it is what `cached` makes of a function that is being defined."""
    is_function = type(function) is types.FunctionType
    return is_function and function.__globals__.get("__name__") == _WRAPPERS_MODULE


def _are_plain_attributes(obj: object, names: list[str]) -> bool:
    kind, own = type(obj), attributes_of(obj)
    if not own or type(in_class(kind, "__getattribute__")) is not types.WrapperDescriptorType:
        return False
    for name in names:
        found = in_class(kind, name)
        if found is MISSING:
            is_plain = name in own or in_class(kind, "__getattr__") is MISSING
        elif type(found) is property:
            is_plain = name not in own
        else:
            is_method = type(found) in (types.FunctionType, staticmethod, classmethod)
            is_plain = is_method or not hasattr(type(found), "__get__")
        if not is_plain:
            return False
    return True


def in_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _generators_of(kind: type) -> list[object]:
    return [vars(base)[name] for base, name in _generator_attributes(kind)]


@functools.lru_cache(maxsize=4096)
def _generator_attributes(kind: type) -> list[tuple[type, str]]:
    members = ((base, name, value) for base in kind.__mro__ for name, value in vars(base).items())
    return [(base, name) for base, name, value in members if issubclass(type(value), GENERATORS)]


def _is_in_a_library(function: types.FunctionType) -> bool:
    """Under its own name, unlike one that a library's decorator has made for the user."""
    found: Any = sys.modules.get(function.__module__)
    if found is None or not libraries.owns(vars(found)):
        return False
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return function is getattr(found, "__func__", found) and not _is_wrapper(function)
