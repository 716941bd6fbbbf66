"""The node's end of the data connection: TCP that carries tensor bytes and nothing else."""

import logging
import mmap
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rpcloader.net.encryption import AlteredRecord, ciphers
from rpcloader.net.handshake import TOKEN_BYTES
from rpcloader.net.sockets import tune_data_connection
from rpcloader.node.supervisor import descriptors
from rpcloader.node.supervisor.shared_memory import ByteRange
from rpcloader.system.event_loop import EventLoop, Timer

logger = logging.getLogger(__name__)

_TOKEN_WAIT_S = 5.0
# This many bytes are sent to one trainer before the others get a turn.
_TURN_BYTES = 8 << 20


class DataPort:
    """Accepts connections, and hands on those that send a whole token in time."""

    def __init__(
        self,
        event_loop: EventLoop,
        listener: socket.socket,
        admit: Callable[[bytes, socket.socket], bool],
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._event_loop, self._listener, self._admit = event_loop, listener, admit
        self._unauthenticated: dict[socket.socket, tuple[bytearray, Timer]] = {}
        event_loop.accept_from(listener, self._await_token)

    def _await_token(self, connection: socket.socket) -> None:
        if len(self._unauthenticated) >= descriptors.max_unauthenticated():
            self._turn_away(next(iter(self._unauthenticated)))
        connection.setblocking(False)
        timer = self._event_loop.after(_TOKEN_WAIT_S, partial(self._turn_away, connection))
        self._unauthenticated[connection] = (bytearray(), timer)
        self._event_loop.watch(connection, partial(self._read_token, connection))

    def _read_token(self, connection: socket.socket) -> None:
        token = self._unauthenticated[connection][0]
        try:
            data = connection.recv(TOKEN_BYTES - len(token))
        except OSError:
            data = b""
        token += data
        if not data:
            self._turn_away(connection)
        elif len(token) == TOKEN_BYTES:
            self._stop_watching(connection)
            if not self._admit(bytes(token), connection):
                connection.close()

    def _stop_watching(self, connection: socket.socket) -> None:
        self._unauthenticated.pop(connection)[1].cancel()
        self._event_loop.watch(connection, None)

    def _turn_away(self, connection: socket.socket) -> None:
        self._stop_watching(connection)
        connection.close()

    def close(self) -> None:
        for connection in list(self._unauthenticated):
            self._turn_away(connection)
        self._event_loop.watch(self._listener, None)
        self._listener.close()


class _FileSpan(NamedTuple):
    fd: int
    offset: int
    size: int


class DataConnection:
    """The node's end of one trainer's data connection.

    It never blocks. Transfers go in the order in which they were asked for, with no framing. If
    there are `keys`, transfers are encrypted a piece at a time, as the socket takes them.
    """

    def __init__(
        self,
        event_loop: EventLoop,
        connection: socket.socket,
        token: bytes,
        keys: bytes,
        on_lost: Callable[[], None],
    ) -> None:
        self._event_loop, self._socket, self._on_lost = event_loop, connection, on_lost
        self._encryptor, self._decryptor = ciphers(keys, "node")
        # Each transfer's pieces, and what is left of the piece that is being sent.
        self._outgoing: deque[Iterator[memoryview | _FileSpan]] = deque()
        self._unsent: memoryview | _FileSpan | None = None
        # Each transfer's buffers and its callback, and what is left of the buffer being filled.
        self._incoming: deque[tuple[Iterator[memoryview], Callable[[], None]]] = deque()
        self._unfilled: memoryview | None = None
        # Whether bytes have arrived whose announcement is still on the control connection.
        self._early = False
        self._open = True
        tune_data_connection(connection)
        connection.send(token)
        self._watch()

    def send(self, fd: int | None, spans: list[ByteRange]) -> None:
        """Sends those ranges of the file `fd`, or as many zeros if `fd` is None.

        The file must stay open and unchanged until the trainer says that it has the bytes.
        """
        spans = [(offset, size) for offset, size in spans if size]
        if not spans:
            return
        if self._encryptor:
            self._outgoing.append(self._encryptor.encrypt(_views(fd, spans)))
        elif fd is None:
            self._outgoing.append(_views(fd, spans))
        else:
            self._outgoing.append(_FileSpan(fd, *span) for span in spans)
        if len(self._outgoing) == 1:
            self._write()

    def expect(self, room: memoryview, when_full: Callable[[], None]) -> None:
        if not room:
            when_full()
            return
        rooms = self._decryptor.decrypt([room]) if self._decryptor else iter([room])
        self._incoming.append((rooms, when_full))
        self._find_room()
        self._early = False
        self._watch()

    def _watch(self) -> None:
        if self._open:
            self._event_loop.watch(
                self._socket,
                None if self._early else self._read,
                self._write if self._outgoing else None,
            )

    def _write(self) -> None:
        turn = _TURN_BYTES
        try:
            while self._outgoing and turn > 0:
                if piece := self._unsent or next(self._outgoing[0], None):
                    turn -= max(self._send_some(piece), 1)
                else:
                    self._outgoing.popleft()
        except BlockingIOError:
            pass  # The event loop calls this again when the socket has room.
        except OSError:
            self._on_lost()
            return
        self._watch()

    def _send_some(self, piece: memoryview | _FileSpan) -> int:
        self._unsent = piece
        if isinstance(piece, memoryview):
            sent = self._socket.send(piece[:_TURN_BYTES])
            self._unsent = piece[sent:] or None
        else:
            fd, offset, size = piece
            sent = os.sendfile(self._socket.fileno(), fd, offset, min(size, _TURN_BYTES))
            self._unsent = _FileSpan(fd, offset + sent, size - sent) if sent < size else None
        return sent

    def _read(self) -> None:
        room = self._unfilled
        try:
            if room:
                count = self._socket.recv_into(room)
            else:
                count = len(self._socket.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self._on_lost()
        elif not room:
            self._early = True
            self._watch()
        else:
            self._unfilled = room[count:] or None
            try:
                self._find_room()
            except AlteredRecord as error:
                logger.warning("dropping a trainer: %s", error)
                self._on_lost()

    def _find_room(self) -> None:
        """Moves on to the next buffer to fill, which decrypts and checks the record before it."""
        while self._incoming and not self._unfilled:
            self._unfilled = next(self._incoming[0][0], None)
            if self._unfilled is None:
                self._incoming.popleft()[1]()

    def close(self) -> None:
        self._open = False
        self._outgoing.clear()
        self._incoming.clear()
        self._unsent = self._unfilled = None
        self._event_loop.watch(self._socket, None)
        self._socket.close()


def _views(fd: int | None, spans: list[ByteRange]) -> Iterator[memoryview]:
    """Yields the ranges' memory. The file is mapped from the first view until the last is gone."""
    end = max(offset + size for offset, size in spans)
    memory = memoryview(bytes(end) if fd is None else mmap.mmap(fd, end, prot=mmap.PROT_READ))
    for offset, size in spans:
        yield memory[offset : offset + size]
