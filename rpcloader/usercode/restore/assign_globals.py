"""Gives the user's global variables and class attributes the values that they have in the trainer.

A value is assigned only if it differs from the last one received, or at first from what the import
gave. So what a constructor has done to a variable here lasts until the trainer changes it.
"""

import functools
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from rpcloader.errors import DatasetMismatchError, RpcLoaderWarning
from rpcloader.introspection.functions import data_in, innermost, is_code, layers_of
from rpcloader.payload.buffers.tensors import is_ordinary
from rpcloader.payload.comparison.checksums import checksum_if_possible
from rpcloader.payload.comparison.outline import Outline
from rpcloader.payload.pickling import classes_by_token, unpack_request
from rpcloader.payload.variables import MISSING, NoValue, SentVariable, VariablePath
from rpcloader.usercode.library_settings import is_configuration
from rpcloader.usercode.restore import library_state

# Larger values are assigned without being compared. The first limit is for those that come with a
# step's functions.
_MAX_COMPARED_BYTES = 1 << 20
_MAX_COMPARED_VARIABLE_BYTES = 1 << 30

_received: dict[VariablePath, int | None] = {}
_imported: dict[VariablePath, object] = {}
# Each of these variables waits for its module, which the dataset may never import.
_pending: dict[VariablePath, tuple[Callable[[], Any], SentVariable]] = {}
# By the name of a module of the trainer's, the globals that its functions share in all steps.
_namespaces: dict[str, types.ModuleType] = {}
_CONTAINERS = (OrderedDict, dict, set, list)


def shared_globals(module: str, names: dict[str, object]) -> dict[str, object]:
    """A function that travels by value in a build step gets its globals from this function."""
    namespace = vars(_namespaces.setdefault(module, types.ModuleType(module)))
    namespace.update(names)
    return namespace


def receive(variables: list[SentVariable]) -> None:
    for variable in variables:
        buffers = [bytearray(buffer.data) for buffer in variable.buffers]
        unpack = functools.partial(unpack_request, variable.head, buffers)
        if variable.holds_code:
            unpack = functools.partial(unpack_step, unpack)
        _pending.update(dict.fromkeys(variable.places, (functools.cache(unpack), variable)))
    _assign_each(_pending)


def assign_pending() -> None:
    """Assigns waiting variables. Call it after an import, as a value may name its classes."""
    # A library may be importing the user's module, and can't be given its settings until that is
    # done.
    _assign_each([where for where in _pending if where.kind != "library"])


def _assign_each(places: Iterable[VariablePath]) -> None:
    for where in sorted(places):  # Sorting puts a class before its attributes.
        if where in _pending and (holder := _holder(where)) is not None:
            _assign(where, holder, *_pending.pop(where))


def forget_module(name: str) -> None:
    for table in (_received, _imported, _pending):
        for where in [where for where in table if where[:2] == ("module", name)]:
            del table[where]


def _holder(where: VariablePath) -> object:
    """Returns the object that has the variable, or None if that doesn't exist here yet."""
    if where.kind == "library":
        return library_state if library_state.is_installed(where.path) else None
    roots = {"module": sys.modules, "globals": _namespaces, "class": classes_by_token()}
    return where.holder_in(roots[where.kind].get(where.owner))


def _assign(
    where: VariablePath, holder: object, unpack: Callable[[], Any], variable: SentVariable
) -> None:
    try:
        value = unpack()
    except Exception as error:
        finding = f"the trainer's value of {where} can't be unpickled on a node ({error!r})"
        if where.kind != "library" or is_configuration(where):
            raise _mismatch(where, finding) from error
        # Packages add their classes to these registries on import, used by the dataset or not.
        warnings.warn(
            f"{finding}. Set it in WorkerPool(setup=...).", RpcLoaderWarning, stacklevel=1
        )
        return
    if where.kind == "library":
        library_state.receive(where.path, value)
        return
    present = where.value_in(holder)
    if isinstance(value, Outline):
        if (part := value.first_difference(Outline.of(present))) is not None:
            raise _mismatch(where, f"{where} can't be pickled, and {where}{part} differs on a node")
        return
    if isinstance(value, NoValue):
        _received.pop(where, None)
        _set(where, holder, value if value is MISSING else _imported.get(where, present))
        return
    if variable.is_shared:
        _received[where] = _checksum(value)
        _set(where, holder, value)
        return
    if where not in _received:
        if _is_the_same_definition(present, value):
            return
        _received[where] = None if present is MISSING else _checksum(present)
    if not _is_news(where, _checksum(value)) or value is present:
        return
    if not (variable.in_place and _overwrite(present, value)):
        _set(where, holder, value)


