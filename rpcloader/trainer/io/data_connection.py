"""Moves tensor bytes between a node's data connection and their final buffers.

Each direction has a thread that makes one blocking call per batch. It needs the GIL once a batch,
so a training step that is busy in Python can't starve it, and a node that stops halfway through a
batch holds up no other. With encryption, each record received and each piece sent is a call, and a
third thread decrypts, so that the node can send the next record meanwhile.
"""

import contextlib
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from rpcloader.net.encryption import ciphers, record_room, records_of, wire_size
from rpcloader.net.messages import HeldResult, ProtocolError
from rpcloader.payload.buffers import palette
from rpcloader.payload.buffers.allocators import Allocator, Bytes, bytes_of
from rpcloader.system.vectored_io import move_all
from rpcloader.trainer.scheduling.records import ReceivedResult

# One record is received while another is decrypted. Beside a step that is busy in Python, two more
# keep each thread from waiting for the GIL again whenever the other has had to.
RECORD_BUFFERS = 4
_MAX_STALL_S = (1 << 31) - 1


def sizes_of(held: HeldResult, is_pinned: bool) -> tuple[int, int]:
    """Returns a held result's size once decoded, and the extra memory that receiving it takes."""
    decoded, extra = held.head_size, 0
    if held.head is not None and len(held.head) != held.head_size:
        raise ProtocolError("a result's head is not of the size announced")
    for part in held.parts:
        if part.palette is None:
            size = part.size
        else:
            try:
                palette.check_layout(part.palette)
            except ValueError as error:
                raise ProtocolError(str(error)) from error
            if palette.coded_size(part.palette) != part.size:
                raise ProtocolError("a coded tensor is not of the size announced")
            size, extra = palette.decoded_size(part.palette), extra + part.size
        decoded += size
        if is_pinned and size and not part.is_array:
            extra += (1 << (size - 1).bit_length()) - size  # torch rounds to a power of two.
    return decoded, extra


class Download:
    """Room for one held result. Only `tensor_room` may be filled from the data connection."""

    def __init__(
        self,
        received: ReceivedResult,
        held: HeldResult,
        for_tensors: Allocator,
        for_arrays: Allocator,
    ) -> None:
        self.received = received
        self.head_room: list[memoryview] = []
        self.tensor_room: list[memoryview] = []
        # When the transfer could start and when it had ended, by `time.perf_counter`.
        self.started_at = self.ended_at = 0.0
        self.cpu_s = 0.0
        self._coded: list[tuple[palette.Layout, Bytes, Bytes]] = []
        if held.head is None:
            received.head = bytearray(held.head_size)
            self.head_room.append(memoryview(received.head))
        else:
            received.head = held.head
        received.wire_bytes = received.decoded_bytes = held.head_size
        for part in held.parts:
            size = palette.decoded_size(part.palette) if part.palette else part.size
            # Arrays never get pinned memory. torch could not tell that a copy from a slice of an
            # array reads one of its pinned blocks, and would reuse the block too early.
            buffer: torch.Tensor = (for_arrays if part.is_array else for_tensors)(size)
            room = bytes_of(buffer)
            if part.palette:
                coded = np.empty(part.size, np.uint8)
                self._coded.append((part.palette, coded, room))
                room = coded
            received.buffers.append(buffer)
            received.wire_bytes += part.size
            received.decoded_bytes += size
            if part.size:
                self.tensor_room.append(room.data)

    def decode(self) -> None:
        for layout, coded, out in self._coded:
            palette.decode(layout, coded, out)
        self._coded, self.tensor_room = [], []


