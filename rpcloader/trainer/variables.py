"""Finds the global variables and class attributes that the user's code can read on a node.

It follows names: from the functions and classes in a pickle to the globals that they load, to the
attributes that they take from the user's modules, and on into the code that those values hold.
"""

import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from rpcloader.trainer import shipping, sources
from rpcloader.trainer.notices import warn_user
from rpcloader.wire.codec import (
    Mentions,
    Packed,
    RequestPickler,
    TooLarge,
    classes_by_token,
    token_of,
)
from rpcloader.wire.digests import digest_of
from rpcloader.wire.lengths import length_of
from rpcloader.wire.variables import Place, Variable, data_in, is_code, module_of

# Looked at again before every epoch, so a larger value is known by its identity and length alone.
_MAX_DIGESTED_BYTES = 1 << 20
_MISSING = object()
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func")

# Equal for as long as a value is unchanged. None: it can't be sent.
Stamp = int | tuple[int, int | None] | None
NewPickler = Callable[[float], RequestPickler]


def _value_at(place: Place) -> object:
    roots = classes_by_token() if place.kind == "class" else sys.modules
    holder = place.holder_in(roots.get(place.owner))
    return _MISSING if holder is None else vars(holder).get(place.name, _MISSING)


def _stamp(value: object, new_pickler: NewPickler) -> Stamp:
    if value is _MISSING:
        return None
    try:
        return digest_of(new_pickler(_MAX_DIGESTED_BYTES).pack(value))
    except TooLarge:
        return id(value), length_of(value)
    except Exception:
        return None  # A lock, a connection or the like, which the node's import makes for itself.


def changed(sent: Mapping[Place, Stamp], new_pickler: NewPickler) -> list[Place]:
    return [place for place in sent if _stamp(_value_at(place), new_pickler) != sent[place]]


class Survey:
    """Gathers what a node lacks, given the stamps of what it has been `sent`."""

    def __init__(
        self,
        sent: Mapping[Place, Stamp],
        shipped: Container[str],
        new_pickler: NewPickler,
        limit_bytes: float,
    ) -> None:
        self.sent = dict(sent)
        # What the values hold that travels by value.
        self.by_value: list[types.FunctionType | type] = []
        self._shipped, self._new_pickler, self._limit_bytes = shipped, new_pickler, limit_bytes
        self._by_id: dict[tuple[int, bool], Variable] = {}
        self._seen: set[object] = set()
        self._pending: list[Any] = []
        self._modules: set[str] = set()
        self._attributes: set[str] = set()

    @property
    def variables(self) -> list[Variable]:
        return list(self._by_id.values())

    def resend(self, places: list[Place]) -> None:
        for place in places:
            self._send(place, _value_at(place))

    def follow(self, mentions: Mentions, watch_by_value: bool) -> None:
        """Code that travels by value brings its own variables. They can be watched for changes."""
        self._pending += mentions.by_name
        for code in mentions.by_value:
            if isinstance(code, types.FunctionType):
                self._note_names(code)
            for place in _places_by_value(code) if watch_by_value else ():
                self.sent[place] = _stamp(_value_at(place), self._new_pickler)
        while True:
            while self._pending:
                self._visit(self._pending.pop())
            for module in sorted(self._modules):
                for name in sorted(self._attributes & vars(sys.modules[module]).keys()):
                    self._reach(Place("module", module, name))
            if not self._pending:
                return

    def _visit(self, code: Any) -> None:
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        if isinstance(code, types.ModuleType):
            if code.__name__ in self._shipped and sys.modules.get(code.__name__) is code:
                self._modules.add(code.__name__)
        elif isinstance(code, type):
            self._pending += code.__bases__
            if code.__module__ in self._shipped:
                self._pending += filter(is_code, vars(code).values())
                for name, _ in data_in(code):
                    self._reach(Place("module", code.__module__, f"{code.__qualname__}.{name}"))
        elif isinstance(code, types.FunctionType):
            self._pending += filter(is_code, _enclosed(code))
            if (module := module_of(code)) and module in self._shipped:
                shipping.check_unedited(module, code)
                for name in sorted(self._note_names(code)):
                    self._reach(Place("module", module, name))
        else:  # A property, a static method, or the like.
            self._pending += filter(is_code, (getattr(code, name, None) for name in _WRAPPED))

    def _note_names(self, function: types.FunctionType) -> frozenset[str]:
        used, attributes, _ = sources.names_in(function.__code__)
        self._attributes |= attributes
        imported = (sys.modules.get(name) for name in sources.imports_of(function))
        self._pending += filter(None, imported)
        return used

    def _reach(self, place: Place) -> None:
        if place in self._seen or place in self.sent or place.name.startswith("__"):
            return
        self._seen.add(place)
        value = _value_at(place)
        if is_code(value) and not _is_the_scripts(value):
            self._pending.append(value)
        elif value is not _MISSING and not self._is_a_librarys(place.owner, value):
            self._send(place, value)

    def _is_a_librarys(self, module: str, value: object) -> bool:
        """Imported from an installed package, as os.environ may be. A copy would not do."""
        return not isinstance(value, int | float | str | tuple | None) and any(
            origin not in self._shipped
            and getattr(sys.modules.get(origin), "__dict__", {}).get(name) is value
            for origin, name in shipping.imported_names(module)
        )

    def _send(self, place: Place, value: object) -> None:
        is_local = place.kind == "module" and shipping.is_local(place.owner, place.path)
        self.sent[place] = _stamp(value, self._new_pickler)
        if variable := self._by_id.get((id(value), is_local)):
            variable.places.append(place)
        elif self.sent[place] is not None and (packed := self._pack(place, value)):
            buffers = [buffer.data for buffer in packed.buffers]
            self._by_id[id(value), is_local] = Variable([place], packed.head, buffers, is_local)

    def _pack(self, place: Place, value: object) -> Packed | None:
        pickler = self._new_pickler(self._limit_bytes)
        try:
            packed = pickler.pack(value)
        except Exception as error:
            reason = "it is above max_message_bytes" if isinstance(error, TooLarge) else repr(error)
            warn_user(f"{place} can't be sent ({reason}), so the nodes use their own import's.")
            return None
        self._limit_bytes -= packed.size
        self.by_value += pickler.mentions.by_value
        self._pending += pickler.mentions.by_name
        for function in pickler.mentions.functions_by_value:
            self._note_names(function)
        return packed


def _is_the_scripts(code: object) -> bool:
    """If so, the script has patched it into a module."""
    return isinstance(code, types.FunctionType | type) and code.__module__ in shipping.SCRIPT_NAMES


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    """A decorator keeps the user's function in its closure."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.


def _places_by_value(code: types.FunctionType | type) -> Iterator[Place]:
    if isinstance(code, type):
        yield from (Place("class", token_of(code), name) for name, _ in data_in(code))
    elif module := module_of(code):
        for name in sorted(sources.names_in(code.__code__)[0] & code.__globals__.keys()):
            if not name.startswith("__") and not is_code(code.__globals__[name]):
                yield Place("globals", module, name)
