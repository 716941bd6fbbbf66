"""Packs a sample for another worker, whose `collate_fn` must see no difference."""

import enum
import types
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rpcloader.payload.buffers.tensors import is_ordinary
from rpcloader.payload.pickling import Payload, ResultPickler

_PICKLED_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, np.dtype)


class KnownByIdentity(Exception):
    """The sample holds an object that `collate_fn` could compare with `is`."""


def pack_sample(sample: object, known_ids: Container[int], limit_bytes: float) -> Payload:
    pickler = _SamplePickler(limit_bytes)
    pickler.known_ids = known_ids
    pickler.dump(sample)
    return pickler.payload()


class _SamplePickler(ResultPickler):
    """Keeps the strides of views, since the order of a sum, and so its last bit, follows them."""

    compact = True
    known_ids: Container[int] = ()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is object or (id(obj) in self.known_ids and not issubclass(kind, _PICKLED_BY_NAME)):
            raise KnownByIdentity
        if kind is np.ndarray and not (obj.flags.forc or obj.dtype.hasobject):
            return _array_with_strides, (obj.copy(), obj.strides)
        if is_ordinary(obj) and not vars(obj) and _has_gaps(obj):
            return _tensor_with_strides, (obj.contiguous(), obj.stride())
        return super().reducer_override(obj)


def _has_gaps(tensor: torch.Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 0 < tensor.numel() <= sum((length - 1) * step for length, step in steps)


def _tensor_with_strides(values: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


def _array_with_strides(values: NDArray[Any], strides: tuple[int, ...]) -> NDArray[Any]:
    reaches = [(length - 1) * step for length, step in zip(values.shape, strides, strict=True)]
    memory = np.empty(sum(map(abs, reaches)) + values.itemsize, np.uint8)
    first = -sum(reach for reach in reaches if reach < 0)
    array: NDArray[Any] = np.ndarray(values.shape, values.dtype, memory, first, strides)
    array[...] = values
    return array
