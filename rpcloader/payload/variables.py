"""Names the global variables and class attributes of the user's code, alike on both sides.

A forked worker would inherit what the trainer has done to them. A node imports afresh.
"""

import enum
from typing import Any, Literal, NamedTuple

from rpcloader.introspection.functions import innermost
from rpcloader.payload.buffers.allocators import Bytes

# A function's default arguments count as variables too.
DEFAULTS = ("__defaults__", "__kwdefaults__")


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
    # It holds copies of shared memory. Only this very object will follow the trainer's values.
    is_shared: bool = False


class Variable:
    """How pickles of format version 2 and earlier make a SentVariable."""

    def __new__(cls, *fields: Any) -> Any:
        places, head, buffers, _, in_place, *rest = fields
        return SentVariable(places, head, buffers, in_place, rest[0] if rest else True)
