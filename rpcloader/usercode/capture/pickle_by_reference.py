"""Pickles what belongs to one of the user's modules as a part of the node's import of it."""

import pickle
import sys
import types
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

from rpcloader.introspection.functions import SCRIPT_NAMES, module_of
from rpcloader.introspection.object_graph import enclosed, is_a
from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.payload.pickling import RequestPickler
from rpcloader.payload.reducers import (
    function_in,
    is_raw_value,
    reduce_inherited,
    restore_function,
    sentinel_in,
)
from rpcloader.payload.requests import unchanged
from rpcloader.usercode.capture import shared_state, user_modules
from rpcloader.usercode.library_settings.configuration import is_gin_wrapper, reduce_library_object

_FUNCTION_STATE = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")


class NotAVariable:
    """An object that can go to the nodes in a dataset, but not in a global variable."""


class Singletons:
    """Reduces the objects for which a copy won't do. A copy of `PAD = object()` fails `is PAD`."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, str]] | None = None

    def reduce(self, part: object) -> Reduction | None:
        if type(part) is types.FunctionType and is_gin_wrapper(part) and not _goes_by_name(part):
            return _with_modules_globals(part, "gin.config")
        if type(part) is not object:
            return reduce_library_object(part)
        if self._names is None:
            self._names = {
                id(value): (module, name)
                for module in reversed(user_modules.loaded_modules())
                for name, value in list(vars(sys.modules[module]).items())
                if type(value) is object
            }
        found = self._names.get(id(part))
        return found and (sentinel_in, found)


def variable_pickler(limit_bytes: float) -> RequestPickler:
    singletons = Singletons()

    def reduce(part: Any) -> Reduction | None:
        shared_state.refuse_if_tied_to_machine(part)
        if is_a(part, NotAVariable):
            raise pickle.PicklingError(f"it holds a {type(part).__name__}")
        if is_a(part, SynchronizedBase) or is_raw_value(part):
            return reduce_inherited(part)  # A lock in a global, by contrast, is the node's own.
        reduction = _reduce_function(part) if type(part) is types.FunctionType else None
        return reduction or singletons.reduce(part)

    return RequestPickler(reduce, is_step=True, limit_bytes=limit_bytes)


def _reduce_function(function: types.FunctionType) -> Reduction | None:
    module = module_of(function)
    if module in SCRIPT_NAMES and function.__module__ != module:
        # functools.wraps has given the function the name of the one it replaces, and pickle would
        # send the original by that name.
        twin = types.FunctionType(
            function.__code__,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        return unchanged, (twin,)
    if module is None or not user_modules.has_source(module) or _goes_by_name(function):
        return None
    return _with_modules_globals(function, module)


def _with_modules_globals(function: types.FunctionType, module: str) -> Reduction:
    """Reduces a function so that it uses its module's globals, which cloudpickle would copy."""
    state = {name: getattr(function, name) for name in _FUNCTION_STATE}, dict(enclosed(function))
    return function_in, (module, function.__code__), state, None, None, restore_function


def _goes_by_name(function: types.FunctionType) -> bool:
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ not in SCRIPT_NAMES
