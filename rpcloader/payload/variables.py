"""Names the global variables and class attributes of the user's code, alike on both sides.

A forked worker would inherit what the trainer has done to them. A node imports afresh.
"""

import enum
from typing import Any, Literal, NamedTuple

from rpcloader.introspection.functions import innermost
from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.stored_names import stable_name

# A function's default arguments count as variables too.
DEFAULTS = ("__defaults__", "__kwdefaults__")


@stable_name
class NoValue(enum.Enum):
    MISSING = enum.auto()
    # This is sent to undo an earlier change.
    AS_IMPORTED = enum.auto()


MISSING = NoValue.MISSING


@stable_name
class VariablePath(NamedTuple):
    """Where a variable lives, in terms that hold in any process."""

    # The variable is in a module that the node imports, in the globals of functions that travel by
    # value, in a class that travels by value, or in a library. `owner` is the module's name or the
    # class's token. For a library's setting, `path` is its name in LIBRARY_SETTINGS.
    kind: Literal["module", "globals", "class", "library"]
    owner: str
    # The path has dots for an attribute of a class in a module, and is empty for the owner itself.
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def inside(self, name: str) -> "VariablePath":
        return self._replace(path=f"{self.path}.{name}" if self.path else name)

    def holder_in(self, root: object) -> object:
        """Given the owner, returns the module, class or function that has the variable, or None."""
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
    """A value with a pickle of its own, to be opened once the modules it names are importable."""

    # A value has several places if modules have imported it from one another.
    places: list[VariablePath]
    head: bytes
    buffers: list[Bytes]
    # Whether this is the object that was sent before, so that all references to it must see the
    # change.
    in_place: bool
    # Whether the value holds code that travels by value, which brings variables of its own along.
    holds_code: bool
    # Whether the value holds copies of shared memory. Only the unpickled object follows the
    # trainer.
    is_shared: bool = False


class Variable:
    """Makes a SentVariable from the fields that pickles of format version 2 and earlier hold."""

    def __new__(cls, *fields: Any) -> Any:
        places, head, buffers, _, in_place, *rest = fields
        return SentVariable(places, head, buffers, in_place, rest[0] if rest else True)
