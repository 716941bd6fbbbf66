"""The node's entries in memory: one sparse, anonymous file that all of its processes share.

    | settings | counters | index | sightings | log of records ->

Any worker may be killed or frozen between any two instructions, so nobody takes a lock.

- A writer reserves room at the log's end by moving the file's position, which the processes share
  and the kernel moves atomically. It writes its record there, and only then names it in a slot of
  the index. No offset is ever used twice, so a writer that wakes late overwrites nothing.
- The index has levels, each twice as large as the one before. A level is used only for a key that
  finds no free slot in the earlier ones, so it takes memory only if the entries are small.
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
from rpcloader.system.vectored_io import write_at


class CacheCounter(enum.IntEnum):
    HITS = 0
    MISSES = 1
    ENTRIES = 2
    DISK_BYTES = 3
    # The sizes of the entries that found no room.
    REFUSED_BYTES = 4
    REFUSED_DISK_BYTES = 5
    REFUSED_SPARE_BYTES = 6


# Positions in the file, in words of 8 bytes, which a processor stores in one piece.
_SLOTS, _ALLOWED_BYTES, _SPARE_BYTES, _HORIZON, _LEVELS_IN_USE = range(5)
_MAX_LEVELS = 5
_COUNTERS = _LEVELS_IN_USE + _MAX_LEVELS
# Each process adds to the cell that its id picks, as two that added to one could lose counts.
_CELLS = 256
_INDEX = _COUNTERS + len(CacheCounter) * _CELLS
_TAG, _OFFSET, _VOUCHED, _USERS = range(4)
_SLOT_WORDS = 4
# An entry may be in any of this many slots, from the one that its key picks.
_WINDOW = 16
# These size the first level. All levels together have a slot for each 66 bytes.
_BYTES_FOR_EACH_SLOT = 2048
_MIN_SLOTS, _MAX_SLOTS = 1 << 8, 1 << 24
# A sweep lists every entry in the supervisor's memory, which bounds their number.
_MAX_SLOTS_IN_ALL = 1 << 25
_SLOTS_AT_A_TIME = 4096
# The table of sightings has a word for this many slots of the first level.
_SLOTS_FOR_EACH_SIGHTING = 16
# A slot remembers the last four sessions that used it, in 16 bits each.
_USER_SHIFTS = (0, 16, 32, 48)


def _mark(session: int) -> int:
    return session % 0xFFFF + 1


def _marks_in(users: int) -> list[int]:
    return [users >> shift & 0xFFFF for shift in _USER_SHIFTS]


def _levels(first_slots: int) -> list[range]:
    """Returns the positions of each level's slots, with extra ones at its end for a window."""
    levels, start = [], _INDEX
    for number in range(_MAX_LEVELS):
        if first_slots * ((2 << number) - 1) <= _MAX_SLOTS_IN_ALL:
            stop = start + ((first_slots << number) + _WINDOW) * _SLOT_WORDS
            levels.append(range(start, stop, _SLOT_WORDS))
            start = stop
    return levels


def _window(key: bytes, level: range) -> range:
    first = int.from_bytes(key[8:16], "little") % (len(level) - _WINDOW)
    return level[first : first + _WINDOW]


