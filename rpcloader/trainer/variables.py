"""Finds the global variables and class attributes that the user's code can read on a node.

It follows names: from the functions and classes in a pickle to the globals that they load, to the
attributes that they take from the user's modules, and on into the code that those values hold.
"""

import builtins
import enum
import io
import socket
import sys
import types
from collections.abc import Collection, Container, Iterator
from typing import Any

from rpcloader.trainer import shipping, sources
from rpcloader.trainer.notices import warn_user
from rpcloader.trainer.references import enclosed, variable_pickler
from rpcloader.trainer.stamps import Sent, Stamp, holder_of, value_at
from rpcloader.wire.codec import Mentions, Packed, TooLarge, token_of
from rpcloader.wire.variables import (
    DEFAULTS,
    MISSING,
    SCRIPT_NAMES,
    NoValue,
    Place,
    Variable,
    innermost,
    is_code,
    is_special,
    layers_of,
    module_of,
    wrapped_in,
)

_RESOURCE_MODULES = ("_thread", "threading", "queue", "concurrent", "multiprocessing.synchronize")


class Survey:
    """Gathers what a node lacks, given what it has been `sent`.

    With `watch`, that takes in changes to variables. Without, each is sent once.
    """

    def __init__(
        self, sent: Sent, shipped: Container[str], limit_bytes: float, watch: bool
    ) -> None:
        self._stamps = dict(sent.stamps)
        self._holders, self._attributes = set(sent.holders), set(sent.attributes)
        # What the values hold that travels by value.
        self.by_value: list[types.FunctionType | type] = []
        self._shipped, self._limit_bytes, self._watch = shipped, limit_bytes, watch
        self._by_id: dict[tuple[int, bool, bool], Variable] = {}
        self._seen: set[int] = set()
        self._pending: list[Any] = []

    @property
    def sent(self) -> Sent:
        return Sent(self._stamps, frozenset(self._holders), frozenset(self._attributes))

    @property
    def variables(self) -> list[Variable]:
        return list(self._by_id.values())

    def follow(self, mentions: Mentions) -> None:
        for place in self.sent.changed() if self._watch else ():
            self._update(place, self._stamps[place])
        self._note(mentions)
        while True:
            while self._pending:
                self._visit(self._pending.pop())
            unstamped = self.sent.unstamped()
            if not unstamped:
                return
            for place in unstamped:
                self._reach(place)

    def _note(self, mentions: Mentions) -> None:
        """Code that travels by value brings its own variables. They can be watched for changes."""
        self._pending += mentions.by_name
        for function in mentions.functions_by_value:
            self._note_names(function)
        for code in mentions.by_value if self._watch else ():
            if isinstance(code, enum.EnumMeta):
                continue
            if isinstance(code, type):
                self._holders.add(Place("class", token_of(code), ""))
            for place in _places_by_value(code):
                if place not in self._stamps:
                    value = value_at(place)
                    self._stamps[place] = (Stamp.by_identity if is_code(value) else Stamp.of)(value)

    def _visit(self, code: Any) -> None:
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        self._pending += wrapped_in(code)
        if isinstance(code, types.ModuleType):
            if code.__name__ in self._shipped and sys.modules.get(code.__name__) is code:
                self._holders.add(Place("module", code.__name__, ""))
        elif isinstance(code, type):
            self._pending += code.__bases__
            if code.__module__ in self._shipped:
                self._visit_class(code)
        elif isinstance(code, types.FunctionType):
            # A decorator keeps the user's function in its closure.
            self._pending += (value for _, value in enclosed(code) if is_code(value))
            if (module := module_of(code)) and module in self._shipped:
                self._visit_function(code, module)

    def _visit_class(self, kind: type) -> None:
        self._pending += filter(is_code, vars(kind).values())
        home = Place("module", kind.__module__, kind.__qualname__)
        if value_at(home) is kind and not isinstance(kind, enum.EnumMeta):
            self._holders.add(home)
            for name in _attributes_of(kind):
                self._reach(home.inside(name))

    def _visit_function(self, function: types.FunctionType, module: str) -> None:
        shipping.check_unedited(module, function)
        for name in sorted(self._note_names(function)):
            if not is_special(name) and (
                name in function.__globals__ or name not in vars(builtins)
            ):
                self._reach(Place("module", module, name))
        for name in DEFAULTS:
            place = Place("module", module, function.__qualname__).inside(name)
            if getattr(function, name) and holder_of(place) is function:
                self._reach(place)

    def _note_names(self, function: types.FunctionType) -> frozenset[str]:
        used, attributes, _ = sources.names_in(function.__code__)
        self._attributes |= {name for name in attributes if not is_special(name)}
        imported = (sys.modules.get(name) for name in sources.imports_of(function))
        self._pending += filter(None, imported)
        return used

    def _reach(self, place: Place) -> None:
        if place not in self._stamps:
            self._update(place, None)

    def _update(self, place: Place, last: Stamp | None) -> None:
        value = value_at(place)
        if is_code(value):
            self._pending.append(value)
        if value is MISSING:
            self._stamps[place] = Stamp.by_identity(value)
            # A script's variable is also missing when another script has unpickled its handle.
            if last and place.kind != "globals" and holder_of(place) is not None:
                self._send(place, MISSING)
        elif self._comes_with_the_import(place, value):
            self._stamps[place] = Stamp.by_identity(value)
            if last:
                self._send(place, NoValue.AS_IMPORTED)
        else:
            self._stamps[place] = Stamp.of(value)
            self._send(place, value, in_place=last is not None and last.is_of(value))

    def _comes_with_the_import(self, place: Place, value: object) -> bool:
        if not is_code(value):
            return self._is_a_librarys(place.owner, value)
        inner = innermost(value)
        if isinstance(inner, types.ModuleType):
            return type(inner) is not types.ModuleType or inner.__name__ == place.name
        if not isinstance(inner, types.FunctionType | type):
            return True  # A slot, or some other descriptor.
        if place.kind != "module" or any(map(_is_the_scripts, layers_of(value))):
            return False
        if "." in place.path:
            return inner.__qualname__ == place.path or is_special(place.name)
        is_defined_here = (inner.__module__, inner.__qualname__) == (place.owner, place.path)
        return is_defined_here or self._is_a_librarys(place.owner, value, place.name)

    def _is_a_librarys(self, module: str, value: object, named: str | None = None) -> bool:
        """Imported from an installed package, as os.environ may be. A copy would not do."""
        return not isinstance(value, int | float | str | tuple | None) and any(
            origin not in self._shipped
            and named in (None, name)
            and getattr(sys.modules.get(origin), "__dict__", {}).get(name) is value
            for origin, name in shipping.imported_names(module)
        )

    def _send(self, place: Place, value: object, in_place: bool = False) -> None:
        is_local = place.kind == "module" and shipping.is_local(place.owner, place.path)
        key = id(value), is_local, in_place
        if variable := self._by_id.get(key):
            variable.places.append(place)
        elif packed := self._pack(place, value):
            buffers = [buffer.data for buffer in packed.buffers]
            self._by_id[key] = Variable([place], packed.head, buffers, is_local, in_place)

    def _pack(self, place: Place, value: object) -> Packed | None:
        pickler = variable_pickler(self._limit_bytes)
        try:
            packed = pickler.pack(value)
        except Exception as error:
            reason = "it is above max_message_bytes" if isinstance(error, TooLarge) else repr(error)
            if isinstance(error, TooLarge) or not _is_a_resource(value):
                warn_user(
                    f"{place} can't be sent ({reason}), so changes made to it here don't reach the "
                    "nodes. Keep settings apart from it, or pass them to the dataset."
                )
            return None
        self._limit_bytes -= packed.size
        self.by_value += pickler.mentions.by_value
        self._note(pickler.mentions)
        return packed


def _is_a_resource(value: object) -> bool:
    """A lock, a file or the like, which holds no settings. The node's import makes its own."""
    kind = type(value)
    return (
        issubclass(kind, io.IOBase | socket.socket)
        or f"{kind.__module__}.".startswith(tuple(f"{name}." for name in _RESOURCE_MODULES))
        or not (kind.__dictoffset__ or hasattr(kind, "__slots__") or issubclass(kind, Collection))
    )


def _is_the_scripts(code: object) -> bool:
    """If so, the script has patched it into a module."""
    if isinstance(code, types.FunctionType):
        return module_of(code) in SCRIPT_NAMES
    return isinstance(code, type) and code.__module__ in SCRIPT_NAMES


def _attributes_of(kind: type) -> Iterator[str]:
    for name, value in list(vars(kind).items()):
        if not is_special(name) or isinstance(value, types.FunctionType):
            yield name


def _places_by_value(code: types.FunctionType | type) -> Iterator[Place]:
    if isinstance(code, type):
        yield from (Place("class", token_of(code), name) for name in _attributes_of(code))
    elif module := module_of(code):
        for name in sorted(sources.names_in(code.__code__)[0] & code.__globals__.keys()):
            if not is_special(name):
                yield Place("globals", module, name)
