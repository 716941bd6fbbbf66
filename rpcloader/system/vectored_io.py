"""Reads or writes many buffers whole, with system calls that may each move only a part."""

import os
from collections.abc import Callable, Iterable
from functools import partial

# Every POSIX system that we run on takes at least this many buffers in one call.
_MAX_VECTORS = 1024


def move_all(
    views: Iterable[memoryview], call: Callable[[list[memoryview], int], int], offset: int = 0
) -> bool:
    """Repeats `call` until every byte has moved. Returns False if a call moved none.

    `call` gets the views that are left and their offset, and returns how many bytes it has moved.
    """
    left, done = list(filter(len, views)), 0
    while done < len(left):
        count = call(left[done : done + _MAX_VECTORS], offset)
        if not count:
            return False
        offset += count
        while done < len(left) and count >= len(left[done]):
            count -= len(left[done])
            done += 1
        if count:
            left[done] = left[done][count:]
    return True


def write_at(fd: int, offset: int, views: Iterable[memoryview]) -> None:
    if not move_all(views, partial(os.pwritev, fd), offset):
        raise OSError("a write to a file made no progress")


def read_at(fd: int, offset: int, views: Iterable[memoryview]) -> None:
    if not move_all(views, partial(os.preadv, fd), offset):
        raise EOFError("a file ended before all of the expected bytes were read")
