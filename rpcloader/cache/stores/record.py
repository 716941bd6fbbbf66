"""An entry as it lies in a file: its key, the sizes of its parts, and the parts."""

import os
import struct
from collections.abc import Callable, Sequence
from functools import partial

from rpcloader.system.vectored_io import move_all

KEY_BYTES = 32
# The key, the whole record's size and the number of parts.
_HEADER = struct.Struct(f"<{KEY_BYTES}sQQ")
# Enough for the header and the sizes of most records.
_USUAL_FRONT_BYTES = 1024

# Given the sizes of a record's parts, returns the memory to read them into.
Allocate = Callable[[Sequence[int]], list[memoryview]]
# A store asks this before it counts a record as used, or a stale one would never make way.
IsFresh = Callable[[list[memoryview]], bool]


def pack(key: bytes, parts: Sequence[memoryview]) -> tuple[int, list[memoryview]]:
    """The record's size, and its pieces in order."""
    sizes = struct.pack(f"<{len(parts)}Q", *map(len, parts))
    size = _HEADER.size + len(sizes) + sum(map(len, parts))
    return size, [memoryview(_HEADER.pack(key, size, len(parts)) + sizes), *parts]


def write(fd: int, offset: int, pieces: Sequence[memoryview]) -> None:
    if not move_all(pieces, partial(os.pwritev, fd), offset):
        raise OSError("a write made no progress")


def size_at(fd: int, offset: int) -> int:
    size: int = _HEADER.unpack(os.pread(fd, _HEADER.size, offset))[1]
    return size


def read(fd: int, offset: int, key: bytes, allocate: Allocate, end: int) -> list[memoryview] | None:
    """None unless there is a record of that key at `offset`, and all of it lies before `end`."""
    front = os.pread(fd, _USUAL_FRONT_BYTES, offset).ljust(_USUAL_FRONT_BYTES, b"\0")
    found, size, count = _HEADER.unpack_from(front)
    start = _HEADER.size + 8 * count
    if found != key or not start <= size <= end - offset:
        return None
    if start > len(front):
        front = os.pread(fd, start, offset).ljust(start, b"\0")
    sizes = struct.unpack_from(f"<{count}Q", front, _HEADER.size)
    if start + sum(sizes) != size:
        return None
    parts = allocate(sizes)
    return parts if move_all(parts, partial(os.preadv, fd), offset + start) else None
