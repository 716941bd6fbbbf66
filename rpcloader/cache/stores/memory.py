"""The node's entries in memory: one sparse, anonymous file that all of its processes share.

    | settings | counters | index | log of records ->

Any worker may be killed or frozen between any two instructions, so nobody takes a lock.

- A writer reserves room at the log's end by moving the file's position, which the processes share
  and the kernel moves atomically. It writes its record there, and only then names it in a slot of
  the index. No offset is ever used twice, so a writer that wakes late overwrites nothing.
- A slot is a hint. Writers may race for one, so a reader checks the key in the record itself.
- Memory is freed by one sweeper, which punches holes. It first marks the slots that it keeps as
  vouched for, then raises the horizon to where the log ended, and only then frees whatever else
  lies below the horizon, half-written records included.
- So a record is whole if it is above the horizon or vouched for. A reader asks that after it has
  copied the record out.
"""

import enum
import mmap
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress

from rpcloader.cache.stores import record


class CacheCounter(enum.IntEnum):
    HITS = 0
    MISSES = 1
    ENTRIES = 2
    DISK_BYTES = 3
    # Of entries that found no room.
    REFUSED_BYTES = 4
    REFUSED_DISK_BYTES = 5


# All in words of 8 bytes, which a processor stores in one piece.
_SLOTS, _ALLOWED_BYTES, _HORIZON, _COUNTERS = range(4)
# A counter has a cell for each process, give or take, as adding to a shared one would lose counts.
_CELLS = 256
_INDEX = _COUNTERS + len(CacheCounter) * _CELLS
_TAG, _OFFSET, _VOUCHED, _USERS = range(4)
_SLOT_WORDS = 4
# An entry may be in any of this many slots, from the one that its key picks.
_WINDOW = 16
_BYTES_FOR_EACH_SLOT = 2048
_MIN_SLOTS, _MAX_SLOTS = 1 << 8, 1 << 24
_SLOTS_AT_A_TIME = 4096
# A slot remembers the last four sessions that used it, in 16 bits each.
_USER_SHIFTS = (0, 16, 32, 48)


def _mark(session: int) -> int:
    return session % 0xFFFF + 1


def _marks_in(users: int) -> list[int]:
    return [users >> shift & 0xFFFF for shift in _USER_SHIFTS]


def _log_start(slots: int) -> int:
    size = 8 * (_INDEX + (slots + _WINDOW) * _SLOT_WORDS)
    return size + -size % mmap.PAGESIZE


