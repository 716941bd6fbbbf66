"""Finds the global variables and class attributes that the user's code can read on a node.

It follows names: from the functions and classes in a pickle to the globals that they load, to the
attributes that they take from the user's modules, and on into the code that those values hold.
"""

import builtins
import enum
import importlib.util
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

from rpcloader.errors import RpcLoaderError, warn_user
from rpcloader.introspection import bytecode
from rpcloader.introspection.functions import (
    SCRIPT_NAMES,
    innermost,
    is_code,
    is_special,
    layers_of,
    module_of,
    wrapped_in,
)
from rpcloader.introspection.object_graph import enclosed, is_a
from rpcloader.payload.comparison.outline import Outline, is_a_resource
from rpcloader.payload.pickling import Payload, ReferencedCode, TooLarge, pack_request, token_of
from rpcloader.payload.shared_memory import SharedPart
from rpcloader.payload.variables import DEFAULTS, MISSING, NoValue, SentVariable, VariablePath
from rpcloader.usercode.capture import shared_state, user_modules
from rpcloader.usercode.capture.change_tracking import (
    SentGlobals,
    ValueFingerprint,
    holder_of,
    value_at,
)
from rpcloader.usercode.capture.pickle_by_reference import variable_pickler
from rpcloader.usercode.library_settings import LIBRARY_SETTINGS, is_configuration

_LIBRARY_PATHS = [VariablePath("library", s.module, name) for name, s in LIBRARY_SETTINGS.items()]


