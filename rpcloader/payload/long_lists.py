"""Packs a dataset's long lists of constants once, and afterwards only checks them.

A list of millions of (path, label) pairs takes many seconds to pickle, and the pickler's memo
needs about as much memory as the list itself. So such a list is pickled in compressed chunks.

Constants can't change, and we hold on to those that we have packed, so no other object can take
the place of one in memory. A list whose items are the very same objects is therefore unchanged.
"""

import operator
import pickle
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PosixPath, PurePosixPath
from typing import Any

import numpy as np

from rpcloader.payload.buffers.allocators import Bytes

_CHUNK_ITEMS = 1 << 14
_FEWEST_ITEMS = 4 * _CHUNK_ITEMS
_MAX_NESTED_TUPLES = 3
_TRIAL_BYTES = 32 << 10
# Subclasses don't count, since their instances may have attributes.
_CONSTANT_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, PosixPath, PurePosixPath}
    | {np.dtype(code).type for code in "?bhilqBHILQefd"}
)


class _PackedList:
    """Stands for a list or a tuple in a pickle, and is unpickled as an equal one."""

    def __init__(self, kind: type, items: tuple[object, ...], chunks: list[Bytes]) -> None:
        self._kind, self._items, self._chunks = kind, items, chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._kind, self._chunks)

    def stands_for(self, sequence: Sequence[object]) -> bool:
        """Compares by identity. Equality would miss a label that has changed from 1 to 1.0."""
        is_alike = type(sequence) is self._kind and len(sequence) == len(self._items)
        return is_alike and all(map(operator.is_, sequence, self._items))


class LongLists:
    """The long lists that one pickler meets. `earlier` are those of the last pickle of that object.

    Lists are matched with the earlier ones by their order, since `__getstate__` may copy them.
    """

    def __init__(self, earlier: "LongLists | None" = None) -> None:
        self._packed: list[_PackedList] = []
        self._earlier: Iterator[_PackedList] = iter(earlier._packed if earlier else ())
        # By their ids. Each list is kept here so that a later one can't have the same id.
        self._met: dict[int, tuple[object, _PackedList | None]] = {}

    def persistent_id(self, obj: Any) -> _PackedList | None:
        """Serves as the pickler's method of this name, the only one that it calls for a list."""
        kind = type(obj)
        if (kind is not list and kind is not tuple) or len(obj) < _FEWEST_ITEMS:
            return None
        if id(obj) not in self._met:
            self._met[id(obj)] = obj, self._stand_in_for(obj)
        return self._met[id(obj)][1]

    def finish(self) -> None:
        """Lets go of all that the next pickle won't need."""
        self._earlier = iter(())
        self._met.clear()

    def _stand_in_for(self, sequence: Sequence[object]) -> _PackedList | None:
        # A few items from all over the list rule out most that can't be packed, and cost little.
        if not _are_constants(sequence[::_CHUNK_ITEMS]):
            return None
        packed = next(self._earlier, None)
        if packed is None or not packed.stands_for(sequence):
            packed = _pack(sequence)
        if packed:
            self._packed.append(packed)
        return packed


def _pack(sequence: Sequence[object]) -> _PackedList | None:
    """Returns None if any item is not a constant."""
    items, chunks = tuple(sequence), []
    for start in range(0, len(items), _CHUNK_ITEMS):
        chunk = items[start : start + _CHUNK_ITEMS]
        if not _are_constants(chunk):
            return None
        chunks.append(np.frombuffer(_compressed(pickle.dumps(chunk, protocol=5)), np.uint8))
    return _PackedList(type(sequence), items, chunks)


def _compressed(data: bytes) -> bytes:
    """Only frames data that a trial can't halve. Compressing gigabytes of JPEGs takes minutes."""
    trial = data[:_TRIAL_BYTES]
    return zlib.compress(data, level=int(2 * len(zlib.compress(trial, level=1)) < len(trial)))


def _are_constants(items: Sequence[Any]) -> bool:
    for _ in range(_MAX_NESTED_TUPLES + 1):
        others = set(map(type, items)) - _CONSTANT_TYPES
        if others != {tuple}:
            return not others
        items = list(chain.from_iterable([item for item in items if type(item) is tuple]))
    return False


def _unpack(kind: type, chunks: list[Bytes]) -> object:
    return kind(chain.from_iterable(pickle.loads(zlib.decompress(each.data)) for each in chunks))


class RequestUnpickler(pickle.Unpickler):
    """Reads a pickle that may hold long lists."""

    def persistent_load(self, unpacked: Any) -> Any:
        return unpacked
