"""One trainer's connection to this node, and everything that the node holds for it."""

import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from rpcloader.net import messages
from rpcloader.net.addresses import MAX_WORKERS
from rpcloader.net.chunk_stream import CHUNK_BYTES, ChunkStream
from rpcloader.net.encryption import KEY_BYTES
from rpcloader.net.handshake import TOKEN_BYTES, Hello
from rpcloader.net.messages import HeldResult, InlinePayload, Message, ProtocolError
from rpcloader.node.shared import commands
from rpcloader.node.supervisor.children import StackFile
from rpcloader.node.supervisor.data_port import DataConnection
from rpcloader.node.supervisor.replica import NodeReplica, Resources
from rpcloader.node.supervisor.scheduling.fair_share import Usage
from rpcloader.node.supervisor.scheduling.records import NodeAttempt
from rpcloader.node.supervisor.shared_memory import (
    SPARE_LIFETIME_S,
    ByteRange,
    SharedRegion,
    Upload,
    UploadFile,
)
from rpcloader.system.rate_limit import RateLimit

_MAX_ECHO_BYTES = 64 << 20
_numbers = itertools.count(1)


class NodeRoute(Protocol):
    """Carries tensor bytes in order: the DataConnection, or chunks where there is none."""

    def send(self, fd: int | None, spans: list[ByteRange]) -> None:
        """Sends these spans of the file, or without a file as many zeros."""

    def expect(self, room: memoryview, when_full: Callable[[], None]) -> None: ...


class _Chunks:
    """The route among the messages of the control connection. Large pickles always take it."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.stream = ChunkStream(send)

    def send(self, fd: int | None, spans: list[ByteRange]) -> None:
        def pieces() -> Iterator[bytes]:
            for offset, size in spans:
                for start in range(0, size, CHUNK_BYTES):
                    count = min(CHUNK_BYTES, size - start)
                    yield bytes(count) if fd is None else os.pread(fd, count, offset + start)

        self.stream.write(pieces())

    def expect(self, room: memoryview, when_full: Callable[[], None]) -> None:
        self.stream.expect([room], when_full)


@dataclass(eq=False)
class _Result:
    attempt: NodeAttempt
    region: SharedRegion
    head: list[ByteRange]
    parts: list[ByteRange]


@dataclass
class SessionLimits:
    """The launcher's limits, as they apply to each session."""

    workers: int
    max_message_bytes: int
    # A trainer's own local node runs as many workers as its loaders ask for, as torch would.
    grows: bool


