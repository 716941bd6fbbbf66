"""A short cut for the usual batch: a list, tuple or dict of ordinary tensors, and nothing else.

Describing one takes a fraction of the time that pickling does, which counts when batches are tiny.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from rpcloader.payload.buffers.tensors import (
    DTYPE_NAMES,
    Buffer,
    Storage,
    dense_buffer,
    is_ordinary,
    rebuild_strided,
)

# No pickle starts with this byte.
PREFIX = b"F"
_CONTAINERS = (list, tuple, dict)
_MAX_TENSORS = 1000

_Head = tuple[int, list[str], list[tuple[str, tuple[int, ...], tuple[int, ...]]]]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Head).decode


def pack(batch: Any) -> tuple[bytes, list[Buffer]] | None:
    kind = type(batch)
    if kind not in _CONTAINERS or len(batch) > _MAX_TENSORS:
        return None
    keys, tensors = (list(batch), batch.values()) if kind is dict else ([], batch)
    layouts, buffers = [], []
    for tensor in tensors:
        if not _is_just_its_bytes(tensor):
            return None
        shape = tuple(tensor.shape)
        layouts.append((DTYPE_NAMES[tensor.dtype], shape, tensor.stride()))
        buffers.append(dense_buffer(tensor, shape))
    # Only pickle can keep a tensor that appears twice as one object, or take keys of other types.
    if len(set(map(id, tensors))) < len(buffers) or (keys and not all(map(_is_name, keys))):
        return None
    return PREFIX + _encode((_CONTAINERS.index(kind), keys, layouts)), buffers


def _is_name(key: object) -> bool:
    return type(key) is str and key.isascii()


def _is_just_its_bytes(tensor: Any) -> bool:
    return (
        is_ordinary(tensor)
        and not vars(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def unpack(head: bytes | bytearray, buffers: Sequence[Storage]) -> Any:
    index, keys, layouts = _decode(head[len(PREFIX) :])
    tensors = [
        rebuild_strided(data, dtype, shape, strides, False)
        for data, (dtype, shape, strides) in zip(buffers, layouts, strict=True)
    ]
    kind = _CONTAINERS[index]
    if kind is dict:
        return dict(zip(keys, tensors, strict=True))
    return tuple(tensors) if kind is tuple else tensors
