"""Pickles the things that cloudpickle refuses, or turns into something else."""

import ctypes
import functools
import importlib
import io
import multiprocessing
import pickle
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing import sharedctypes
from typing import Any, cast

import cloudpickle
import numpy as np

from rpcloader.introspection.functions import SCRIPT_NAMES
from rpcloader.introspection.object_graph import attributes_of
from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.payload.requests import unchanged
from rpcloader.stored_names import pickled_under
from rpcloader.torch_compat import torch_internals

CACHED_FUNCTION = type(functools.cache(int))
# Every function that `singledispatch` makes has this code. Its closure holds a cache of weak
# references, which can't be pickled.
_DISPATCHER = cast(Any, functools.singledispatch(unchanged)).__code__
LOCKS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}
_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also names torch's modules that have a class of their own, such as `torch.backends.cudnn`.

    cloudpickle refuses them, and with them any function of a script that mentions one. Such a
    module of the user's stays refused, as what the trainer has set in it might not be found.
    """

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, types.ModuleType) and kind.__module__.startswith("torch."):
            name = obj.__name__
            if name.startswith("torch.") and sys.modules.get(name) is obj:
                return importlib.import_module, (name,)
        if kind is types.FunctionType and obj.__code__ is _DISPATCHER and is_by_value(obj):
            return _reduce_singledispatch(obj)
        return super().reducer_override(obj)


def is_by_value(function: Any) -> bool:
    """Whether a node can't import the function, as it is the script's or is local to another."""
    return function.__module__ in SCRIPT_NAMES or "<" in getattr(function, "__qualname__", "<")


class _InheritingPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return reduce_inherited(obj) or super().reducer_override(obj)


def dumps(obj: object) -> bytes:
    file = io.BytesIO()
    _InheritingPickler(file).dump(obj)
    return file.getvalue()


def reduce_inherited(obj: Any) -> Reduction | None:
    """Reduces what pickle refuses and a forked worker inherits: locks, threads, shared values."""
    kind = type(obj)
    if kind in LOCKS:
        return LOCKS[kind], ()
    if kind is threading.Thread and obj.ident is not None:
        return _ended_thread, (obj.name,)
    if issubclass(kind, sharedctypes.SynchronizedBase):
        return _synchronized, (obj.get_obj(),)
    if is_raw_value(obj):
        obj.__reduce__()  # This raises if the value holds pointers.
        lengths = []
        while issubclass(kind, ctypes.Array):  # The type of an array has no name to be pickled by.
            lengths.append(kind._length_)
            kind = vars(kind)["_type_"]
        return _raw_value, (kind, lengths, np.frombuffer(obj, np.uint8))
    return None


def is_raw_value(obj: object) -> bool:
    """Whether the object is a `multiprocessing.RawValue` or `RawArray`, or our copy of one."""
    return issubclass(type(obj), _CTYPES) and "_wrapper" in attributes_of(obj)


def _raw_value(kind: Any, lengths: list[int], data: Any) -> object:
    for length in reversed(lengths):
        kind *= length
    value = kind.from_buffer(data)
    value._wrapper = data
    return value


def _synchronized(value: Any) -> object:
    lock: Any = threading.RLock()  # No other process has this copy.
    return sharedctypes.synchronized(value, lock, multiprocessing.get_context("fork"))


def _ended_thread(name: str) -> threading.Thread:
    """A fork has none of its parent's other threads, so one that was running counts as ended."""
    thread = threading.Thread(name=name)
    thread.start()
    thread.join()
    return thread


def _reduce_singledispatch(function: Any) -> Reduction:
    # The implementations come as the state, because they may refer to the function itself.
    registry = dict(function.registry)
    return _singledispatch, (), (function.__wrapped__, registry), None, None, _register_all


def _singledispatch() -> object:
    return functools.singledispatch(unchanged)


def _register_all(function: Any, state: tuple[Any, dict[type, Any]]) -> None:
    default, registry = state
    functools.update_wrapper(function, default)
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def _reduce_cached_function(function: Any) -> Reduction | None:
    if is_by_value(function):
        return _cached, (function.__wrapped__, function.cache_parameters())
    return None


@pickled_under("rpcloader.wire.reducers")
def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(cached: Any) -> Reduction:
    """Leaves out the lock that a `cached_property` holds before Python 3.12."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def _refuse_text_file(file: io.TextIOWrapper) -> None:
    """Refuses a readable file, which cloudpickle would turn into a StringIO with other offsets."""
    if not file.closed and file.readable():
        raise pickle.PicklingError("it is an open file")


def _reduce_memmap(array: Any) -> Reduction:
    """Sends a memmap's contents as an ordinary array, whose size is known before it is read."""
    return np.ndarray.view, (np.asarray(array), np.memmap)


BY_TYPE: dict[type, Callable[[Any], Reduction | None]] = {
    CACHED_FUNCTION: _reduce_cached_function,
    functools.cached_property: _reduce_cached_property,
    io.TextIOWrapper: _refuse_text_file,
    np.memmap: _reduce_memmap,
    **dict.fromkeys(torch_internals.DATAPIPE_WRAPPERS, torch_internals.reduce_datapipe_wrapper),
}


def sentinel_in(module: str, name: str) -> object:
    return vars(importlib.import_module(module)).setdefault(name, object())


def function_in(module: str, code: types.CodeType) -> types.FunctionType:
    """Makes a function with a module's globals. Its closure may be cyclic, so comes later."""
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def restore_function(
    function: types.FunctionType, state: tuple[dict[str, Any], dict[int, object]]
) -> None:
    attributes, enclosed = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in enclosed:
            cell.cell_contents = enclosed[index]
