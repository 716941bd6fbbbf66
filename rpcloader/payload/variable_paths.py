"""Names the global variables and class attributes of the user's code, alike on both sides.

A forked worker would inherit what the trainer has done to them. A node imports afresh.
"""

import enum
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.payload.object_graph import is_a, optional_attribute

SCRIPT_NAMES = ("__main__", "__mp_main__")
# A function's default arguments count as variables too.
DEFAULTS = ("__defaults__", "__kwdefaults__")
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func")
_MAX_LAYERS = 32


class NoValue(enum.Enum):
    MISSING = enum.auto()
    # Sent to undo an earlier change.
    AS_IMPORTED = enum.auto()


MISSING = NoValue.MISSING


class VariablePath(NamedTuple):
    """Where a variable lives, in terms that hold in any process."""

    # A module that the node imports, the globals of a module's functions that travel by value, or
    # a class that does. `owner` is the module's name or the class's token. For a library's setting,
    # `path` is its name in LIBRARY_SETTINGS.
    kind: Literal["module", "globals", "class", "library"]
    owner: str
    # Dotted, for an attribute of a class in a module. Empty for the owner itself.
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def inside(self, name: str) -> "VariablePath":
        return self._replace(path=f"{self.path}.{name}" if self.path else name)

    def holder_in(self, root: object) -> object:
        """The module, class or function that has the variable, given the owner. None if none."""
        for name in self.path.split(".")[:-1]:
            root = getattr(root, "__dict__", {}).get(name)
        return innermost(root) if self.name in DEFAULTS else root

    def value_in(self, holder: object) -> object:
        if self.name in DEFAULTS:
            return getattr(holder, self.name, MISSING)
        return getattr(holder, "__dict__", {}).get(self.name, MISSING)

    def __str__(self) -> str:
        return self.path if self.kind == "class" else f"{self.owner}.{self.path}"


class SentVariable(NamedTuple):
    """Packed apart, as it can be unpickled only once the modules that it names can be imported."""

    # Several, where modules have imported it from one another.
    places: list[VariablePath]
    head: bytes
    buffers: list[Bytes]
    # It is the object that was sent before, so whatever refers to that must see the change.
    in_place: bool
    # It holds code that travels by value, which brings variables of its own along.
    holds_code: bool


class Variable:
    """How pickles of format version 2 and earlier make a SentVariable."""

    def __new__(cls, *fields: Any) -> Any:
        places, head, buffers, _, in_place, *rest = fields
        return SentVariable(places, head, buffers, in_place, rest[0] if rest else True)


# On a node, the globals that all steps' functions from one of the trainer's modules share.
namespaces: dict[str, types.ModuleType] = {}


def shared_globals(module: str, names: dict[str, object]) -> dict[str, object]:
    namespace = vars(namespaces.setdefault(module, types.ModuleType(module)))
    namespace.update(names)
    return namespace


def module_of(function: types.FunctionType) -> str | None:
    """The loaded module whose globals it has."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name if getattr(module, "__dict__", None) is function.__globals__ else None


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_code(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, functools.partial | types.MethodType):
        return False  # They hold data, and only some versions of Python give them a __get__.
    return issubclass(kind, types.ModuleType | type) or hasattr(kind, "__get__")


def wrapped_in(code: object) -> list[object]:
    """The functions in a property, a static method, a decorated function or the like."""
    if not is_code(code) or is_a(code, types.ModuleType | type):
        return []
    return [inner for name in _WRAPPED if is_code(inner := optional_attribute(code, name))]


def layers_of(code: object) -> list[object]:
    layers = [code]
    while len(layers) < _MAX_LAYERS and (inner := wrapped_in(layers[-1])):
        layers.append(inner[0])
    return layers


def innermost(code: object) -> object:
    return layers_of(code)[-1]


def data_in(holder: object) -> Iterator[tuple[str, object]]:
    if not isinstance(holder, enum.EnumMeta):
        for name, value in list(vars(holder).items()):
            if not is_special(name) and not is_code(value):
                yield name, value
