"""An entry as it lies in a file: its key, the sizes of its parts, and the parts."""

import os
import struct
from collections.abc import Callable, Sequence

from rpcloader.system.vectored_io import read_at

KEY_BYTES = 32
# The key, the whole record's size and the number of parts.
_HEADER = struct.Struct(f"<{KEY_BYTES}sQQ")
# One read of this size is enough for the header and the sizes of most records.
_USUAL_FRONT_BYTES = 1024

# Such a function takes the sizes of a record's parts, and returns the memory to read them into.
Allocate = Callable[[Sequence[int]], list[memoryview]]
# A store calls this before it counts a record as used. Otherwise a stale one would stay for ever.
IsFresh = Callable[[list[memoryview]], bool]


def pack(key: bytes, parts: Sequence[memoryview]) -> tuple[int, list[memoryview]]:
    """Returns the record's size, and its pieces in order."""
    sizes = struct.pack(f"<{len(parts)}Q", *map(len, parts))
    size = _HEADER.size + len(sizes) + sum(map(len, parts))
    return size, [memoryview(_HEADER.pack(key, size, len(parts)) + sizes), *parts]


def size_at(fd: int, offset: int) -> int:
    size: int = _HEADER.unpack(os.pread(fd, _HEADER.size, offset))[1]
    return size


def read(fd: int, offset: int, key: bytes, allocate: Allocate, end: int) -> list[memoryview] | None:
    """Returns the parts of the key's record at `offset`, or None if none ends before `end`."""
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
    try:
        read_at(fd, offset + start, parts)
    except EOFError:  # The record's writer has not finished, or the file was cut short.
        return None
    return parts