def _set(where: VariablePath, holder: object, value: object) -> None:
    present = where.value_in(holder)
    if value is not present:
        _imported.setdefault(where, present)
        if value is MISSING:
            delattr(holder, where.name)
        else:
            setattr(holder, where.name, value)


def _is_the_same_definition(present: object, value: object) -> bool:
    """Whether `value` is just a copy of `present`, as comes for code with no name to import by."""
    if present is value:
        return True
    if isinstance(present, type) and isinstance(value, type):
        return value in classes_by_token().values() and repr(present) == repr(value)
    mine, theirs = innermost(present), innermost(value)
    return (
        isinstance(mine, types.FunctionType)
        and isinstance(theirs, types.FunctionType)
        and (mine.__code__, mine.__closure__) == (theirs.__code__, None)
        and not (mine.__defaults__ or mine.__kwdefaults__)
        and len(layers_of(present)) == len(layers_of(value))
    )


def _mismatch(where: VariablePath, finding: str) -> DatasetMismatchError:
    return DatasetMismatchError(
        f"{finding}. Keep the settings that the dataset needs in a variable of their own. Or, if "
        f'each node may keep what its own import makes, pass WorkerPool(per_node=["{where}"]).'
    )


def _checksum(value: object) -> int | None:
    # A limit is always given, which keeps the form of the pickle the same as in unpack_step.
    return checksum_if_possible(value, _MAX_COMPARED_VARIABLE_BYTES)


def _is_news(where: VariablePath, checksum: int | None) -> bool:
    last, _received[where] = _received.get(where), checksum
    return checksum is None or checksum != last


def unpack_step(unpack: Callable[[], Any]) -> Any:
    """Unpickles a step, and keeps this node's values of the variables that the trainer left alone.

    Code that travels by value brings its variables again with every step that mentions it.
    """
    before = {where: value for where, _, value in _of_code_by_value()}
    step = unpack()
    arrived = [
        (where, holder, checksum_if_possible(value, _MAX_COMPARED_BYTES))
        for where, holder, value in _of_code_by_value()
        if before.get(where, MISSING) is not value
    ]
    for where, holder, checksum in arrived:
        if not _is_news(where, checksum) and where in before:
            setattr(holder, where.name, before[where])
    return step


def _of_code_by_value() -> Iterator[tuple[VariablePath, object, object]]:
    for module, namespace in list(_namespaces.items()):
        for name, value in data_in(namespace):
            yield VariablePath("globals", module, name), namespace, value
    for token, kind in list(classes_by_token().items()):
        for name, value in data_in(kind):
            yield VariablePath("class", token, name), kind, value


def _overwrite(present: Any, value: Any) -> bool:
    """Gives `present` the contents of `value`, so that all references to it see them.

    Returns False, with nothing changed, for a type whose state may be out of our reach.
    """
    kind = type(present)
    if kind is not type(value) or is_code(value):
        return False
    if issubclass(kind, np.ndarray | torch.Tensor):
        return _overwrite_array(present, value)
    # We use the built-in base's methods, since a configuration class may refuse changes.
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    if base:
        base.clear(present)
        (base.extend if base is list else base.update)(present, value)
    elif not _is_just_its_attributes(kind):
        return False
    if kind.__dictoffset__ and vars(present) is not present:
        vars(present).clear()
        vars(present).update(vars(value))
    return True


def _overwrite_array(present: Any, value: Any) -> bool:
    is_writable = present.flags.writeable if type(present) is np.ndarray else is_ordinary(present)
    if not is_writable or (present.shape, present.dtype) != (value.shape, value.dtype):
        return False
    present[...] = value
    return True


def _is_just_its_attributes(kind: type) -> bool:
    custom = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__slots__")
    return kind is types.SimpleNamespace or (
        kind.__dictoffset__ != 0
        and not any(vars(base).get(name) for base in kind.__mro__[:-1] for name in custom)
    )
