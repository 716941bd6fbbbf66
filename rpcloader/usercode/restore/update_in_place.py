"""Gives an object the contents of another, so that all that refers to it sees them."""

import types
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from rpcloader.introspection.functions import is_code
from rpcloader.payload.buffers.tensors import is_ordinary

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