class GlobalsFinder:
    """Gathers the variables that a node lacks, given those that it has been `sent`.

    With `watch`, a variable that has changed is sent again. Without it, each is sent only once. The
    variables that `per_node` names are never sent.
    """

    def __init__(
        self,
        sent: SentGlobals,
        shipped: Container[str],
        limit_bytes: float,
        watch: bool,
        per_node: Iterable[str] = (),
    ) -> None:
        self._per_node = frozenset(name for name in per_node if "." in name)
        for name in self._per_node:
            _check_names_a_global(name)
        self._fingerprints = dict(sent.fingerprints)
        self._holders, self._attributes = set(sent.holders), set(sent.attributes)
        # The functions and classes in the values that travel by value.
        self.by_value: list[types.FunctionType | type] = []
        # The arrays in shared memory that the values hold.
        self.shared: list[SharedPart] = []
        self._shipped, self._limit_bytes, self._watch = shipped, limit_bytes, watch
        self._by_id: dict[tuple[int, bool], SentVariable] = {}
        # The values are kept so that a temporary one's id can't come up again.
        self._values: list[object] = []
        self._seen: set[int] = set()
        self._pending: list[Any] = []

    @property
    def sent(self) -> SentGlobals:
        return SentGlobals(
            self._fingerprints, frozenset(self._holders), frozenset(self._attributes)
        )

    @property
    def variables(self) -> list[SentVariable]:
        return list(self._by_id.values())

    def follow(self, referenced: ReferencedCode) -> None:
        for where in self.sent.changed() if self._watch else ():
            self._update(where, self._fingerprints[where])
        self._note(referenced)
        for where in _LIBRARY_PATHS:
            self._reach(where)
        while True:
            while self._pending:
                self._visit(self._pending.pop())
            unsent = self.sent.unsent()
            if not unsent:
                return
            for where in unsent:
                self._reach(where)

    def follow_configuration(self) -> None:
        """Gathers only the settings of configuration libraries."""
        for where in filter(is_configuration, _LIBRARY_PATHS):
            self._reach(where)

    def _note(self, referenced: ReferencedCode) -> None:
        """Queues code that goes by name, and watches the variables that code by value brings."""
        self._pending += referenced.by_name
        for function in referenced.functions_by_value:
            self._note_names(function)
        for code in referenced.by_value if self._watch else ():
            if isinstance(code, enum.EnumMeta):
                continue
            if isinstance(code, type):
                self._holders.add(VariablePath("class", token_of(code), ""))
            for where in _places_by_value(code):
                if where not in self._fingerprints:
                    value = value_at(where)
                    self._fingerprints[where] = (
                        ValueFingerprint.by_identity if is_code(value) else ValueFingerprint.of
                    )(value)

    def _visit(self, code: Any) -> None:
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        self._pending += wrapped_in(code)
        if isinstance(code, types.ModuleType):
            if code.__name__ in self._shipped and sys.modules.get(code.__name__) is code:
                self._holders.add(VariablePath("module", code.__name__, ""))
                self._pending.append(type(code))  # A module's class may have properties.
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
        home = VariablePath("module", kind.__module__, kind.__qualname__)
        if value_at(home) is kind and not isinstance(kind, enum.EnumMeta):
            self._holders.add(home)
            for name in _attributes_of(kind):
                self._reach(home.inside(name))

    def _visit_function(self, function: types.FunctionType, module: str) -> None:
        for name in sorted(self._note_names(function)):
            if not is_special(name) and (
                name in function.__globals__ or name not in vars(builtins)
            ):
                self._reach(VariablePath("module", module, name))
        for name in DEFAULTS:
            where = VariablePath("module", module, function.__qualname__).inside(name)
            if getattr(function, name) and holder_of(where) is function:
                self._reach(where)

    def _note_names(self, function: types.FunctionType) -> frozenset[str]:
        found = bytecode.names_in(function.__code__)
        self._attributes |= {name for name in found.names | found.strings if not is_special(name)}
        imported = (sys.modules.get(name) for name in bytecode.imports_of(function))
        self._pending += filter(None, imported)
        return found.globals

    def _reach(self, where: VariablePath) -> None:
        if where not in self._fingerprints:
            self._update(where, None)

    def _update(self, where: VariablePath, last: ValueFingerprint | None) -> None:
        if self._per_node and self._per_node & user_modules.names_of(where):
            self._fingerprints[where] = ValueFingerprint("per node", None, None)
            return
        value = value_at(where)
        if is_code(value):
            self._pending.append(value)
        if value is MISSING:
            self._fingerprints[where] = ValueFingerprint.by_identity(value)
            # A script's variable is also missing when another script has unpickled its handle.
            if last and where.kind != "globals" and holder_of(where) is not None:
                self._send(where, MISSING)
        elif where.kind == "library" and value is None and last is None:
            self._fingerprints[where] = ValueFingerprint.of(None)
        elif self._comes_with_the_import(where, value):
            self._fingerprints[where] = ValueFingerprint.by_identity(value)
            if last:
                self._send(where, NoValue.AS_IMPORTED)
        else:
            payload = self._send(where, value, in_place=last is not None and last.is_of(value))
            self._fingerprints[where] = ValueFingerprint.of(value, payload)

    def _comes_with_the_import(self, where: VariablePath, value: object) -> bool:
        if not is_code(value):
            return self._is_a_librarys(where.owner, value)
        inner = innermost(value)
        if isinstance(inner, types.ModuleType):
            return type(inner) is not types.ModuleType or inner.__name__ == where.name
        if not isinstance(inner, types.FunctionType | type):
            return True  # This is a slot, or some other descriptor.
        if where.kind != "module" or any(map(_is_the_scripts, layers_of(value))):
            return False
        if "." in where.path:
            return inner.__qualname__ == where.path or is_special(where.name)
        is_defined_here = (inner.__module__, inner.__qualname__) == (where.owner, where.path)
        return is_defined_here or self._is_a_librarys(where.owner, value, where.name)

    def _is_a_librarys(self, module: str, value: object, named: str | None = None) -> bool:
        """Whether the value was imported from an installed package, as os.environ may be."""
        return not is_a(value, int | float | str | tuple | None) and any(
            origin not in self._shipped
            and named in (None, name)
            and getattr(sys.modules.get(origin), "__dict__", {}).get(name) is value
            for origin, name in user_modules.imported_names(module)
        )

    def _send(self, where: VariablePath, value: object, in_place: bool = False) -> Payload | None:
        """Adds the variable to those to be sent. Returns its payload if it was packed just now."""
        key, code_before = (id(value), in_place), len(self.by_value)
        if variable := self._by_id.get(key):
            variable.places.append(where)
            return None
        payload = self._pack(where, value)
        if payload is None and (where.kind == "library" or is_a_resource(value)):
            return None
        # A value that can't be pickled is made by the node's import, and compared with our outline
        # of it.
        sent = payload or pack_request(Outline.of(value))
        self._values.append(value)
        buffers = [buffer.data for buffer in sent.buffers]
        holds_code = len(self.by_value) > code_before
        self._by_id[key] = SentVariable(
            [where], sent.head, buffers, in_place, holds_code, bool(sent.shared)
        )
        return payload

    def _pack(self, where: VariablePath, value: object) -> Payload | None:
        """Returns None for a value that can't be pickled, and raises if the node's own won't do."""
        pickler = variable_pickler(self._limit_bytes)
        try:
            payload = pickler.pack(value)
        except TooLarge:
            raise _unsendable(where, "it is above half of max_message_bytes") from None
        except Exception as error:
            if shared_state.is_shared_with_forks(value, error) or is_configuration(where):
                raise _unsendable(where, str(error)) from error
            if where.kind == "library":
                warn_user(f"{where} can't be sent ({error!r}). Set it in WorkerPool(setup=...).")
            return None
        shared_state.name_shared_parts(payload, value, str(where))
        self.shared += payload.shared
        self._limit_bytes -= payload.size
        self.by_value += pickler.referenced.by_value
        self._note(pickler.referenced)
        return payload


