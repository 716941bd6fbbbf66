"""Pickles any object, with the bytes of its tensors and arrays kept out of the pickle."""

import io
import pickle
import types
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch

from rpcloader.wire import flat
from rpcloader.wire.messages import Parcel
from rpcloader.wire.requests import Batch
from rpcloader.wire.tensors import Buffer, Reduction, Storage, reduce_array, reduce_tensor

# Each buffer has an entry in a control message. Beyond this many, they go inside the pickle.
_MAX_BUFFERS = 100_000
# Marks the commonest request, whose pickle then needs no class looked up on either side.
_PLAIN_BATCH = b"B"

# Classes that travel by value are known on both sides by a token. Sent back by value, they would
# make cloudpickle overwrite the methods of the trainer's own class with copies.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Packed:
    head: bytes
    buffers: list[Buffer] = field(default_factory=list)
    # The classes in it that travel by value, kept alive for the results that will name them.
    classes: tuple[type, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        classes = {_tokens[kind]: _pickle_class(kind) for kind in self.classes}
        return _restore_packed, (self.head, self.buffers, classes)

    @property
    def size(self) -> int:
        size = len(self.head)
        for buffer in self.buffers:
            size += len(buffer.data)
        return size

    def parcel(self) -> Parcel:
        return Parcel(self.head, [bytearray(buffer.data.data) for buffer in self.buffers])

    def snapshot(self) -> "Packed":
        """A copy that later changes to the original tensors can't reach."""
        buffers = [Buffer(buffer.data.copy()) for buffer in self.buffers]
        return Packed(self.head, buffers, self.classes)

    def same_bytes(self, other: "Packed") -> bool:
        return self.head == other.head and all(
            np.array_equal(mine.data, theirs.data)
            for mine, theirs in zip(self.buffers, other.buffers, strict=True)
        )


def _pickle_class(kind: type) -> bytes:
    try:
        return pickle.dumps(kind)  # By name, so that a spawned process finds its own.
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(kind))


def _restore_packed(head: bytes, buffers: list[Buffer], classes: dict[str, bytes]) -> Packed:
    found = {token: _classes.get(token) or pickle.loads(data) for token, data in classes.items()}
    for token, kind in found.items():
        _register(token, kind)
    return Packed(head, buffers, tuple(found.values()))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What both directions share: tensors and arrays set aside."""

    # Keep a view that overlaps itself (expand, unfold) as it is, where that takes fewer bytes.
    compact = False

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._aside = _Aside()
        super().__init__(self._file, protocol=5, buffer_callback=self._aside.stays_in_band)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (kind is types.FunctionType or kind is type) and _is_ours(obj):
            return NotImplemented  # By name, without cloudpickle's slow check that this works.
        reduction = None
        if issubclass(kind, torch.Tensor):
            reduction = reduce_tensor(obj, self._aside.add, self.compact)
        elif kind is np.ndarray:
            reduction = reduce_array(obj, self._aside.add)
        return reduction or self.reduce_other(obj)

    def reduce_other(self, obj: Any) -> Any:
        return super().reducer_override(obj)

    def packed(self) -> Packed:
        return Packed(self._file.getvalue(), self._aside.buffers)


def _is_ours(obj: Any) -> bool:
    return str(obj.__module__).startswith("rpcloader.") and "<" not in obj.__qualname__


class _Aside:
    """Apart from the pickler, as a reference cycle would keep every batch alive until collected."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._placeholder: pickle.PickleBuffer | None = None

    def add(self, buffer: Buffer) -> object:
        if len(self.buffers) >= _MAX_BUFFERS:
            return bytearray(buffer.data.data)
        self.buffers.append(buffer)
        self._placeholder = pickle.PickleBuffer(bytearray())
        return self._placeholder

    def stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        # Other libraries' buffers may hold anything, so they stay on the encrypted channel.
        return buffer is not self._placeholder


class _ResultPickler(_Pickler):
    def reduce_other(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _tokens:
            return _class_for, (_tokens[obj],)
        return super().reduce_other(obj)


def _class_for(token: str) -> type:
    return _classes[token]


def _register(token: str, kind: type) -> None:
    _tokens[kind] = token
    _classes[token] = kind


class RequestPickler(_Pickler):
    """Packs one object for a node, and notes the code that it refers to."""

    compact = True

    def __init__(self, replace: Callable[[Any], Reduction | None] | None = None) -> None:
        super().__init__()
        self._replace = replace
        self._by_value: list[type] = []
        self.functions_by_value: list[types.FunctionType] = []

    def reduce_other(self, obj: Any) -> Any:
        if self._replace and (replacement := self._replace(obj)):
            return replacement
        reduction = super().reduce_other(obj)
        if reduction is not NotImplemented:
            if isinstance(obj, types.FunctionType):
                self.functions_by_value.append(obj)
            elif obj.__module__ != "builtins":
                self._by_value.append(obj)
        return reduction

    def pack(self, obj: object) -> Packed:
        self.dump(obj)
        if self._by_value:
            for kind in self._by_value:
                if kind not in _tokens:
                    _register(uuid.uuid4().hex, kind)
            # A second pickle in the same stream, which refers to the classes through the memo.
            self.dump([(_tokens[kind], kind) for kind in self._by_value])
        packed = self.packed()
        packed.classes = tuple(self._by_value)
        return packed


def pack_request(obj: object) -> Packed:
    return RequestPickler().pack(obj)


def pack_batch(seed: int, indices: Any) -> Packed:
    """A Batch request, which the sampler's later changes to `indices` can't reach."""
    if type(indices) is list and set(map(type, indices)) == {int}:
        return Packed(_PLAIN_BATCH + pickle.dumps((seed, indices)))
    return pack_request(Batch(seed, indices)).snapshot()


def unpack_request(head: bytes, buffers: Sequence[Storage]) -> Any:
    if head.startswith(_PLAIN_BATCH):
        return Batch(*pickle.loads(head[len(_PLAIN_BATCH) :]))
    file = io.BytesIO(head)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    obj = unpickler.load()
    if file.tell() < len(head):
        for token, kind in unpickler.load():
            _register(token, kind)
    return obj


def pack_result(obj: object) -> Packed:
    if described := flat.pack(obj):
        return Packed(*described)
    pickler = _ResultPickler()
    pickler.dump(obj)
    return pickler.packed()


def unpack_result(head: bytes | bytearray, buffers: Sequence[Storage]) -> Any:
    if head.startswith(flat.PREFIX):
        return flat.unpack(head, buffers)
    return pickle.loads(head, buffers=buffers)
