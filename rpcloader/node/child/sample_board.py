"""Lets several workers load the samples of one batch. One of them, the owner, collates it.

The workers share an anonymous file. Its offset, which the kernel moves atomically, counts the
samples that have been claimed. Each sample has its own stretch of the sparse file, whose first byte
says whether the sample is there, and is written last.

The owner depends on no helper. If a helper dies, hangs, raises or can't pickle a sample, the owner
loads that sample itself. So errors are raised just as they would be by one worker.
"""

import os
import pickle
import time
from collections.abc import Callable, Container
from typing import Any

from rpcloader.payload.buffers.allocators import allocate_plain, bytes_of
from rpcloader.payload.pickling import Payload, unpack_result
from rpcloader.payload.samples import pack_sample
from rpcloader.system.vectored_io import read_at, write_at

_STRETCH_BYTES = 1 << 31
_MAX_SAMPLE_BYTES = 1 << 30
_PENDING, _DELIVERED, _DECLINED = b"\0", b"\1", b"\2"
_SIZE_BYTES = 8
_POLL_S = 0.001
# The owner waits for a helper's sample at least this long, and a few times its own slowest sample.
_MIN_PATIENCE_S = 0.1
_PATIENCE_SAMPLES = 3
_MISSING = object()


class SampleBoard:
    """One worker's access to the shared file. It takes ownership of `fd`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # How many samples this worker has loaded itself, and how long it has idled.
        self.loaded = 0
        self.waited_s = 0.0
        self._slowest_s = 0.0

    def gather(self, count: int, load: Callable[[int], Any]) -> list[Any]:
        """Returns all samples, as the owner. The owner always loads the first one itself."""
        samples, number = [_MISSING] * count, 0
        while number < count:
            try:
                samples[number] = self._timed(load, number)
            except Exception:
                # An earlier sample that a helper claimed may fail too, and its error must come
                # first.
                for earlier in range(number):
                    if samples[earlier] is _MISSING:
                        self._collect(earlier, load)
                raise
            number = self._claim()
        return [self._collect(n, load) if s is _MISSING else s for n, s in enumerate(samples)]

    def help(self, count: int, load: Callable[[int], Any], known_ids: Container[int]) -> None:
        """Loads samples as a helper, until none is left or one can't be delivered."""
        while (number := self._claim()) < count:
            state = _DECLINED
            try:
                sample = self._timed(load, number)
                self._write(number, pack_sample(sample, known_ids, _MAX_SAMPLE_BYTES))
                state = _DELIVERED
            finally:
                os.pwrite(self._fd, state, number * _STRETCH_BYTES)

    def close(self) -> None:
        os.close(self._fd)

    def _claim(self) -> int:
        return os.lseek(self._fd, 1, os.SEEK_CUR)

    def _timed(self, load: Callable[[int], Any], number: int) -> Any:
        started = time.perf_counter()
        sample = load(number)
        self.loaded += 1
        self._slowest_s = max(self._slowest_s, time.perf_counter() - started)
        return sample

    def _collect(self, number: int, load: Callable[[int], Any]) -> Any:
        started = time.perf_counter()
        deadline = started + max(_MIN_PATIENCE_S, _PATIENCE_SAMPLES * self._slowest_s)
        while (state := self._state(number)) == _PENDING and time.perf_counter() < deadline:
            time.sleep(_POLL_S)
        self.waited_s += time.perf_counter() - started
        sample = self._read(number) if state == _DELIVERED else _MISSING
        return self._timed(load, number) if sample is _MISSING else sample

    def _state(self, number: int) -> bytes:
        return os.pread(self._fd, 1, number * _STRETCH_BYTES) or _PENDING

    def _write(self, number: int, payload: Payload) -> None:
        buffers = [buffer.data.data for buffer in payload.buffers]
        header = pickle.dumps((payload.head, [len(buffer) for buffer in buffers]))
        front = memoryview(len(header).to_bytes(_SIZE_BYTES, "little") + header)
        write_at(self._fd, number * _STRETCH_BYTES + 1, [front, *buffers])

    def _read(self, number: int) -> Any:
        offset = number * _STRETCH_BYTES + 1 + _SIZE_BYTES
        size = int.from_bytes(os.pread(self._fd, _SIZE_BYTES, offset - _SIZE_BYTES), "little")
        head, sizes = pickle.loads(os.pread(self._fd, size, offset))
        buffers = list(map(allocate_plain, sizes))
        read_at(self._fd, offset + size, [bytes_of(buffer).data for buffer in buffers])
        try:
            return unpack_result(head, buffers)
        # torch doesn't require that a sample can be unpickled, so the owner loads it again.
        except Exception:
            return _MISSING