def _log_start(first_slots: int) -> int:
    size = 8 * (_levels(first_slots)[-1].stop + first_slots // _SLOTS_FOR_EACH_SIGHTING)
    return size + -size % mmap.PAGESIZE


class MemoryStore:
    """One process's view of the node's entries in memory. It takes no lock."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._slots = int.from_bytes(os.pread(fd, 8, 8 * _SLOTS), sys.byteorder)
        self._levels = _levels(self._slots)
        self._start = _log_start(self._slots)
        self._map = mmap.mmap(fd, self._start)
        self._words = memoryview(self._map).cast("q")

    @classmethod
    def create(cls, fd: int, max_bytes: int) -> "MemoryStore":
        """Makes a store in an empty file. It takes no entry until `allowed_bytes` is set."""
        slots = min(max(max_bytes // _BYTES_FOR_EACH_SLOT, _MIN_SLOTS), _MAX_SLOTS)
        os.ftruncate(fd, _log_start(slots))
        os.pwrite(fd, slots.to_bytes(8, sys.byteorder), 8 * _SLOTS)
        os.lseek(fd, 0, os.SEEK_END)
        return cls(fd)

    @property
    def held_bytes(self) -> int:
        """The memory in use, with the index. The kernel's count stays right if a writer dies."""
        return os.fstat(self.fd).st_blocks * 512

    @property
    def allowed_bytes(self) -> int:
        return self._words[_ALLOWED_BYTES]

    @allowed_bytes.setter
    def allowed_bytes(self, size: int) -> None:
        self._words[_ALLOWED_BYTES] = size

    @property
    def spare_bytes(self) -> int:
        """The size up to which the store takes entries that nobody has asked it to keep."""
        return self._words[_SPARE_BYTES]

    @spare_bytes.setter
    def spare_bytes(self, size: int) -> None:
        self._words[_SPARE_BYTES] = size

    def has_spare_room(self, size: int) -> bool:
        has_room = self.held_bytes + size <= self.spare_bytes
        if not has_room and size <= self.spare_bytes:
            self.count(CacheCounter.REFUSED_SPARE_BYTES, size)
        return has_room

    def has_seen(self, key: bytes) -> bool:
        """Notes `key`, and returns whether it was noted before. Later keys may displace it."""
        # Keys share a pair of words, so that two which take turns don't displace each other.
        pairs = self._slots // _SLOTS_FOR_EACH_SIGHTING // 2
        place = self._levels[-1].stop + int.from_bytes(key[8:16], "little") % pairs * 2
        words, tag = self._words, int.from_bytes(key[:8], "little", signed=True)
        if tag in words[place : place + 2]:
            return True
        words[place + 1], words[place] = words[place], tag
        return False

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
        """Keeps the entry if there is room, in place of any entry with that key."""
        size, pieces = record.pack(key, parts)
        if size > self.allowed_bytes:
            return  # Evicting everything else would not help.
        # A record may straddle one page more than it fills, and its slot may need a page too.
        needed = size + 2 * mmap.PAGESIZE
        if self.held_bytes + needed > self.allowed_bytes or not self._slot_for(key):
            self.count(CacheCounter.REFUSED_BYTES, needed)
            return
        offset = os.lseek(self.fd, size, os.SEEK_CUR) - size
        write_at(self.fd, offset, pieces)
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

    def _levels_in_use(self) -> Iterator[range]:
        return compress(self._levels, self._words[_LEVELS_IN_USE:_COUNTERS])

    def _slot_of(self, key: bytes) -> int | None:
        for level in self._levels_in_use():
            window = _window(key, level)
            # Reading an unused page through the mapping would allocate it, and pread does not.
            found = os.pread(self.fd, 8 * _WINDOW * _SLOT_WORDS, 8 * window.start).find(key[:8])
            place, is_astray = divmod(found, 8 * _SLOT_WORDS)
            if found >= 0 and not is_astray:
                return window[place]
        return None

    def _slot_for(self, key: bytes) -> int | None:
        if slot := self._slot_of(key):
            return slot
        for number, level in enumerate(self._levels):
            for slot in _window(key, level):
                if not self._is_whole(slot, self._words[slot + _OFFSET]):
                    self._words[_LEVELS_IN_USE + number] = 1
                    return slot
        return None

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
                # The slot has a new record. A frozen reader may still be copying the last one.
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
        self._free_empty_levels([slot for _, _, slot in kept], punch_hole)
        return bool(idle)

    def _free_empty_levels(
        self, kept: list[int], punch_hole: Callable[[int, int, int], None]
    ) -> None:
        """Frees the levels above the last one in use. An entry being added there is only a miss."""
        last = max(kept, default=0)
        for number, level in enumerate(self._levels):
            if number and level.start > last and self._words[_LEVELS_IN_USE + number]:
                self._words[_LEVELS_IN_USE + number] = 0
                punch_hole(self.fd, 8 * level.start, 8 * (level.stop - level.start))

    def _used_slots(self) -> Iterator[int]:
        for level in self._levels_in_use():
            for first in range(0, len(level), _SLOTS_AT_A_TIME):
                slots = level[first : first + _SLOTS_AT_A_TIME]
                copied = os.pread(self.fd, 8 * len(slots) * _SLOT_WORDS, 8 * slots.start)
                yield from compress(slots, memoryview(copied).cast("q")[_OFFSET::_SLOT_WORDS])
                time.sleep(0)  # The supervisor's loop may be waiting for the GIL.
