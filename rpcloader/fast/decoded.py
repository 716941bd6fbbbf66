"""Decoded pixels in the node's memory cache, and the rule for which are worth keeping.

Keeping an image costs about half of what decoding it does. So it is kept only when the node sees it
for the second time, and data that is read once costs next to nothing. Pixels never go to the disk
store, from which reading them would be no quicker than decoding.
"""

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from rpcloader.cache import node_cache
from rpcloader.cache.stores import record
from rpcloader.cache.stores.memory import CacheCounter
from rpcloader.fast import switch

PATH = "decoding"
# A smaller image is decoded in about the time of a lookup.
MIN_PIXEL_BYTES = 48 << 10
_SAMPLED_BYTES = 256

_counts = [0, 0]
# The number of requests so far that could as well have gone to another worker.
unordered_requests = 0


def begin_unordered_request() -> None:
    global unordered_requests
    unordered_requests += 1


def is_on() -> bool:
    cache = node_cache.current
    return cache is not None and cache.memory.allowed_bytes > 0 and switch.is_on(PATH)


def key_of(*parts: object) -> bytes:
    return hashlib.sha256(repr(("decoded", *parts)).encode()).digest()


def get(
    key: bytes, allocate: record.Allocate, is_fresh: record.IsFresh = bool
) -> list[memoryview] | None:
    cache = node_cache.current
    return cache.memory.get(key, cache.session, allocate, is_fresh) if cache else None


def is_wanted(key: bytes, size: int) -> bool:
    """Notes a miss of `key`, and says whether to keep about `size` bytes for it."""
    cache = node_cache.current
    return bool(cache and cache.memory.has_seen(key) and cache.memory.has_spare_room(size))


def put(key: bytes, parts: Sequence[memoryview]) -> None:
    if cache := node_cache.current:
        try:
            cache.memory.put(key, cache.session, parts)
        except OSError as error:
            switch.switch_off(PATH, f"the node's cache can't be written to ({error})")


def count(is_hit: bool) -> None:
    _counts[not is_hit] += 1
    if cache := node_cache.current:
        cache.memory.count(CacheCounter.HITS if is_hit else CacheCounter.MISSES)


def take_counts() -> tuple[int, int]:
    """The hits and misses since the last call."""
    hits, misses = _counts
    _counts[:] = 0, 0
    return hits, misses


def _hint(size: int, end: bytes, decoder: tuple[object, ...]) -> bytes:
    return hashlib.sha256(b"%a%b" % ((size, decoder), end)).digest()


class EncodedImage(NamedTuple):
    """An image's entry. A hit needs the SHA-256 of all of the encoded bytes to be the entry's.

    The entry is found by the file's size and a few of its bytes, so a miss needs no digest of all.
    Two files that agree in those would only take turns in the cache.
    """

    key: bytes
    size: int
    read: Callable[[], bytes | memoryview]

    @classmethod
    def in_memory(cls, data: memoryview, *decoder: object) -> "EncodedImage":
        key = _hint(len(data), bytes(data[-_SAMPLED_BYTES:]), decoder)
        return cls(key, len(data), lambda: data)

    @classmethod
    def in_file(cls, file: IO[bytes], *decoder: object) -> "EncodedImage":
        """Leaves the position of `file` as it is. It is a `BytesIO`, or has a descriptor."""
        if type(file) is io.BytesIO:
            return cls.in_memory(memoryview(file.getvalue()), *decoder)
        fd = file.fileno()
        size = os.fstat(fd).st_size
        end = os.pread(fd, _SAMPLED_BYTES, max(0, size - _SAMPLED_BYTES))
        return cls(_hint(size, end, decoder), size, lambda: os.pread(fd, size + 1, 0))

    def digest(self) -> bytes | None:
        """None if it can't be read whole. Some file systems give a wrong size, such as 0."""
        try:
            data = self.read()
        except OSError:
            return None  # The decoder reads it next, and has its own way to report that.
        return hashlib.sha256(data).digest() if len(data) == self.size else None

    def get(self, allocate: Callable[[int], memoryview]) -> tuple[memoryview, memoryview] | None:
        """The note and the pixels that were kept, the latter in memory from `allocate`."""

        def allocate_parts(sizes: Sequence[int]) -> list[memoryview]:
            return [*(memoryview(bytearray(size)) for size in sizes[:-1]), allocate(sizes[-1])]

        parts = get(self.key, allocate_parts, lambda parts: bytes(parts[0]) == self.digest())
        count(parts is not None)
        return (parts[1], parts[2]) if parts else None

    def put(self, digest: bytes, note: bytes, pixels: memoryview) -> None:
        """`digest` is from before the decoding. A file that has changed since is not kept."""
        if digest == self.digest():
            put(self.key, [memoryview(digest), memoryview(note), pixels])
