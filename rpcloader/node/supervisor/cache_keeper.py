"""The supervisor's part in the cache: it makes the stores, sets their size and evicts."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from rpcloader.cache.stores.disk import UNFINISHED, DiskStore, open_private_folder
from rpcloader.cache.stores.memory import CacheCounter, MemoryStore
from rpcloader.net.messages import CacheStatus
from rpcloader.node.shared import posix
from rpcloader.system import limits

logger = logging.getLogger(__name__)

_BUSY_INTERVAL_S, _IDLE_INTERVAL_S = 0.1, 2.0
_DISK_INTERVAL_S = 1.0
# An unfinished file that is older than this has lost its writer.
_ABANDONED_AFTER_S = 600.0
# A sweep has to visit every entry, so it frees at least one part in this many of the store.
_LEAST_SHARE_FREED = 8

# Each connected trainer's session, and the time at which it began.
Running = Mapping[int, float]


class MemoryKeeper:
    """Keeps the entries within `max_bytes`, and out of the way of workers and their batches.

    The store grows only while a quarter of the node's memory is free. Once less than an eighth is
    free, any entry may be evicted. Otherwise only the entries of ended sessions are. Decoded images
    are kept only while half is free, since nobody asked for them and a trainer may share the node.
    They also leave a quarter of `max_bytes` to the results of `cached` functions.
    """

    def __init__(self, store: MemoryStore, max_bytes: int, limit_bytes: int) -> None:
        self._store, self._max_bytes, self._reserve_bytes = store, max_bytes, limit_bytes // 4
        self._refused_bytes = 0
        # Once a sweep has left no idle entry, these are the sessions that have run since. Another
        # sweep can free nothing until one of them has ended.
        self._swept_for: frozenset[int] | None = None
        self._has_told = False

    def tend(self, running: Running, free_bytes: int) -> None:
        store, held = self._store, self._store.held_bytes
        allowed = max(0, min(self._max_bytes, held + free_bytes - self._reserve_bytes))
        store.allowed_bytes = allowed
        spare = min(self._max_bytes * 3 // 4, held + free_bytes - 2 * self._reserve_bytes)
        store.spare_bytes = max(0, spare)
        refused_before, asked_for = self._refused_bytes, store.total(CacheCounter.REFUSED_BYTES)
        self._refused_bytes = asked_for + store.total(CacheCounter.REFUSED_SPARE_BYTES)
        refused = self._refused_bytes - refused_before
        is_pressed = free_bytes < self._reserve_bytes // 2
        needed = held - allowed if is_pressed else held - self._max_bytes
        is_missed = asked_for or (not allowed and store.total(CacheCounter.MISSES))
        if allowed < self._max_bytes and is_missed:
            self._tell_once(held)
        may_yield = self._swept_for is None or not self._swept_for <= running.keys()
        if (needed > 0 and store.total(CacheCounter.ENTRIES) > 0) or (refused > 0 and may_yield):
            wanted = max(0, held - allowed) + max(2 * refused, held // _LEAST_SHARE_FREED)
            has_more = store.sweep(running, wanted if refused else 0, needed, posix.punch_hole)
            self._swept_for = None if has_more else frozenset(running)
        elif self._swept_for is not None:
            self._swept_for = self._swept_for.union(running)

    def _tell_once(self, held_bytes: int) -> None:
        if not self._has_told:
            self._has_told = True
            logger.warning(
                "the cache has stopped growing at %d MiB, to leave a quarter of the memory free; "
                "give this node more memory, or a --cache-dir",
                held_bytes >> 20,
            )


class DiskKeeper:
    """Counts the bytes on disk. When the disk is full, removes what no running session has used."""

    def __init__(self, store: DiskStore, counters: MemoryStore) -> None:
        self._store, self._counters = store, counters
        self._refused_bytes = 0
        self._has_counted = False
        self._exhausted_since: float | None = None

    def tend(self, running: Running) -> None:
        refused_before = self._refused_bytes
        self._refused_bytes = self._counters.total(CacheCounter.REFUSED_DISK_BYTES)
        refused, since = self._refused_bytes - refused_before, min(running.values(), default=0.0)
        if self._has_counted and (refused <= 0 or since == self._exhausted_since):
            return
        counted = self._counters.total(CacheCounter.DISK_BYTES)
        held, abandoned_before, idle = 0, time.time() - _ABANDONED_AFTER_S, []
        for file in self._store.files():
            if not file.name.endswith(UNFINISHED):
                held += file.size
                if refused > 0 and file.used_at < since:
                    idle.append(file)
            elif file.used_at < abandoned_before:
                self._store.remove(file.name)
        wanted = max(0, -self._store.room_bytes()) + max(2 * refused, held // _LEAST_SHARE_FREED)
        idle.sort(reverse=True)
        excess_files = -self._store.room_files()
        while idle and wanted > 0:
            file = idle.pop()
            self._store.remove(file.name)
            held, excess_files = held - file.size, excess_files - 1
            if excess_files < 0:  # Removals make room only once the reserve of inodes is back.
                wanted -= file.size
        self._counters.count(CacheCounter.DISK_BYTES, held - counted)
        self._has_counted = True
        self._exhausted_since = since if refused > 0 and not idle else None


class CacheKeeper:
    """Runs each keeper in its own thread, so that neither a sweep nor a disk holds up the node.

    The supervisor's loop only tells it who is connected, and reads the counters.
    """

    def __init__(self, max_bytes: int, folder: Path | None) -> None:
        self._max_bytes = max_bytes
        self._running: Running = {}
        self._changed, self._stopped = threading.Event(), threading.Event()
        self._store: MemoryStore | None = None
        # The stores' descriptors, which the fork server inherits.
        self.descriptors: list[int] = []
        if not max_bytes and folder is None:
            return
        disk = None if folder is None else DiskStore(open_private_folder(folder))
        try:
            store = self._store = MemoryStore.create(posix.anonymous_file(b"cache"), max_bytes)
        except OSError as error:
            logger.warning("this node has no cache: %s. Is `ulimit -f` or `-v` too low?", error)
            return
        self.descriptors = [store.fd, disk.fd] if disk else [store.fd]
        if max_bytes:
            keeper = MemoryKeeper(store, max_bytes, limits.memory_limit())
            self._start("memory", partial(self._tend_memory, keeper), self._wait_for_memory)
        if disk:
            disk_keeper = DiskKeeper(disk, store)
            pause = partial(self._stopped.wait, _DISK_INTERVAL_S)
            self._start("folder", lambda: disk_keeper.tend(self._running), pause)

    def connected(self, session: int) -> None:
        self._running = {**self._running, session: time.time()}
        self._changed.set()

    def disconnected(self, session: int) -> None:
        self._running = {n: since for n, since in self._running.items() if n != session}

    def status(self) -> CacheStatus:
        store = self._store
        if store is None:
            return CacheStatus()
        entries = max(0, store.total(CacheCounter.ENTRIES))
        return CacheStatus(
            hits=store.total(CacheCounter.HITS),
            misses=store.total(CacheCounter.MISSES),
            entries=entries,
            memory_bytes=store.held_bytes if entries else 0,
            max_memory_bytes=self._max_bytes,
            disk_bytes=max(0, store.total(CacheCounter.DISK_BYTES)),
        )

    def _tend_memory(self, keeper: MemoryKeeper) -> None:
        self._changed.clear()
        keeper.tend(self._running, limits.memory_free())

    def _wait_for_memory(self) -> None:
        status = self.status()
        is_busy = self._running and status.hits + status.misses
        if not self._stopped.is_set():
            self._changed.wait(_BUSY_INTERVAL_S if is_busy else _IDLE_INTERVAL_S)

    def _start(self, what: str, tend: Callable[[], None], wait: Callable[[], object]) -> None:
        def keep() -> None:
            last_problem = None
            while not self._stopped.is_set():
                try:
                    tend()
                except OSError as error:  # The cause may pass, as a lack of descriptors does.
                    if error.errno != last_problem:
                        logger.warning("can't tidy the cache's %s: %s", what, error)
                    last_problem = error.errno
                wait()

        threading.Thread(target=keep, name="rpcloader-cache", daemon=True).start()

    def stop(self) -> None:
        """Tells the threads to end after this round. It doesn't wait, as a disk may hang."""
        self._stopped.set()
        self._changed.set()
