"""Tells code from data, and finds the function inside a decorator or a descriptor."""

import enum
import functools
import sys
import types
from collections.abc import Iterator

from rpcloader.introspection.object_graph import is_a, optional_attribute

# The script has the second name in a process that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func")
_MAX_LAYERS = 32


def module_of(function: types.FunctionType) -> str | None:
    """Returns the name of the loaded module whose globals the function uses, if there is one."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name if getattr(module, "__dict__", None) is function.__globals__ else None


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_code(value: object) -> bool:
    """Whether the value is a module, a class, a function or another descriptor."""
    kind = type(value)
    if issubclass(kind, functools.partial | types.MethodType):
        return False  # These hold data, and only some versions of Python give them a __get__.
    return issubclass(kind, types.ModuleType | type) or hasattr(kind, "__get__")


def wrapped_in(code: object) -> list[object]:
    """Returns the functions in a property, a static method, a decorated function or the like."""
    if not is_code(code) or is_a(code, types.ModuleType | type):
        return []
    return [inner for name in _WRAPPED if is_code(inner := optional_attribute(code, name))]


def layers_of(code: object) -> list[object]:
    """Returns `code`, what it wraps, what that wraps, and so on."""
    layers = [code]
    while len(layers) < _MAX_LAYERS and (inner := wrapped_in(layers[-1])):
        layers.append(inner[0])
    return layers


def innermost(code: object) -> object:
    return layers_of(code)[-1]


def data_in(holder: object) -> Iterator[tuple[str, object]]:
    """Yields the variables of a module or a class that hold data and not code."""
    if not isinstance(holder, enum.EnumMeta):
        for name, value in list(vars(holder).items()):
            if not is_special(name) and not is_code(value):
                yield name, value