class MemoryStore:
    """One process's view of the node's entries in memory. It takes no lock."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._slots = int.from_bytes(os.pread(fd, 8, 8 * _SLOTS), sys.byteorder)
        self._start = _log_start(self._slots)
        self._map = mmap.mmap(fd, self._start)
        self._words = memoryview(self._map).cast("q")

    @classmethod
    def create(cls, fd: int, max_bytes: int) -> "MemoryStore":
        """In an empty file. It takes no entry until `allowed_bytes` is set."""
        slots = min(max(max_bytes // _BYTES_FOR_EACH_SLOT, _MIN_SLOTS), _MAX_SLOTS)
        os.ftruncate(fd, _log_start(slots))
        os.pwrite(fd, slots.to_bytes(8, sys.byteorder), 8 * _SLOTS)
        os.lseek(fd, 0, os.SEEK_END)
        return cls(fd)

    @property
    def held_bytes(self) -> int:
        """By the kernel's count, which no killed writer can leave wrong. The index is included."""
        return os.fstat(self.fd).st_blocks * 512

    @property
    def allowed_bytes(self) -> int:
        return self._words[_ALLOWED_BYTES]

    @allowed_bytes.setter
    def allowed_bytes(self, size: int) -> None:
        self._words[_ALLOWED_BYTES] = size

    def count(self, counter: CacheCounter, amount: int = 1) -> None:
        self._words[_COUNTERS + counter * _CELLS + os.getpid() % _CELLS] += amount

    def total(self, counter: CacheCounter) -> int:
        first = _COUNTERS + counter * _CELLS
        return sum(self._words[first : first + _CELLS])

    def get(
        self, key: bytes, session: int, allocate: record.Allocate, is_fresh: record.IsFresh
    ) -> list[memoryview] | None:
        slot = self._slot_of(key)
        if slot is None:
            return None
        words = self._words
        offset = words[slot + _OFFSET]
        parts = record.read(self.fd, offset, key, allocate, sys.maxsize)
        if parts is None or not self._is_whole(slot, offset) or not is_fresh(parts):
            return None
        users, mark = words[slot + _USERS], _mark(session)
        if users & 0xFFFF != mark and mark not in _marks_in(users):
            users = (users << 16 | mark) & (1 << 64) - 1
            words[slot + _USERS] = users - (users >> 63 << 64)
        return parts

    def put(self, key: bytes, session: int, parts: Sequence[memoryview]) -> None:
        """Keeps it if there is room, in place of any entry with that key."""
        size, pieces = record.pack(key, parts)
        if size > self.allowed_bytes:
            return  # Evicting everything else would not help.
        # A record may straddle one page more than it fills, and its slot may need a page too.
        needed = size + 2 * mmap.PAGESIZE
        if self.held_bytes + needed > self.allowed_bytes or not self._slot_for(key):
            self.count(CacheCounter.REFUSED_BYTES, needed)
            return
        offset = os.lseek(self.fd, size, os.SEEK_CUR) - size
        record.write(self.fd, offset, pieces)
        if slot := self._slot_for(key):
            words = self._words
            is_new = not self._is_whole(slot, words[slot + _OFFSET])
            words[slot + _USERS] = _mark(session)
            words[slot + _OFFSET] = offset
            words[slot + _TAG] = int.from_bytes(key[:8], sys.byteorder, signed=True)
            self.count(CacheCounter.ENTRIES, is_new)

    def _is_whole(self, slot: int, offset: int) -> bool:
        words = self._words
        return offset > 0 and (offset >= words[_HORIZON] or words[slot + _VOUCHED] == offset)

    def _window(self, key: bytes) -> range:
        first = _INDEX + int.from_bytes(key[8:16], "little") % self._slots * _SLOT_WORDS
        return range(first, first + _WINDOW * _SLOT_WORDS, _SLOT_WORDS)

    def _slot_of(self, key: bytes) -> int | None:
        window = self._window(key)
        # Not through the mapping, where a look at an unused page would allocate it.
        found = os.pread(self.fd, 8 * _WINDOW * _SLOT_WORDS, 8 * window.start).find(key[:8])
        place, is_astray = divmod(found, 8 * _SLOT_WORDS)
        return None if found < 0 or is_astray else window[place]

    def _slot_for(self, key: bytes) -> int | None:
        free = (s for s in self._window(key) if not self._is_whole(s, self._words[s + _OFFSET]))
        return self._slot_of(key) or next(free, None)

    def sweep(
        self,
        running: Collection[int],
        wanted_bytes: int,
        needed_bytes: int,
        punch_hole: Callable[[int, int, int], None],
    ) -> bool:
        """Frees `wanted_bytes` that no `running` session has used, oldest first, if there are any.

        It takes from running sessions only to reach `needed_bytes`. Returns whether entries of
        ended sessions are left. Only one thread on the node may sweep.
        """
        words, marks = self._words, set(map(_mark, running))
        horizon, counted = os.lseek(self.fd, 0, os.SEEK_CUR), self.total(CacheCounter.ENTRIES)
        idle: list[tuple[int, int, int]] = []
        in_use: list[tuple[int, int, int]] = []
        for slot in self._used_slots():
            offset = words[slot + _OFFSET]
            if words[slot + _VOUCHED] != offset:
                # It has a new record. A frozen reader may still be copying the last one.
                words[slot + _VOUCHED] = 0
            if offset < horizon and self._is_whole(slot, offset):
                is_idle = marks.isdisjoint(_marks_in(words[slot + _USERS]))
                (idle if is_idle else in_use).append(
                    (offset, record.size_at(self.fd, offset), slot)
                )
        freed = 0
        for entries, goal in ((idle, max(wanted_bytes, needed_bytes)), (in_use, needed_bytes)):
            entries.sort(reverse=True)
            while entries and freed < goal:
                _, size, slot = entries.pop()
                words[slot + _VOUCHED] = words[slot + _OFFSET] = 0
                freed += size
        kept = sorted(idle + in_use)
        self.count(CacheCounter.ENTRIES, len(kept) - counted)
        for offset, _, slot in kept:
            words[slot + _VOUCHED] = offset
        words[_HORIZON] = horizon
        start = self._start
        for offset, size, _ in (*kept, (horizon, 0, 0)):
            if offset - start >= mmap.PAGESIZE:
                punch_hole(self.fd, start, offset - start)
            start = offset + size
        return bool(idle)

    def _used_slots(self) -> Iterator[int]:
        end, step = _INDEX + (self._slots + _WINDOW) * _SLOT_WORDS, _SLOTS_AT_A_TIME * _SLOT_WORDS
        for first in range(_INDEX, end, step):
            slots = range(first, min(first + step, end), _SLOT_WORDS)
            copied = memoryview(os.pread(self.fd, 8 * len(slots) * _SLOT_WORDS, 8 * first))
            yield from compress(slots, copied.cast("q")[_OFFSET::_SLOT_WORDS])
            time.sleep(0)  # The supervisor's loop may be waiting for the GIL.
