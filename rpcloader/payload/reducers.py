"""Pickles the things that cloudpickle refuses, or turns into something else."""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from rpcloader.introspection.functions import SCRIPT_NAMES
from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.stored_names import pickled_under
from rpcloader.torch_compat import torch_internals

CACHED_FUNCTION = type(functools.cache(int))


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
        return super().reducer_override(obj)


def dumps(obj: object) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(obj)
    return file.getvalue()


def _reduce_cached_function(function: Any) -> Reduction | None:
    if function.__module__ in SCRIPT_NAMES or "<" in getattr(function, "__qualname__", "<"):
        return _cached, (function.__wrapped__, function.cache_parameters())
    return None


@pickled_under("rpcloader.wire.reducers")
def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(cached: Any) -> Reduction:
    """Before Python 3.12 it holds a lock."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def _refuse_text_file(file: io.TextIOWrapper) -> None:
    """cloudpickle would make a StringIO of it, in which the file's offsets find other text."""
    if not file.closed and file.readable():
        raise pickle.PicklingError("it is an open file")


def _reduce_memmap(array: Any) -> Reduction:
    """As a plain array, whose size is known before anything is read."""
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
    """Its closure is filled later, as that may refer to the function."""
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
