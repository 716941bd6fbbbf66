"""Names the global variables and class attributes of the user's code, alike on both sides.

A forked worker would inherit what the trainer has done to them. A node imports afresh.
"""

import enum
import functools
import sys
import types
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rpcloader.wire.buffers import Bytes


class Place(NamedTuple):
    # A module that the node imports, the globals of a module's functions that travel by value, or
    # a class that does. `owner` is the module's name or the class's token.
    kind: Literal["module", "globals", "class"]
    owner: str
    # Dotted, for an attribute of a class in a module.
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def holder_in(self, root: object) -> object:
        """The module or class that has the variable, given the owner. None if there is none."""
        for name in self.path.split(".")[:-1]:
            root = getattr(root, "__dict__", {}).get(name)
        return root

    def __str__(self) -> str:
        return self.path if self.kind == "class" else f"{self.owner}.{self.path}"


class Variable(NamedTuple):
    """Packed apart, as it can be unpickled only once the modules that it names can be imported."""

    # Several, where modules have imported it from one another.
    places: list[Place]
    head: bytes
    buffers: list[Bytes]
    # Its module derives it from the machine, so the node's value stands.
    is_local: bool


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


def is_code(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, functools.partial | types.MethodType):
        return False  # They hold data, and only some versions of Python give them a __get__.
    return issubclass(kind, types.ModuleType | type) or hasattr(kind, "__get__")


def data_in(holder: object) -> Iterator[tuple[str, object]]:
    if not isinstance(holder, enum.EnumMeta):
        for name, value in list(vars(holder).items()):
            if not name.startswith("__") and not is_code(value):
                yield name, value
