"""One connected node, as the I/O thread sees it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import zmq

from rpcloader.net import messages, sockets
from rpcloader.net.chunk_stream import ChunkStream, split
from rpcloader.net.dialer import Connection
from rpcloader.net.messages import INLINE_BYTES, InlinePayload, Message
from rpcloader.net.pool_options import PoolOptions
from rpcloader.payload.pickling import Payload
from rpcloader.trainer.io.data_connection import Download, Transfers
from rpcloader.trainer.io.membership import WantedNode
from rpcloader.trainer.io.round_trip import RoundTripEstimator
from rpcloader.trainer.scheduling.compression_policy import CompressionPolicy
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import ReceivedResult, next_number

_GOODBYE_LINGER_MS = 200
# Cloud NATs forget a connection after four idle minutes.
_MAX_IDLE_S = 30.0
# A ping goes only with other messages, so an idle link has none.
_FIRST_PING_PAUSE_S, _MAX_PING_PAUSE_S = 0.01, 0.5


class NodeLink:
    """One connection to a node. Messages gather until the loop flushes them, once a turn.

    A link that is lost is never used again: the node gets a new one, and builds its replicas anew.
    """

    def __init__(
        self,
        wanted: WantedNode,
        connection: Connection,
        options: PoolOptions,
        post: Callable[..., None],
        needs_flush: Callable[["NodeLink"], None],
        lose: Callable[["NodeLink", str], None],
    ) -> None:
        self.wanted, self.connection, self.name = wanted, connection, wanted.name
        # What the scheduler and the rollouts know this link by.
        self.node = ConnectedNode(wanted.name)
        self.executable = connection.welcome.executable
        self.max_message_bytes = int(
            min(options.max_message_bytes, connection.welcome.max_message_bytes)
        )
        self.open = True
        self.draining = False
        self._round_trip = RoundTripEstimator()
        # The bytes of the results that have been pulled and have not arrived.
        self._bytes_on_their_way = self._bytes_before_ping = 0
        self._pinged_at: float | None = None
        self._next_ping_at, self._ping_pause_s = 0.0, _FIRST_PING_PAUSE_S
        self._post, self._needs_flush = post, needs_flush
        self._outbox: list[Message] = []
        # A transfer's time limit must not start before the node has been told of it.
        self._after_flush: deque[Callable[[], None]] = deque()
        self._chunks = ChunkStream(self.send)
        self._chunks_free_at = 0.0
        self._max_idle_s = min(_MAX_IDLE_S, options.node_timeout / 3)
        self._data_used_at = time.monotonic()
        self._transfers = Transfers(
            connection.data,
            connection.data_keys,
            options.node_timeout,
            lambda error: post(lose, self, str(error)),
        )
        self._compression = CompressionPolicy() if options.compress == "auto" else None
        if options.compress is True:
            self.send(messages.Compress(True))
        self._ping()

    def __str__(self) -> str:
        return self.name

    @property
    def round_trip_s(self) -> float:
        return self._round_trip.seconds

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._needs_flush(self)
        self._outbox.append(message)

    def flush(self) -> None:
        """Raises zmq.Again if the connection has closed."""
        if self.open and time.perf_counter() >= self._next_ping_at:
            self._ping()
        outgoing, self._outbox = self._outbox, []
        for frame in messages.encode_frames(outgoing, messages.MAX_NODE_FRAME_BYTES):
            self.connection.control.send(frame, sockets.NOBLOCK)
        while self._after_flush and self.open:
            self._after_flush.popleft()()

    def receive(self) -> Iterator[messages.ToTrainer]:
        control = self.connection.control
        while self.open and sockets.has_input(control):
            received = messages.decode_for_trainer(control.recv(sockets.NOBLOCK))
            for message in received:
                if isinstance(message, messages.Chunk):
                    self._chunks.received(message)
                elif isinstance(message, messages.Ack):
                    self._acknowledged()
                elif self.open:
                    yield message

    def _ping(self) -> None:
        """Times an empty chunk, as the kernel's own measure ends at the first tunnel or proxy."""
        now = time.perf_counter()
        if self._chunks.ping():
            self._pinged_at, self._next_ping_at = now, now + self._ping_pause_s
            self._bytes_before_ping = self._bytes_on_their_way
            self._ping_pause_s = min(_MAX_PING_PAUSE_S, 2 * self._ping_pause_s)

    def _acknowledged(self) -> None:
        if self._pinged_at is not None:
            self._round_trip.pinged(time.perf_counter() - self._pinged_at, self._bytes_before_ping)
            self._pinged_at = None
        self._chunks.acknowledged()

    def inline_or_upload(self, payload: Payload) -> InlinePayload | int:
        """What to put in a message for `payload`. A large one is uploaded beside the message."""
        if payload.size <= INLINE_BYTES:
            return payload.inline()
        number, views = next_number(), [buffer.data.data for buffer in payload.buffers]
        self.send(messages.Put(number, len(payload.head), [len(view) for view in views]))
        if self.connection.data:
            self._after_flush.append(partial(self._transfers.upload, views))
            views = []
        self._chunks.write(split([memoryview(payload.head), *views]))
        return number

    def keep_data_connection_open(self, now: float) -> None:
        """An idle data connection has no heartbeats. An echo keeps it open, or finds it cut."""
        if self.connection.data and now - self._data_used_at > self._max_idle_s:
            self._data_used_at = now
            self.send(messages.Echo(1))
            self._after_flush.append(self._transfers.receive_byte)

    def pull(
        self, attempt: int, download: Download, when_done: Callable[[ReceivedResult], None]
    ) -> None:
        self.send(messages.Pull(attempt))
        self._data_used_at = time.monotonic()
        asked_at, routes_left = time.perf_counter(), 2
        room = download.head_room + ([] if self.connection.data else download.tensor_room)
        chunk_bytes = sum(map(len, room))
        data_bytes = sum(map(len, download.tensor_room)) if self.connection.data else 0
        self._bytes_on_their_way += chunk_bytes + data_bytes
        busy_s = self._round_trip.transferred

        def route_done() -> None:
            nonlocal routes_left
            routes_left -= 1
            if not routes_left and self.open:
                self._bytes_on_their_way -= chunk_bytes + data_bytes
                if data_bytes:
                    times = asked_at, download.started_at, download.ended_at
                    download.received.transfer_s += busy_s(data_bytes, *times)
                self._update_compression(download)
                when_done(download.received)

        def chunks_done() -> None:
            if room:
                now = time.perf_counter()
                times = asked_at, self._chunks_free_at, now
                download.received.transfer_s += busy_s(chunk_bytes, *times)
                self._chunks_free_at = now
            if not self.connection.data:
                self._transfers.finish(download, partial(self._post, route_done))
            route_done()

        if room:
            self._chunks.expect(room, chunks_done)
        else:
            chunks_done()
        if self.connection.data:
            when_received = partial(self._post, route_done)
            self._after_flush.append(partial(self._transfers.finish, download, when_received))

    def _update_compression(self, download: Download) -> None:
        if policy := self._compression:
            received, was_on = download.received, policy.on
            policy.observe(
                received.wire_bytes,
                received.decoded_bytes,
                received.transfer_s,
                download.cpu_s,
                time.perf_counter(),
            )
            if policy.on != was_on:
                self.send(messages.Compress(policy.on))

    def close(self) -> None:
        self.open = False
        # A forked child of the trainer may keep the connection open long after we close it.
        self._outbox = [messages.Goodbye()]
        with contextlib.suppress(zmq.Again):  # The node has already disconnected.
            self.flush()
        self._chunks.close()
        self._transfers.close()
        self.connection.close(_GOODBYE_LINGER_MS)
