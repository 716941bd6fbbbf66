"""Gives the user's global variables and class attributes the values that they have in the trainer.

A value is assigned only if it differs from the last one received, or at first from what the import
gave. So what a constructor has done to a variable here lasts until the trainer changes it.
"""

import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rpcloader.errors import RpcLoaderWarning
from rpcloader.node.overwrite import overwrite
from rpcloader.wire.codec import classes_by_token, unpack_request
from rpcloader.wire.digests import digest_if_possible
from rpcloader.wire.variables import (
    MISSING,
    NoValue,
    Place,
    Variable,
    data_in,
    innermost,
    layers_of,
    namespaces,
)

# Larger values are assigned without being compared. The first limit is for those that come with a
# step's functions.
_MAX_COMPARED_BYTES = 1 << 20
_MAX_COMPARED_VARIABLE_BYTES = 1 << 30

_received: dict[Place, int | None] = {}
_imported: dict[Place, object] = {}
# Each waits for its module, which the dataset may never need.
_pending: dict[Place, tuple[Callable[[], object], bool, bool]] = {}


def receive(variables: list[Variable]) -> None:
    for places, head, buffers, is_local, in_place in variables:
        unpack = functools.partial(unpack_request, head, [bytearray(b.data) for b in buffers])
        once = functools.cache(functools.partial(unpack_step, unpack))
        _pending.update(dict.fromkeys(places, (once, is_local, in_place)))
    assign_pending()


def assign_pending() -> None:
    """Not to be called in the middle of an import: a value may name any of the user's classes."""
    for place in sorted(_pending):  # A class before its attributes.
        if place in _pending and (holder := _holder(place)) is not None:
            _assign(place, holder, *_pending.pop(place))


def forget_module(name: str) -> None:
    for table in (_received, _imported, _pending):
        for place in [place for place in table if place[:2] == ("module", name)]:
            del table[place]


def _holder(place: Place) -> object:
    roots = {"module": sys.modules, "globals": namespaces, "class": classes_by_token()}
    return place.holder_in(roots[place.kind].get(place.owner))


def _assign(
    place: Place, holder: object, unpack: Callable[[], object], is_local: bool, in_place: bool
) -> None:
    try:
        value = unpack()
    except Exception as error:
        _warn(f"the trainer's value of {place} can't be unpickled on a node ({error!r})")
        return
    present = place.value_in(holder)
    if isinstance(value, NoValue):
        _received.pop(place, None)
        _set(place, holder, value if value is MISSING else _imported.get(place, present))
        return
    if place not in _received:
        if _is_the_same_definition(present, value):
            return
        _received[place] = None if present is MISSING else _digest(present)
    if not _is_news(place, _digest(value)) or value is present:
        return
    if is_local:
        _warn(f"{place} comes from the environment or the files, and differs on a node")
    elif not (in_place and overwrite(present, value)):
        _set(place, holder, value)


def _set(place: Place, holder: object, value: object) -> None:
    present = place.value_in(holder)
    if value is not present:
        _imported.setdefault(place, present)
        if value is MISSING:
            delattr(holder, place.name)
        else:
            setattr(holder, place.name, value)


def _is_the_same_definition(present: object, value: object) -> bool:
    """For code that has no name to be imported by, and so has come as a copy."""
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


def _warn(finding: str) -> None:
    warnings.warn(
        f"{finding}. The node's own value is used. To choose, pass the value as an argument, or "
        "compute it inside the function that needs it.",
        RpcLoaderWarning,
        stacklevel=1,
    )


def _digest(value: object) -> int | None:
    # Always with a limit, which keeps the form of the pickle the same as in unpack_step.
    return digest_if_possible(value, _MAX_COMPARED_VARIABLE_BYTES)


def _is_news(place: Place, digest: int | None) -> bool:
    last, _received[place] = _received.get(place), digest
    return digest is None or digest != last


def unpack_step(unpack: Callable[[], Any]) -> Any:
    """Code that travels by value brings its variables again with every step that mentions it."""
    before = {place: value for place, _, value in _of_code_by_value()}
    step = unpack()
    arrived = [
        (place, holder, digest_if_possible(value, _MAX_COMPARED_BYTES))
        for place, holder, value in _of_code_by_value()
        if before.get(place, MISSING) is not value
    ]
    for place, holder, digest in arrived:
        if not _is_news(place, digest) and place in before:
            setattr(holder, place.name, before[place])
    return step


def _of_code_by_value() -> Iterator[tuple[Place, object, object]]:
    for module, namespace in list(namespaces.items()):
        for name, value in data_in(namespace):
            yield Place("globals", module, name), namespace, value
    for token, kind in list(classes_by_token().items()):
        for name, value in data_in(kind):
            yield Place("class", token, name), kind, value
