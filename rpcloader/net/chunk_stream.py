"""An ordered byte stream inside the encrypted control connection.

It carries large pickles always, and tensor bytes when there is no data connection. Chunks are
small and few are in flight, so heartbeats and other messages never wait long behind them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from rpcloader.net.messages import MAX_NODE_FRAME_BYTES, Ack, Chunk, Message, ProtocolError

CHUNK_BYTES = MAX_NODE_FRAME_BYTES - 4096
WINDOW_CHUNKS = 8


def split(views: Iterable[memoryview]) -> Iterator[bytes]:
    for view in views:
        for start in range(0, len(view), CHUNK_BYTES):
            yield bytes(view[start : start + CHUNK_BYTES])


class ChunkStream:
    """Sends and receives bulk bytes over the control connection, in acknowledged chunks.

    The receiver must call `expect` for bytes before their chunks arrive.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._credit = WINDOW_CHUNKS
        self._outgoing: deque[Iterator[bytes]] = deque()
        # This piece has been taken from `_outgoing`, and did not fit into the last chunk.
        self._left_over = b""
        # The buffers that are still to be filled. Each transfer's are followed by its callback.
        self._incoming: deque[memoryview | Callable[[], None]] = deque()

    def write(self, pieces: Iterator[bytes]) -> None:
        self._outgoing.append(pieces)
        self._pump()

    def ping(self) -> bool:
        """Sends an empty chunk if no other is in flight, so that the next Ack is its answer."""
        if self._credit < WINDOW_CHUNKS:
            return False
        self._credit -= 1
        self._send(Chunk(b""))
        return True

    def acknowledged(self) -> None:
        self._credit += 1
        self._pump()

    def _pump(self) -> None:
        while self._credit and (data := self._next_chunk()):
            self._credit -= 1
            self._send(Chunk(data))

    def _next_chunk(self) -> bytes:
        """Joins small pieces, since a far link carries only a few chunks in each round trip."""
        pieces, size = [self._left_over], len(self._left_over)
        self._left_over = b""
        while self._outgoing and size < CHUNK_BYTES:
            piece = next(self._outgoing[0], None)
            if piece is None:
                self._outgoing.popleft()
            elif (size := size + len(piece)) > CHUNK_BYTES:
                self._left_over = piece
            else:
                pieces.append(piece)
        return b"".join(filter(None, pieces))

    def expect(self, views: Iterable[memoryview], when_full: Callable[[], None]) -> None:
        self._incoming.extend(view for view in views if len(view))
        self._incoming.append(when_full)
        self._report_full()

    def received(self, chunk: Chunk) -> None:
        data = memoryview(chunk.data)
        while data:
            room = self._incoming.popleft() if self._incoming else None
            if not isinstance(room, memoryview):
                raise ProtocolError("more bytes arrived than were announced")
            count = min(len(room), len(data))
            room[:count] = data[:count]
            data = data[count:]
            if count < len(room):
                self._incoming.appendleft(room[count:])
            self._report_full()
        self._send(Ack())

    def _report_full(self) -> None:
        while self._incoming and not isinstance(when_full := self._incoming[0], memoryview):
            self._incoming.popleft()
            when_full()

    def close(self) -> None:
        self._outgoing.clear()
        self._left_over = b""
        self._incoming.clear()
