"""The two routes that tensor bytes can take to and from a node, and the timing of their transfers.

A NodeLink picks its route once, on connecting. Large pickles always take the ChunkRoute.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from rpcloader.net import messages
from rpcloader.net.chunk_stream import ChunkStream, split
from rpcloader.trainer.io.data_connection import Download, Pump, Transfers

# The estimate is the shortest of this many pings, so that a pause of the trainer doesn't raise it.
_WINDOW_PINGS = 6
_MIN_BUSY_S = 1e-6
# Cloud NATs forget a connection after four idle minutes.
_MAX_IDLE_S = 30.0


class RoundTripEstimator:
    """Estimates a link's round trip, apart from the time that its bytes take.

    The estimate follows a falling delay at once, and a rising one within a few pings. A ping also
    waits behind the results that are on their way to the trainer. Counting that wait as distance
    would put ever more work on a narrow link, so the wait never raises the estimate.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent: deque[float] = deque(maxlen=_WINDOW_PINGS)
        self._best_bytes_per_s = 0.0
        # The transfers since the last ping.
        self._bytes, self._busy_s = 0, 0.0

    def pinged(self, elapsed_s: float, bytes_ahead: int) -> None:
        """Records a ping. `bytes_ahead` were on their way to the trainer when it was sent."""
        if self._bytes:
            rate = self._bytes / max(self._busy_s, _MIN_BUSY_S)
            self._best_bytes_per_s = max(self._best_bytes_per_s, rate)
            self._bytes, self._busy_s = 0, 0.0
        if bytes_ahead and self._recent:
            rate = self._best_bytes_per_s
            queued_s = bytes_ahead / rate if rate else elapsed_s
            elapsed_s = min(elapsed_s, max(self.seconds, elapsed_s - queued_s))
        self._recent.append(elapsed_s)
        self.seconds = min(self._recent)

    def transferred(self, size: int, asked_at: float, free_at: float, ended_at: float) -> float:
        """Returns how long the transfer kept the link busy.

        Its first byte can't come before a round trip has passed and the previous transfer is over.
        """
        if not self._recent or ended_at - asked_at < self.seconds:
            self.seconds = ended_at - asked_at
            self._recent.append(self.seconds)
        busy_s = max(0.0, ended_at - max(free_at, asked_at + self.seconds))
        self._bytes += size
        self._busy_s += busy_s
        return busy_s


class Route(Protocol):
    """Carries tensor bytes in order, after a message has announced them."""

    def upload(self, views: list[memoryview]) -> None: ...

    def download(self, download: Download, when_done: Callable[[], None]) -> None:
        """Receives and decodes the tensors, then calls `when_done` on the I/O thread."""

    def keep_open(self, now: float) -> None: ...

    def close(self) -> None: ...


class ChunkRoute:
    """Carries bytes as chunks among the messages of the control connection."""

    def __init__(
        self,
        send: Callable[[messages.Message], None],
        round_trip: RoundTripEstimator,
        post: Callable[..., None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.stream = ChunkStream(send)
        self._round_trip, self._post = round_trip, post
        self._decoding = Pump("rpcloader-decode", on_error)
        self._free_at = 0.0

    def upload(self, views: list[memoryview]) -> None:
        self.stream.write(split(views))

    def fill(self, room: list[memoryview], download: Download, then: Callable[[], None]) -> None:
        """Receives a part of the download into `room`, and adds to its transfer time."""
        asked_at, size = time.perf_counter(), sum(map(len, room))

        def filled() -> None:
            now = time.perf_counter()
            busy_s = self._round_trip.transferred(size, asked_at, self._free_at, now)
            download.received.transfer_s += busy_s
            self._free_at = now
            then()

        if size:
            self.stream.expect(room, filled)
        else:
            then()

    def download(self, download: Download, when_done: Callable[[], None]) -> None:
        def decode() -> None:
            download.decode()
            self._post(when_done)

        self.fill(download.tensor_room, download, partial(self._decoding.put, decode))

    def keep_open(self, now: float) -> None:
        """ZeroMQ's heartbeats keep the control connection open."""

    def close(self) -> None:
        self.stream.close()
        self._decoding.close()


class DataRoute:
    """Carries bytes over the data connection, whose own threads block for them."""

    def __init__(
        self,
        transfers: Transfers,
        node_timeout_s: float,
        send: Callable[[messages.Message], None],
        after_flush: Callable[[Callable[[], None]], None],
        round_trip: RoundTripEstimator,
        post: Callable[..., None],
    ) -> None:
        self._transfers, self._send = transfers, send
        # A transfer's time limit must not start before the node has been told of the transfer.
        self._after_flush = after_flush
        self._round_trip, self._post = round_trip, post
        self._max_idle_s = min(_MAX_IDLE_S, node_timeout_s / 3)
        self._used_at = time.monotonic()

    def upload(self, views: list[memoryview]) -> None:
        self._after_flush(partial(self._transfers.upload, views))

    def download(self, download: Download, when_done: Callable[[], None]) -> None:
        asked_at, size = time.perf_counter(), sum(map(len, download.tensor_room))
        self._used_at = time.monotonic()

        def arrived() -> None:
            if size:
                times = asked_at, download.started_at, download.ended_at
                download.received.transfer_s += self._round_trip.transferred(size, *times)
            when_done()

        self._after_flush(partial(self._transfers.finish, download, partial(self._post, arrived)))

    def keep_open(self, now: float) -> None:
        """An idle data connection has no heartbeats. An echo keeps it open, or finds it cut."""
        if now - self._used_at > self._max_idle_s:
            self._used_at = now
            self._send(messages.Echo(1))
            self._after_flush(self._transfers.receive_byte)

    def close(self) -> None:
        self._transfers.close()
