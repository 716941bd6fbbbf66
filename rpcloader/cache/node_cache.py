"""The node's cache, as one of its child processes sees it."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence

from rpcloader.cache.keys import libraries
from rpcloader.cache.stores import record
from rpcloader.cache.stores.disk import DiskStore
from rpcloader.cache.stores.memory import CacheCounter, MemoryStore
from rpcloader.errors import RpcLoaderWarning


class NodeCache:
    """A child process's way to the node's stores.

    It looks in memory first, and then on the disk. A store that fails costs a miss and a warning.
    """

    def __init__(self, memory: MemoryStore, disk: DiskStore | None) -> None:
        self.memory, self._disk = memory, disk
        self.session = self.hits = self.misses = 0

    def get(
        self, key: bytes, allocate: record.Allocate, is_fresh: record.IsFresh
    ) -> list[memoryview] | None:
        try:
            if parts := self.memory.get(key, self.session, allocate, is_fresh):
                return parts
            if self._disk and (parts := self._disk.get(key, allocate, is_fresh)):
                self.memory.put(key, self.session, parts)
                return parts
        except OSError as error:
            _warn("read from", error)
        return None

    def put(self, key: bytes, parts: Sequence[memoryview]) -> None:
        try:
            self.memory.put(key, self.session, parts)
            if self._disk:
                size = sum(map(len, parts))
                if size < self._disk.room_bytes() and self._disk.room_files() > 0:
                    self.memory.count(CacheCounter.DISK_BYTES, self._disk.put(key, parts))
                else:
                    self.memory.count(CacheCounter.REFUSED_DISK_BYTES, size)
        except OSError as error:
            _warn("write to", error)

    def count(self, is_hit: bool) -> None:
        self.hits += is_hit
        self.misses += not is_hit
        self.memory.count(CacheCounter.HITS if is_hit else CacheCounter.MISSES)

    @property
    def held_bytes(self) -> int:
        """The size of the larger store, since a disk with room has every entry that memory has."""
        return max(self.memory.held_bytes, self.memory.total(CacheCounter.DISK_BYTES))


def _warn(action: str, error: OSError) -> None:
    warnings.warn(
        f"can't {action} the node's cache ({error.strerror or error}), so cached functions are "
        "called again. Check the launcher's --cache-dir.",
        RpcLoaderWarning,
        stacklevel=1,
    )


# This is None outside a node, and on a node whose cache is turned off.
current: NodeCache | None = None


def attach(memory_fd: int, disk_fd: int | None = None) -> None:
    """Called in the fork server, with the descriptors that the supervisor has given it."""
    global current
    os.set_inheritable(memory_fd, False)
    if disk_fd is not None:
        os.set_inheritable(disk_fd, False)
    current = NodeCache(MemoryStore(memory_fd), None if disk_fd is None else DiskStore(disk_fd))


def work_for(session: int) -> None:
    """Called in each new child, with the number of the trainer's session that it serves."""
    if current:
        current.session, current.hits, current.misses = session, 0, 0
        libraries.installed()  # The packages are listed once here, and forks inherit the list.


def take_counts() -> tuple[int, int, int]:
    """Returns the hits and misses since the last call, and the cache's size if it was used."""
    if current is None or not (current.hits or current.misses):
        return 0, 0, 0
    counts = current.hits, current.misses, current.held_bytes
    current.hits = current.misses = 0
    return counts


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Turns the cache off for a while, so that a probe sees the data itself."""
    global current
    attached, current = current, None
    try:
        yield
    finally:
        current = attached