class Session:
    """Turns one trainer's messages into calls on its replicas, and their reports into messages.

    It owns that trainer's attempts, held results and uploads, and frees them all when it closes.
    """

    def __init__(
        self,
        resources: Resources,
        limits: SessionLimits,
        hello: Hello,
        needs_flush: Callable[["Session"], None],
        end: Callable[["Session", str], None],
    ) -> None:
        self.name, self.number = hello.name, next(_numbers)
        self.is_trainer = hello.role == "trainer"
        self.max_message_bytes = min(limits.max_message_bytes, hello.max_message_bytes)
        self.usage = Usage()
        self.compress = False
        self.samples = 0
        self.replicas: dict[int, NodeReplica] = {}
        self.outbox: list[Message] = []
        self.timeout_s = hello.timeout_s
        self.trainer_token, self.node_token = (secrets.token_bytes(TOKEN_BYTES) for _ in range(2))
        self.data_keys = secrets.token_bytes(2 * KEY_BYTES) if hello.encrypt else b""
        self._node, self._limits, self._needs_flush, self._end = resources, limits, needs_flush, end
        self._chunks = _Chunks(self.send)
        # The route for tensors, which the trainer's Configure chooses.
        self._tensors: NodeRoute = self._chunks
        self._data: DataConnection | None = None
        self._has_had_data = False
        self._configured = self._draining = self._closed = False
        self._attempts: dict[int, NodeAttempt] = {}
        self._results: dict[int, _Result] = {}
        self._uploads: dict[int, Upload] = {}
        self._spare_file: tuple[UploadFile, float] | None = None
        self._stacks = StackFile(resources.event_loop)
        self._output_limit = RateLimit()

    @property
    def is_idle(self) -> bool:
        return not self._attempts and not self._results

    def send(self, message: Message) -> None:
        if not self.outbox:
            self._needs_flush(self)
        self.outbox.append(message)

    def relay(self, message: Message) -> None:
        """Sends on what a child process has reported."""
        if isinstance(message, messages.Dropped):
            self._output_limit.dropped += message.count
        elif not isinstance(message, messages.Output) or self._output_limit.admits(
            time.monotonic()
        ):
            self.send(message)

    def _report_dropped_output(self) -> None:
        if self._output_limit.dropped:
            self.send(messages.Dropped(self._output_limit.take_dropped()))

    def stack_file(self) -> int:
        return self._stacks.fileno()

    def _send_stack(self, number: int) -> None:
        replica = self.replicas.get(number)
        name, pid = replica.busiest_process() if replica else ("", None)
        self._stacks.ask(pid, lambda dump: self.send(messages.Stack(number, name, dump)))

    def attach_data(self, connection: socket.socket) -> bool:
        # A second connection is refused, as it would use the same keys and nonces.
        if self._has_had_data or self._configured:
            return False
        self._has_had_data = True
        self._data = DataConnection(
            self._node.event_loop, connection, self.node_token, self.data_keys, self._data_lost
        )
        return True

    def _data_lost(self) -> None:
        if self._configured:
            self._end(self, "its connection closed")
        else:
            self._close_data()

    def _close_data(self) -> None:
        self._tensors = self._chunks
        if self._data:
            self._data.close()
            self._data = None

    def handle(self, message: messages.ToNode) -> None:
        match message:
            case messages.SubmitAttempt():
                self._accept(message)
            case messages.Prioritize():
                if attempt := self._attempts.get(message.attempt):
                    self._node.fair_share.prioritize(attempt)
            case messages.Pull():
                self._transmit(message.attempt)
            case messages.Release():
                self._release(message.attempt)
            case messages.Chunk():
                self._chunks.stream.received(message)
            case messages.Ack():
                self._chunks.stream.acknowledged()
            case messages.Put():
                self._receive_upload(message)
            case messages.OpenReplica():
                self._open(message)
            case messages.AddSteps():
                self._add_steps(message)
            case messages.CloseReplica():
                if replica := self.replicas.pop(message.replica, None):
                    replica.close()
            case messages.CloseDedicatedWorker():
                if replica := self.replicas.get(message.replica):
                    replica.close_dedicated(message.dedicated_worker)
            case messages.RenewWorkers():
                reply = partial(self.send, messages.WorkersEnded(message.number))
                if replica := self.replicas.get(message.replica):
                    replica.renew_workers(reply)
                else:
                    reply()
            case messages.AskStack():
                self._send_stack(message.replica)
            case messages.Compress():
                self.compress = message.on
            case messages.Configure():
                self._configure(message.data_connection)
            case messages.Echo():
                self._echo(message.size)
            case messages.Goodbye():
                self._end(self, "it left")

    def _configure(self, data_connection: bool) -> None:
        if self._configured or (data_connection and not self._data):
            raise ProtocolError("the data connection was not set up as announced")
        self._configured = True
        if data_connection and self._data:
            self._tensors = self._data
        else:
            self._close_data()

    def _open(self, request: messages.OpenReplica) -> None:
        if request.replica in self.replicas or request.max_workers > MAX_WORKERS:
            raise ProtocolError("a replica was opened twice, or with too many workers")
        workers = min(request.max_workers, self._limits.workers) or self._node.tuner.slots
        if self._limits.grows and request.max_workers:
            workers = request.max_workers
            self._node.fair_share.slots = max(self._node.fair_share.slots, workers)
        steps = [self._take_upload(step) for step in request.steps]
        replica = self.replicas[request.replica] = NodeReplica(
            self._node, self, request, steps, workers
        )
        parent = self.replicas.get(request.parent)
        if request.parent and not (parent and parent.ready and parent.template.process):
            self.lost(
                replica, messages.ReplicaLost(replica.number, "the loss of its parent", False)
            )
        else:
            replica.template.build(parent.template if parent else None)

    def _add_steps(self, message: messages.AddSteps) -> None:
        replica = self.replicas.get(message.replica)
        if replica and not replica.template.needs_steps:
            raise ProtocolError(f"replica {message.replica} has asked for no steps")
        steps = [self._take_upload(step) for step in message.steps]
        if replica:
            replica.template.add_steps(steps, message.has_more)
        else:
            for step in steps:  # The steps crossed the report that the replica is lost.
                self.discard(step)

    def lost(self, replica: NodeReplica, report: Message) -> None:
        del self.replicas[replica.number]
        self.send(report)
        replica.close()

    def _accept(self, message: messages.SubmitAttempt) -> None:
        number = message.attempt
        if number in self._attempts or number in self._results:
            raise ProtocolError(f"attempt {number} was sent twice")
        request = self._take_upload(message.request)
        replica = self.replicas.get(message.replica)
        if replica is None or not replica.ready or self._draining:
            self.discard(request)
            self.send(messages.Returned(number))
            return
        attempt = self._attempts[number] = NodeAttempt(
            replica.queue,
            dedicated=bool(message.dedicated_worker),
            urgent=message.urgent,
            needs_slot=message.needs_slot,
            message=message,
            request=request,
        )
        replica.accept(attempt)

    def finished(
        self, attempt: NodeAttempt, done: commands.Done, region: SharedRegion | None
    ) -> None:
        ready, counters = done.ready, self._node.counters
        self._forget(attempt)
        ready.timing.rivals_s = self.usage.take_rivals_s()
        counters.batches += ready.timing.samples > 0
        counters.samples += ready.timing.samples
        self.samples += ready.timing.samples
        result = ready.result
        if isinstance(result, HeldResult):
            assert region
            head = [(done.head_offset, result.head_size)] if result.head is None else []
            parts = _merged(done.part_offsets, [part.size for part in result.parts])
            self._results[ready.attempt] = _Result(attempt, region, head, parts)
        elif isinstance(result, InlinePayload):
            counters.sent_bytes += len(result.head) + sum(map(len, result.buffers))
        if not self._attempts:
            self._report_dropped_output()  # The trainer may be about to end.
        self.send(ready)

    def abandoned(self, attempt: NodeAttempt, reply: Message) -> None:
        self._forget(attempt)
        self.send(reply)

    def _forget(self, attempt: NodeAttempt) -> None:
        del self._attempts[attempt.message.attempt]
        self.discard(attempt.request)

    def _transmit(self, number: int) -> None:
        result = self._results.get(number)
        if result is None:
            raise ProtocolError(f"attempt {number} has no result to pull")
        self._node.counters.sent_bytes += sum(size for _, size in (*result.head, *result.parts))
        self._chunks.send(result.region.fd, result.head)
        self._tensors.send(result.region.fd, result.parts)

    def _release(self, number: int) -> None:
        if result := self._results.pop(number, None):
            self._node.fair_share.release(result.attempt)
            self._node.spare_regions.put(result.region, time.monotonic())
        elif attempt := self._attempts.get(number):
            self._node.replicas[attempt.queue].cancel(attempt)

    def _receive_upload(self, put: messages.Put) -> None:
        size = put.head_size + sum(put.sizes)
        if size > self.max_message_bytes:
            raise ProtocolError(messages.too_large("An upload", size, self.max_message_bytes))
        if put.upload in self._uploads:
            raise ProtocolError(f"upload {put.upload} was announced twice")
        if self._spare_file and self._spare_file[0].size >= size:
            file, self._spare_file = self._spare_file[0], None
        else:
            file = UploadFile(size)
        upload = self._uploads[put.upload] = Upload(
            commands.UploadedPayload(put.head_size, put.sizes), file
        )
        self._chunks.expect(file.view[: put.head_size], upload.part_arrived)
        self._tensors.expect(file.view[put.head_size : size], upload.part_arrived)

    def _take_upload(self, request: InlinePayload | int) -> InlinePayload | Upload:
        if isinstance(request, InlinePayload):
            return request
        if request not in self._uploads:
            raise ProtocolError(f"upload {request} was never announced")
        return self._uploads.pop(request)

    def discard(self, upload: InlinePayload | Upload) -> None:
        """Frees a payload that has been used. The last upload's file is kept for the next one."""
        if isinstance(upload, InlinePayload):
            return
        if upload.complete and not self._closed:
            self._drop_spare_file()
            self._spare_file = (upload.file, time.monotonic())
        else:
            upload.file.close()  # Late bytes still land in the mapping, which outlives the fd.

    def _drop_spare_file(self) -> None:
        if self._spare_file:
            self._spare_file[0].close()
            self._spare_file = None

    def tidy(self, now: float) -> None:
        self._report_dropped_output()
        if self._spare_file and now - self._spare_file[1] > SPARE_LIFETIME_S:
            self._drop_spare_file()

    def _echo(self, size: int) -> None:
        if size > _MAX_ECHO_BYTES:
            raise ProtocolError(f"an echo can't exceed {_MAX_ECHO_BYTES} bytes")
        self._tensors.send(None, [(0, size)])

    def drain(self) -> None:
        self._draining = True
        self.send(messages.Draining())
        for replica in self.replicas.values():
            replica.hand_back_waiting()

    def close(self) -> None:
        self._closed = True
        self._chunks.stream.close()
        self._close_data()
        while self.replicas:
            self.replicas.popitem()[1].close()
        for number in list(self._results):
            self._release(number)
        for upload in self._uploads.values():
            upload.file.close()
        self._drop_spare_file()
        self._stacks.close()


def _merged(offsets: list[int], sizes: list[int]) -> list[ByteRange]:
    spans: list[ByteRange] = []
    for offset, size in zip(offsets, sizes, strict=True):
        if spans and sum(spans[-1]) == offset:
            spans[-1] = (spans[-1][0], spans[-1][1] + size)
        elif size:
            spans.append((offset, size))
    return spans
