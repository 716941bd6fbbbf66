"""Moves tensor bytes between a node's data connection and their final buffers.

Each direction has a thread that makes one blocking call per batch. It needs the GIL once a batch,
so a training step that is busy in Python can't starve it, and a node that stops halfway through a
batch holds up no other.
"""

import contextlib
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from rpcloader.wire import palette
from rpcloader.wire.buffers import Allocator, Bytes, bytes_of
from rpcloader.wire.messages import Failure, Manifest, Mark, ProtocolError, Timing
from rpcloader.wire.tensors import Storage

_MAX_VECTORS = 1024
_MAX_STALL_S = 86400


@dataclass(slots=True)
class Arrival:
    """A result as it came from a node, not yet unpickled."""

    node: str
    executable: str
    workers: int
    timing: Timing
    mark: Mark | None
    failure: Failure | None = None
    head: bytes | bytearray = b""
    buffers: list[Storage] = field(default_factory=list)
    wire_bytes: int = 0
    decoded_bytes: int = 0
    transfer_s: float = 0.0


def sizes_of(manifest: Manifest) -> tuple[int, int]:
    """The bytes of a held result once decoded, and those that decoding needs besides."""
    decoded, scratch = manifest.head_size, 0
    if manifest.head is not None and len(manifest.head) != manifest.head_size:
        raise ProtocolError("a result's head is not of the size announced")
    for part in manifest.parts:
        if part.palette is None:
            decoded += part.size
            continue
        try:
            palette.check_layout(part.palette)
        except ValueError as error:
            raise ProtocolError(str(error)) from error
        if palette.coded_size(part.palette) != part.size:
            raise ProtocolError("a coded tensor is not of the size announced")
        decoded += palette.decoded_size(part.palette)
        scratch += part.size
    return decoded, scratch


class Download:
    """Room for one held result. Only `tensor_room` may be filled from the data connection."""

    def __init__(self, arrival: Arrival, manifest: Manifest, allocate: Allocator) -> None:
        self.arrival = arrival
        self.head_room: list[memoryview] = []
        self.tensor_room: list[memoryview] = []
        self.cpu_s = 0.0
        self._coded: list[tuple[palette.Layout, Bytes, Bytes]] = []
        if manifest.head is None:
            arrival.head = bytearray(manifest.head_size)
            self.head_room.append(memoryview(arrival.head))
        else:
            arrival.head = manifest.head
        arrival.wire_bytes = arrival.decoded_bytes = manifest.head_size
        for part in manifest.parts:
            size = palette.decoded_size(part.palette) if part.palette else part.size
            buffer: torch.Tensor = allocate(size)
            room = bytes_of(buffer)
            if part.palette:
                coded = np.empty(part.size, np.uint8)
                self._coded.append((part.palette, coded, room))
                room = coded
            arrival.buffers.append(buffer)
            arrival.wire_bytes += part.size
            arrival.decoded_bytes += size
            if part.size:
                self.tensor_room.append(room.data)

    def decode(self) -> None:
        for layout, coded, out in self._coded:
            palette.decode(layout, coded, out)
        self._coded, self.tensor_room = [], []


class _Pump:
    """Runs jobs in order on a thread that starts with the first one."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._on_error = on_error

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        try:
            while job := self._jobs.get():
                job()
                del job  # It refers to a batch, which is the user's to free.
        except Exception as error:
            self._on_error(error)

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.ident is not None:
            self._thread.join()


class Transfers:
    def __init__(
        self, data: socket.socket | None, stall_s: float, on_error: Callable[[Exception], None]
    ) -> None:
        self._data = data
        self._inbound = _Pump("rpcloader-receive", on_error)
        self._outbound = _Pump("rpcloader-send", on_error)
        if data:
            seconds, fraction = divmod(min(stall_s, _MAX_STALL_S), 1)
            limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
            data.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            data.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def finish(self, download: Download, when_done: Callable[[], None]) -> None:
        """Receives its tensors, if they come over the data connection, and decodes them."""

        def job() -> None:
            if data := self._data:
                started, cpu_started = time.perf_counter(), time.thread_time()
                _move(
                    download.tensor_room, lambda v: data.recvmsg_into(v, 0, socket.MSG_WAITALL)[0]
                )
                download.arrival.transfer_s += time.perf_counter() - started
                download.cpu_s = time.thread_time() - cpu_started
            download.decode()
            when_done()

        self._inbound.put(job)

    def upload(self, views: list[memoryview]) -> None:
        data = self._data
        assert data
        self._outbound.put(lambda: _move(views, data.sendmsg))

    def close(self) -> None:
        if self._data:
            with contextlib.suppress(OSError):  # It is down already.
                self._data.shutdown(socket.SHUT_RDWR)
        self._inbound.close()
        self._outbound.close()


def _move(views: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    views, first = [view for view in views if len(view)], 0
    while first < len(views):
        try:
            count = call(views[first : first + _MAX_VECTORS])
        except BlockingIOError as error:
            raise TimeoutError("its data connection stalled") from error
        if not count:
            raise ConnectionError("its data connection closed")
        while count:
            if count < len(views[first]):
                views[first] = views[first][count:]
                break
            count -= len(views[first])
            first += 1
