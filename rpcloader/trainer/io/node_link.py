"""One connected node, as the I/O thread sees it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator

import zmq

from rpcloader.net import messages, sockets
from rpcloader.net.dialer import Connection
from rpcloader.net.messages import INLINE_BYTES, InlinePayload, Message
from rpcloader.net.pool_options import PoolOptions
from rpcloader.payload.pickling import Payload
from rpcloader.system.rate_limit import doubled_pause
from rpcloader.trainer.io.data_connection import Download, Transfers
from rpcloader.trainer.io.membership import WantedNode
from rpcloader.trainer.io.routes import ChunkRoute, DataRoute, RoundTripEstimator, Route
from rpcloader.trainer.scheduling.compression_policy import CompressionPolicy
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import ReceivedResult, next_number

_GOODBYE_LINGER_MS = 200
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
        self._needs_flush = needs_flush
        self._outbox: list[Message] = []
        self._after_flush: deque[Callable[[], None]] = deque()

        def on_error(error: Exception) -> None:
            post(lose, self, str(error))

        self._chunks = ChunkRoute(self.send, self._round_trip, post, on_error)
        self._tensors: Route = self._chunks
        if connection.data:
            timeout_s = options.node_timeout
            transfers = Transfers(connection.data, connection.data_keys, timeout_s, on_error)
            self._tensors = DataRoute(
                transfers, timeout_s, self.send, self._after_flush.append, self._round_trip, post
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
                    self._chunks.stream.received(message)
                elif isinstance(message, messages.Ack):
                    self._acknowledged()
                elif self.open:
                    yield message

    def _ping(self) -> None:
        """Times an empty chunk, as the kernel's own measure ends at the first tunnel or proxy."""
        now = time.perf_counter()
        if self._chunks.stream.ping():
            self._pinged_at, self._next_ping_at = now, now + self._ping_pause_s
            self._bytes_before_ping = self._bytes_on_their_way
            self._ping_pause_s = doubled_pause(
                self._ping_pause_s, _FIRST_PING_PAUSE_S, _MAX_PING_PAUSE_S
            )

    def _acknowledged(self) -> None:
        if self._pinged_at is not None:
            self._round_trip.pinged(time.perf_counter() - self._pinged_at, self._bytes_before_ping)
            self._pinged_at = None
        self._chunks.stream.acknowledged()

    def inline_or_upload(self, payload: Payload) -> InlinePayload | int:
        """Returns what stands for `payload` in a message. A large payload is uploaded apart."""
        if payload.size <= INLINE_BYTES:
            return payload.inline()
        number, views = next_number(), [buffer.data.data for buffer in payload.buffers]
        self.send(messages.Put(number, len(payload.head), [len(view) for view in views]))
        self._chunks.upload([memoryview(payload.head)])
        self._tensors.upload(views)
        return number

    def keep_open(self, now: float) -> None:
        self._tensors.keep_open(now)

    def pull(
        self, attempt: int, download: Download, when_done: Callable[[ReceivedResult], None]
    ) -> None:
        """Fetches a held result. Its pickle and its tensors arrive apart, in either order."""
        self.send(messages.Pull(attempt))
        size, parts_left = sum(map(len, download.head_room + download.tensor_room)), 2
        self._bytes_on_their_way += size

        def part_done() -> None:
            nonlocal parts_left
            parts_left -= 1
            if not parts_left and self.open:
                self._bytes_on_their_way -= size
                self._update_compression(download)
                when_done(download.received)

        self._chunks.fill(download.head_room, download, part_done)
        self._tensors.download(download, part_done)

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
        self._tensors.close()
        self.connection.close(_GOODBYE_LINGER_MS)
