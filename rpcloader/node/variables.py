"""Gives the user's global variables and class attributes the values that they have in the trainer.

A value is assigned only if it differs from the last one received, or at first from what the import
gave. So what a constructor has done to a variable here lasts until the trainer changes it.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rpcloader.errors import RpcLoaderWarning
from rpcloader.wire.codec import classes_by_token, unpack_request
from rpcloader.wire.digests import digest_if_possible
from rpcloader.wire.variables import Place, Variable, data_in, namespaces

# A larger value that comes with a step's functions is assigned without being compared.
_MAX_COMPARED_BYTES = 1 << 20
_MISSING = object()

_received: dict[Place, int | None] = {}
# Each waits for its module, which the dataset may never need.
_pending: dict[Place, tuple[Callable[[], object], bool]] = {}


def receive(variables: list[Variable]) -> None:
    for variable in variables:
        buffers = [bytearray(buffer.data) for buffer in variable.buffers]
        unpack = functools.cache(functools.partial(unpack_request, variable.head, buffers))
        _pending.update(dict.fromkeys(variable.places, (unpack, variable.is_local)))
    assign_pending()


def assign_pending() -> None:
    """Not to be called in the middle of an import: a value may name any of the user's classes."""
    for place in list(_pending):
        if place in _pending and (holder := _holder(place)) is not None:
            _assign(place, holder, *_pending.pop(place))


def forget_module(name: str) -> None:
    for table in (_received, _pending):
        for place in [place for place in table if place[:2] == ("module", name)]:
            del table[place]


def _holder(place: Place) -> object:
    roots = {"module": sys.modules, "globals": namespaces, "class": classes_by_token()}
    return place.holder_in(roots[place.kind].get(place.owner))


def _assign(place: Place, holder: object, unpack: Callable[[], object], is_local: bool) -> None:
    try:
        value = unpack()
    except Exception as error:
        _warn(f"the trainer's value of {place} can't be unpickled on a node ({error!r})")
        return
    if place not in _received:
        present = vars(holder).get(place.name, _MISSING)
        _received[place] = None if present is _MISSING else _digest(present)
    if not _is_news(place, _digest(value)):
        return
    if is_local:
        _warn(f"{place} comes from the environment or the files, and differs on a node")
    else:
        setattr(holder, place.name, value)


def _warn(finding: str) -> None:
    warnings.warn(
        f"{finding}. The node's own value is used. To choose, pass the value as an argument, or "
        "compute it inside the function that needs it.",
        RpcLoaderWarning,
        stacklevel=1,
    )


def _digest(value: object) -> int | None:
    # Always with a limit, which keeps the form of the pickle the same as in unpack_step.
    return digest_if_possible(value, sys.maxsize)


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
        if before.get(place, _MISSING) is not value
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