class Pump:
    """Runs transfers in order on a thread that starts with the first one."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._transfers: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._on_error = on_error

    def put(self, transfer: Callable[[], object]) -> None:
        self._transfers.put(transfer)
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        try:
            while transfer := self._transfers.get():
                transfer()
                # The transfer refers to a batch, which must be freed when the user drops it.
                del transfer
        except Exception as error:
            self._on_error(error)

    def close(self) -> None:
        self._transfers.put(None)
        if self._thread.ident is not None:
            self._thread.join()


class Transfers:
    """The trainer's end of a data connection. Downloads go in order, and so do uploads."""

    def __init__(
        self,
        data: socket.socket,
        keys: bytes,
        stall_s: float,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._data = data
        self._encryptor, self._decryptor = ciphers(keys, "trainer")
        self._inbound = Pump("rpcloader-receive", on_error)
        self._decrypting = Pump("rpcloader-decrypt", on_error)
        self._outbound = Pump("rpcloader-send", on_error)
        self._free_at = 0.0
        # The last buffer to come free is used first, so the others take memory only if they are
        # needed. A None in this queue means that the connection is closing.
        self._free_rooms: queue.LifoQueue[memoryview | None] = queue.LifoQueue()
        for _ in range(RECORD_BUFFERS if self._decryptor else 0):
            self._free_rooms.put(record_room())
        # The decrypting thread's CPU seconds since it last completed a download.
        self._decrypting_s = 0.0
        seconds, fraction = divmod(min(stall_s, _MAX_STALL_S), 1)
        limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
        data.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        data.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def finish(self, download: Download, when_done: Callable[[], None]) -> None:
        """Receives the download's tensors and decodes them."""

        def receive() -> None:
            started_at, cpu_started = time.perf_counter(), time.thread_time()
            self._receive(download.tensor_room)
            download.cpu_s = time.thread_time() - cpu_started
            self._after_receiving(partial(complete, started_at))

        def complete(started_at: float) -> None:
            download.cpu_s += self._decrypting_s
            self._decrypting_s = 0.0
            # This download may have overlapped with the last one's decryption. That time counts
            # once.
            download.started_at = max(started_at, self._free_at)
            download.ended_at = self._free_at = time.perf_counter()
            download.decode()
            when_done()

        self._inbound.put(receive)

    def receive_byte(self) -> None:
        self._inbound.put(lambda: self._receive([memoryview(bytearray(1))]))

    def upload(self, views: list[memoryview]) -> None:
        self._outbound.put(lambda: self._send(views))

    def _receive(self, views: list[memoryview]) -> None:
        """Receives into `views`. Only a function given to `_after_receiving` may read them."""
        if not self._decryptor:
            self._fill(views)
            return
        for record in records_of(views):
            room = self._free_rooms.get()
            if room is None:
                raise ConnectionError("its data connection closed")
            self._fill([room[: wire_size(record)]])
            self._decrypting.put(partial(self._decrypt, room, record))

    def _fill(self, views: list[memoryview]) -> None:
        data = self._data
        _move(views, lambda rest: data.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def _after_receiving(self, rest: Callable[[], object]) -> None:
        if self._decryptor:
            self._decrypting.put(rest)
        else:
            rest()

    def _decrypt(self, room: memoryview, record: list[memoryview]) -> None:
        assert self._decryptor
        cpu_started = time.thread_time()
        self._decryptor.decrypt_record(room[: wire_size(record)], record)
        self._decrypting_s += time.thread_time() - cpu_started
        self._free_rooms.put(room)

    def _send(self, views: list[memoryview]) -> None:
        if self._encryptor:
            for piece in self._encryptor.encrypt(views):
                _move([piece], self._data.sendmsg)
        else:
            _move(views, self._data.sendmsg)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The connection is down already.
            self._data.shutdown(socket.SHUT_RDWR)
        # This wakes the receiving thread, as after an altered record no buffer ever comes free.
        self._free_rooms.put(None)
        self._inbound.close()
        self._decrypting.close()
        self._outbound.close()


def _move(views: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    try:
        if not move_all(views, lambda rest, _: call(rest)):
            raise ConnectionError("its data connection closed")
    except BlockingIOError as error:
        raise TimeoutError("its data connection stalled") from error
