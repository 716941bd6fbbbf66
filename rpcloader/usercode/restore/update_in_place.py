"""Gives an object the contents of another, so that all that refers to it sees them."""

import argparse
import dataclasses
import types
from collections import OrderedDict
from typing import Any, cast

import numpy as np
import torch

from rpcloader.payload.buffers.tensors import is_ordinary
from rpcloader.payload.object_graph import attributes_of, is_a
from rpcloader.payload.variable_paths import is_code

_CONTAINERS = (OrderedDict, dict, set, list)


def overwrite(present: Any, value: Any) -> bool:
    """False, with nothing changed, for a type that may have state which can't be reached."""
    kind = type(present)
    if kind is not type(value) or is_code(value):
        return False
    if issubclass(kind, np.ndarray | torch.Tensor):
        return _overwrite_array(present, value)
    # The base's own methods, since a configuration class may refuse changes.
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


def keep_own_field(own: Any, trainers: Any, field: tuple[object, ...]) -> tuple[object, object]:
    """Copies one field, given by its keys or attribute names, from `own` into `trainers`.

    Returns what that had there, and what it has now. Raises LookupError if either lacks it.
    """
    for key in field[:-1]:
        own, trainers = _entries(own)[key], _entries(trainers)[key]
    replaced, kept = _entries(trainers)[field[-1]], _entries(own)[field[-1]]
    dict.__setitem__(_entries(trainers), field[-1], kept)
    if is_a(trainers, dict) and field[-1] in attributes_of(trainers):
        attributes_of(trainers)[str(field[-1])] = kept  # EasyDict and the like keep both.
    return replaced, kept


def _entries(holder: Any) -> dict[Any, Any]:
    if is_a(holder, dict):
        return cast(dict[Any, Any], holder)
    kind = type(holder)
    is_record = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
    # Any other class may have derived more attributes from the one that is asked for.
    has_only_fields = is_record or kind in (types.SimpleNamespace, argparse.Namespace)
    return attributes_of(holder) if has_only_fields else {}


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