def _unsendable(where: VariablePath, reason: str) -> RpcLoaderError:
    return RpcLoaderError(
        f"{where} can't be sent to the nodes: {reason.rstrip('.')}. If each node may keep the "
        f'value that its own import makes, pass WorkerPool(per_node=["{where}"]).'
    )


def _check_names_a_global(name: str) -> None:
    """Refuses a misspelt name, which would silently give every node the trainer's value."""
    if name in map(str, _LIBRARY_PATHS):
        return
    package, *attributes = name.split(".")
    if package in SCRIPT_NAMES:
        raise ValueError(
            f"per_node names {name!r}, but a node doesn't run the script, and so has no value of "
            "its own. Move the variable to a module."
        )
    if package not in sys.modules and importlib.util.find_spec(package):
        return  # The program has yet to import the package.
    found: object = sys.modules.get(package, MISSING)
    for attribute in attributes:
        is_package, found = hasattr(found, "__path__"), getattr(found, attribute, MISSING)
        if found is MISSING and is_package and attribute != attributes[-1]:
            return  # The program has yet to import this module of the package.
    if found is MISSING:
        raise ValueError(f"per_node names {name!r}, but there is no such global variable")


def _is_the_scripts(code: object) -> bool:
    """Whether the script has defined this code. In a module, such code must be a patch."""
    if isinstance(code, types.FunctionType):
        return module_of(code) in SCRIPT_NAMES
    return isinstance(code, type) and code.__module__ in SCRIPT_NAMES


def _attributes_of(kind: type) -> Iterator[str]:
    for name, value in list(vars(kind).items()):
        if not is_special(name) or isinstance(value, types.FunctionType):
            yield name


def _places_by_value(code: types.FunctionType | type) -> Iterator[VariablePath]:
    if isinstance(code, type):
        yield from (VariablePath("class", token_of(code), name) for name in _attributes_of(code))
    elif module := module_of(code):
        for name in sorted(bytecode.names_in(code.__code__).globals & code.__globals__.keys()):
            if not is_special(name):
                yield VariablePath("globals", module, name)
