"""Reads or writes many buffers, with system calls that may each move only a part."""

from collections.abc import Callable, Iterable

# The least that POSIX systems take in one call.
_MAX_VECTORS = 1024


def move_all(
    views: Iterable[memoryview], call: Callable[[list[memoryview], int], int], offset: int = 0
) -> bool:
    """`call` gets what is left and its offset, and returns a count. False if that was ever 0."""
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
