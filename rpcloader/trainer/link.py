"""One connected node, as the I/O thread sees it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import zmq

from rpcloader.trainer.coding import CodingAdvisor
from rpcloader.trainer.dial import Connection
from rpcloader.trainer.membership import Member
from rpcloader.trainer.options import PoolOptions
from rpcloader.trainer.transfers import Arrival, Download, Transfers
from rpcloader.trainer.work import next_number
from rpcloader.wire import messages, sockets
from rpcloader.wire.chunks import ChunkStream, split
from rpcloader.wire.codec import Packed
from rpcloader.wire.messages import INLINE_BYTES, Message, Parcel

_GOODBYE_LINGER_MS = 200


class Link:
    def __init__(
        self,
        member: Member,
        connection: Connection,
        options: PoolOptions,
        post: Callable[..., None],
        has_mail: Callable[["Link"], None],
        lose: Callable[["Link", str], None],
    ) -> None:
        self.member, self.connection, self.name = member, connection, member.name
        self.number = next_number()
        self.executable = connection.welcome.executable
        self.max_message_bytes = int(
            min(options.max_message_bytes, connection.welcome.max_message_bytes)
        )
        self.open = True
        self.draining = False
        self._post, self._has_mail = post, has_mail
        self._outbox: list[Message] = []
        # A transfer's time limit must not start before the node has been told of it.
        self._after_flush: deque[Callable[[], None]] = deque()
        self._chunks = ChunkStream(self.send)
        self._chunks_free_at = 0.0
        self._transfers = Transfers(
            connection.data, options.node_timeout, lambda error: post(lose, self, str(error))
        )
        self._advisor = CodingAdvisor() if options.compress == "auto" else None
        if options.compress is True:
            self.send(messages.Coding(True))

    def __str__(self) -> str:
        return self.name

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._has_mail(self)
        self._outbox.append(message)

    def flush(self) -> None:
        """Raises zmq.Again if the connection has closed."""
        mail, self._outbox = self._outbox, []
        for frame in messages.encode_frames(mail):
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
                    self._chunks.acknowledged()
                elif self.open:
                    yield message

    def stow(self, packed: Packed) -> Parcel | int:
        """What to put in a message for `packed`. A large one is uploaded beside the message."""
        if packed.size <= INLINE_BYTES:
            return packed.parcel()
        number, views = next_number(), [buffer.data.data for buffer in packed.buffers]
        self.send(messages.Put(number, len(packed.head), [len(view) for view in views]))
        if self.connection.data:
            self._after_flush.append(partial(self._transfers.upload, views))
            views = []
        self._chunks.write(split([memoryview(packed.head), *views]))
        return number

    def pull(self, attempt: int, download: Download, when_done: Callable[[Arrival], None]) -> None:
        self.send(messages.Pull(attempt))
        asked_at, routes_left = time.perf_counter(), 2

        def route_done() -> None:
            nonlocal routes_left
            routes_left -= 1
            if not routes_left and self.open:
                self._advise(download)
                when_done(download.arrival)

        def chunks_done() -> None:
            if room:
                now = time.perf_counter()
                download.arrival.transfer_s += now - max(asked_at, self._chunks_free_at)
                self._chunks_free_at = now
            if not self.connection.data:
                self._transfers.finish(download, partial(self._post, route_done))
            route_done()

        room = download.head_room + ([] if self.connection.data else download.tensor_room)
        if room:
            self._chunks.expect(room, chunks_done)
        else:
            chunks_done()
        if self.connection.data:
            when_received = partial(self._post, route_done)
            self._after_flush.append(partial(self._transfers.finish, download, when_received))

    def _advise(self, download: Download) -> None:
        if advisor := self._advisor:
            arrival, was_on = download.arrival, advisor.on
            advisor.observe(
                arrival.wire_bytes,
                arrival.decoded_bytes,
                arrival.transfer_s,
                download.cpu_s,
                time.perf_counter(),
            )
            if advisor.on != was_on:
                self.send(messages.Coding(advisor.on))

    def close(self) -> None:
        self.open = False
        # A forked child of the trainer may keep the connection open long after we close it.
        self._outbox = [messages.Goodbye()]
        with contextlib.suppress(zmq.Again):  # Nobody is left to tell.
            self.flush()
        self._chunks.close()
        self._transfers.close()
        self.connection.close(_GOODBYE_LINGER_MS)
