"""Notices a change to shared arrays that may be too large to compare for every batch.

torch counts the writes to a tensor, and a sample of an array shows a write to much of it. Only a
comparison shows a write to a few items through NumPy or ctypes, or by another process.
"""

import bisect
import ctypes
import itertools
import math
import time
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# The smallest of the arrays are compared for every batch, up to this total.
_MAX_ALWAYS_COMPARED_BYTES = 1 << 20
# The others are compared at any sign of a write, and for this share of the time.
_SHARE_OF_TIME = 0.05
# One such sign is a change at random places. Each array gets its part of the total, within bounds.
_TOTAL_PLACES, _MIN_PLACES, _MAX_PLACES = 1 << 16, 4, 512


def checksum_of_items(items: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(items).view(np.uint8).data)


class _Sample:
    """Eight bytes at each of some random places in every array, whatever the size of its items.

    They are read by address in a single call, as a dataset may hold thousands of arrays.
    """

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self._arrays = arrays  # This keeps the addresses valid.
        count = min(max(_TOTAL_PLACES // len(arrays), _MIN_PLACES), _MAX_PLACES)
        draws, addresses = np.random.default_rng(0), []
        for items in arrays:
            places = draws.integers(items.nbytes, size=count)
            indices = np.unravel_index(places, (*items.shape, items.itemsize))
            addresses.append(items.ctypes.data + np.dot((*items.strides, 1), indices))
        # An aligned word never reaches into another page, which might not be mapped.
        words = np.unique(np.concatenate(addresses) // 8)
        self._offsets: NDArray[np.int64] = words - words[0]
        span = (ctypes.c_uint64 * int(self._offsets[-1] + 1)).from_address(int(words[0]) * 8)
        self._span: NDArray[np.uint64] = np.frombuffer(memoryview(span), np.uint64)

    def read(self) -> bytes:
        return self._span[self._offsets].tobytes()


class LargeArrays:
    def __init__(
        self, arrays: Iterable[tuple[NDArray[Any], int]], tensors: Iterable[torch.Tensor | None]
    ) -> None:
        """`arrays` are paired with the checksums that they must keep."""
        self._arrays = sorted(arrays, key=lambda pair: pair[0].nbytes)
        self._tensors = [each for each in tensors if each is not None and not each.is_inference()]
        totals = list(itertools.accumulate(items.nbytes for items, _ in self._arrays))
        self._always_compared = bisect.bisect(totals, _MAX_ALWAYS_COMPARED_BYTES)
        others = [items for items, _ in self._arrays[self._always_compared :]]
        self._sample = _Sample(others) if others else None
        self._signs: object = None
        self._due_at = -math.inf

    def first_changed(self, now: bool = False) -> NDArray[Any] | None:
        """With `now`, all the arrays are compared whatever that costs."""
        signs = sum(each._version for each in self._tensors), self._sample and self._sample.read()
        began = time.monotonic()
        is_due = now or signs != self._signs or began >= self._due_at
        for items, checksum in self._arrays if is_due else self._arrays[: self._always_compared]:
            if checksum_of_items(items) != checksum:
                self._due_at = -math.inf
                return items
        if is_due:
            self._signs, self._due_at = signs, began + (time.monotonic() - began) / _SHARE_OF_TIME
        return None
