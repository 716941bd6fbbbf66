"""Keeps build steps for nodes that join later, in memory or in a file that has no name."""

import os
import tempfile
import weakref
from typing import Any, NamedTuple

import numpy as np

from rpcloader.payload.buffers.tensors import Buffer
from rpcloader.payload.pickling import Payload
from rpcloader.stored_names import stable_name
from rpcloader.system.vectored_io import read_at, write_at


class SpillFile:
    """Only ever appended to, and by one process, so a forked child can go on reading it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(prefix="rpcloader-") as file:
            self._descriptor = os.dup(file.fileno())
        self.pid, self._size = os.getpid(), 0
        weakref.finalize(self, os.close, self._descriptor)

    def append(self, data: memoryview) -> tuple[int, int]:
        offset = self._size
        write_at(self._descriptor, offset, [data])
        self._size += len(data)
        return offset, len(data)

    def read(self, offset: int, size: int) -> Any:
        data = np.empty(size, np.uint8)
        read_at(self._descriptor, offset, [data.data])
        return data


class _OnDisk(NamedTuple):
    file: SpillFile
    # The offset and size of the head, then of each buffer.
    spans: list[tuple[int, int]]
    classes: tuple[type, ...]


@stable_name
class Step:
    """One build step's payload. Steps are compared by identity, which moving one doesn't change."""

    def __init__(self, payload: Payload) -> None:
        self.size, self.shared = payload.size, payload.shared
        # Replaced in one assignment, as the I/O thread may be reading it.
        self._content: Payload | _OnDisk = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.load(),)

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._content, Payload)

    def load(self) -> Payload:
        content = self._content
        if isinstance(content, Payload):
            return content
        head, *buffers = (content.file.read(*span) for span in content.spans)
        return Payload(head.tobytes(), [Buffer(data) for data in buffers], content.classes)

    def move_to(self, file: SpillFile) -> None:
        payload = self.load()
        parts = memoryview(payload.head), *(buffer.data.data for buffer in payload.buffers)
        self._content = _OnDisk(file, [file.append(part) for part in parts], payload.classes)
