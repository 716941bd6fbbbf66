"""The node's end of the data connection: plain TCP that carries tensor bytes and nothing else."""

import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from functools import partial

from rpcloader.net.handshake import TOKEN_BYTES
from rpcloader.net.sockets import tune_data_connection
from rpcloader.node.supervisor import descriptors
from rpcloader.node.supervisor.shared_memory import Span
from rpcloader.system.event_loop import EventLoop, Timer

logger = logging.getLogger(__name__)

_TOKEN_WAIT_S = 5.0
# Bytes moved for one trainer before the others get a turn.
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
        listener.setblocking(False)
        event_loop.watch(listener, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return  # It hung up first.
        except OSError as error:
            logger.error("can't accept a data connection: %s", error)
            self._event_loop.watch(self._listener, None)
            self._event_loop.after(1, partial(self._event_loop.watch, self._listener, self._accept))
            return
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


class DataConnection:
    """Never blocks. Bytes go in the order in which they were asked for, with no framing."""

    def __init__(
        self,
        event_loop: EventLoop,
        connection: socket.socket,
        token: bytes,
        on_lost: Callable[[], None],
    ) -> None:
        self._event_loop, self._socket, self._on_lost = event_loop, connection, on_lost
        # Each a file, an offset and a size. With no file, that many zeros.
        self._outgoing: deque[tuple[int | None, int, int]] = deque()
        self._incoming: deque[tuple[memoryview, Callable[[], None]]] = deque()
        # Set while bytes wait whose announcement is still on its way over the control connection.
        self._early = False
        self._open = True
        tune_data_connection(connection)
        connection.send(token)
        self._watch()

    def send(self, fd: int | None, spans: list[Span]) -> None:
        """`fd` must stay open and unchanged until the trainer says that it has the bytes."""
        was_idle = not self._outgoing
        self._outgoing.extend((fd, offset, size) for offset, size in spans if size)
        if was_idle:
            self._write()

    def expect(self, room: memoryview, when_full: Callable[[], None]) -> None:
        if not room:
            when_full()
            return
        self._incoming.append((room, when_full))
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
        while self._outgoing and turn > 0:
            fd, offset, size = self._outgoing[0]
            try:
                count = min(size, _TURN_BYTES)
                if fd is None:
                    sent = self._socket.send(bytes(count))
                else:
                    sent = os.sendfile(self._socket.fileno(), fd, offset, count)
            except BlockingIOError:
                break
            except OSError:
                self._on_lost()
                return
            if sent < size:
                self._outgoing[0] = (fd, offset + sent, size - sent)
            else:
                self._outgoing.popleft()
            turn -= max(sent, 1)
        self._watch()

    def _read(self) -> None:
        try:
            if self._incoming:
                count = self._socket.recv_into(self._incoming[0][0])
            else:
                count = len(self._socket.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self._on_lost()
        elif not self._incoming:
            self._early = True
            self._watch()
        else:
            room, when_full = self._incoming.popleft()
            if count < len(room):
                self._incoming.appendleft((room[count:], when_full))
            else:
                when_full()

    def close(self) -> None:
        self._open = False
        self._outgoing.clear()
        self._incoming.clear()
        self._event_loop.watch(self._socket, None)
        self._socket.close()
