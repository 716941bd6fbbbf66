"""One trainer's connection to this node, and everything that the node holds for it."""

import logging
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from rpcloader.node import commands
from rpcloader.node.dataport import DataConnection
from rpcloader.node.job import Job
from rpcloader.node.memory import SPARE_LIFETIME_S, Region, Span, Upload, UploadFile
from rpcloader.node.slots import Share
from rpcloader.node.work import Employer, Resources, Work
from rpcloader.wire import messages
from rpcloader.wire.chunks import ChunkStream, split
from rpcloader.wire.greeting import TOKEN_BYTES, Hello
from rpcloader.wire.messages import Manifest, Message, Parcel, ProtocolError

logger = logging.getLogger(__name__)

_MAX_ECHO_BYTES = 64 << 20
_MAX_WORKERS = 4096


@dataclass(eq=False)
class _Result:
    work: Work
    region: Region
    head: list[Span]
    parts: list[Span]


@dataclass
class Policy:
    workers: int
    max_message_bytes: int
    # A trainer's own local node runs as many workers as its loaders ask for, as torch would.
    grows: bool


class Session:
    def __init__(
        self,
        resources: Resources,
        policy: Policy,
        hello: Hello,
        has_mail: Callable[["Session"], None],
        end: Callable[["Session", str], None],
    ) -> None:
        self.name = hello.name
        self.is_trainer = hello.role == "trainer"
        self.max_message_bytes = min(policy.max_message_bytes, hello.max_message_bytes)
        self.share = Share()
        self.coding = False
        self.samples = 0
        self.jobs: dict[int, Job] = {}
        self.outbox: list[Message] = []
        self.timeout_s = hello.timeout_s
        self.trainer_token, self.node_token = (secrets.token_bytes(TOKEN_BYTES) for _ in range(2))
        self._node, self._policy, self._has_mail, self._end = resources, policy, has_mail, end
        self._chunks = ChunkStream(self.send)
        self._data: DataConnection | None = None
        self._configured = self._draining = self._closed = False
        self._work: dict[int, Work] = {}
        self._results: dict[int, _Result] = {}
        self._uploads: dict[int, Upload] = {}
        self._spare_file: tuple[UploadFile, float] | None = None
        self._echo_file: UploadFile | None = None

    @property
    def is_idle(self) -> bool:
        return not self._work and not self._results

    def send(self, message: Message) -> None:
        if not self.outbox:
            self._has_mail(self)
        self.outbox.append(message)

    def attach_data(self, connection: socket.socket) -> bool:
        if self._data or self._configured:
            return False
        self._data = DataConnection(
            self._node.reactor, connection, self.node_token, self._data_lost
        )
        return True

    def _data_lost(self) -> None:
        if self._configured:
            self._end(self, "its connection closed")
        else:
            self._close_data()

    def _close_data(self) -> None:
        if self._data:
            self._data.close()
            self._data = None

    def handle(self, message: messages.ToNode) -> None:
        match message:
            case messages.Task():
                self._accept(message)
            case messages.Urge():
                if work := self._work.get(message.attempt):
                    self._node.slots.urge(work)
            case messages.Pull():
                self._transmit(message.attempt)
            case messages.Release():
                self._release(message.attempt)
            case messages.Chunk():
                self._chunks.received(message)
            case messages.Ack():
                self._chunks.acknowledged()
            case messages.Put():
                self._receive_upload(message)
            case messages.Open():
                self._open(message)
            case messages.Close():
                if job := self.jobs.pop(message.job, None):
                    job.close()
            case messages.CloseLane():
                if job := self.jobs.get(message.job):
                    job.close_lane(message.lane)
            case messages.Coding():
                self.coding = message.on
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
        if not data_connection:
            self._close_data()

    def _open(self, request: messages.Open) -> None:
        if request.job in self.jobs or request.share > _MAX_WORKERS:
            raise ProtocolError("a job was opened twice, or with too many workers")
        workers = min(request.share or self._policy.workers, self._policy.workers)
        if self._policy.grows and request.share:
            workers = request.share
            self._node.slots.slots = max(self._node.slots.slots, workers)
        steps = [self._claim_upload(step) for step in request.steps]
        job = self.jobs[request.job] = Job(self._node, self, request, steps, workers)
        parent = self.jobs.get(request.parent)
        if request.parent and not (parent and parent.ready and parent.template):
            self.lost(job, messages.JobLost(job.number, "the loss of its parent", False))
        else:
            job.build(parent.template if parent else None)

    def lost(self, job: Employer, report: Message) -> None:
        del self.jobs[job.number]
        self.send(report)
        job.close()

    def _accept(self, task: messages.Task) -> None:
        if task.attempt in self._work or task.attempt in self._results:
            raise ProtocolError(f"attempt {task.attempt} was sent twice")
        request = self._claim_upload(task.request)
        job = self.jobs.get(task.job)
        if job is None or not job.ready or self._draining:
            if isinstance(request, Upload):
                self.discard(request)
            self.send(messages.Returned(task.attempt))
            return
        work = self._work[task.attempt] = Work(
            job.queue,
            in_lane=bool(task.lane),
            urgent=task.urgent,
            needs_slot=task.needs_slot,
            job=job,
            task=task,
            request=request,
        )
        job.accept(work)

    def finished(self, work: Work, done: commands.Done, region: Region | None) -> None:
        ready, tally = done.ready, self._node.tally
        del self._work[ready.attempt]
        ready.timing.rivals = self._node.slots.rivals(self.share)
        tally.batches += ready.timing.samples > 0
        tally.samples += ready.timing.samples
        self.samples += ready.timing.samples
        result = ready.result
        if isinstance(result, Manifest):
            assert region
            head = [(done.head_offset, result.head_size)] if result.head is None else []
            parts = _merged(done.part_offsets, [part.size for part in result.parts])
            self._results[ready.attempt] = _Result(work, region, head, parts)
        elif isinstance(result, Parcel):
            tally.sent_bytes += len(result.head) + sum(map(len, result.buffers))
        self.send(ready)

    def abandoned(self, work: Work, reply: Message) -> None:
        del self._work[work.task.attempt]
        self.send(reply)

    def _transmit(self, attempt: int) -> None:
        result = self._results.get(attempt)
        if result is None:
            raise ProtocolError(f"attempt {attempt} has no result to pull")
        self._node.tally.sent_bytes += sum(size for _, size in (*result.head, *result.parts))
        self._chunks.write(result.region.read(result.head + ([] if self._data else result.parts)))
        if self._data:
            self._data.send(result.region.fd, result.parts)

    def _release(self, attempt: int) -> None:
        if result := self._results.pop(attempt, None):
            self._node.slots.release(result.work)
            self._node.spare_regions.put(result.region, time.monotonic())
        elif work := self._work.get(attempt):
            work.job.cancel(work)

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
        upload = self._uploads[put.upload] = Upload(commands.Stored(put.head_size, put.sizes), file)
        self._chunks.expect([file.view[: put.head_size]], upload.part_arrived)
        if self._data:
            self._data.expect(file.view[put.head_size : size], upload.part_arrived)
        else:
            self._chunks.expect([file.view[put.head_size : size]], upload.part_arrived)

    def _claim_upload(self, request: Parcel | int) -> Parcel | Upload:
        if isinstance(request, Parcel):
            return request
        if request not in self._uploads:
            raise ProtocolError(f"upload {request} was never announced")
        return self._uploads.pop(request)

    def discard(self, upload: Upload) -> None:
        if upload.complete and not self._closed:
            self._drop_spare_file()
            self._spare_file = (upload.file, time.monotonic())
        else:
            upload.file.close()  # Bytes still on their way land in the mapping, and go with it.

    def _drop_spare_file(self) -> None:
        if self._spare_file:
            self._spare_file[0].close()
            self._spare_file = None

    def tidy(self, now: float) -> None:
        if self._spare_file and now - self._spare_file[1] > SPARE_LIFETIME_S:
            self._drop_spare_file()

    def _echo(self, size: int) -> None:
        if size > _MAX_ECHO_BYTES:
            raise ProtocolError(f"an echo can't exceed {_MAX_ECHO_BYTES} bytes")
        self._echo_file = self._echo_file or UploadFile(_MAX_ECHO_BYTES)
        if self._data:
            self._data.send(self._echo_file.fd, [(0, size)])
        else:
            self._chunks.write(split([self._echo_file.view[:size]]))

    def drain(self) -> None:
        self._draining = True
        self.send(messages.Draining())
        for job in self.jobs.values():
            job.hand_back_waiting()

    def close(self) -> None:
        self._closed = True
        self._chunks.close()
        self._close_data()
        while self.jobs:
            self.jobs.popitem()[1].close()
        for attempt in list(self._results):
            self._release(attempt)
        for upload in self._uploads.values():
            upload.file.close()
        self._drop_spare_file()
        if self._echo_file:
            self._echo_file.close()


def _merged(offsets: list[int], sizes: list[int]) -> list[Span]:
    spans: list[Span] = []
    for offset, size in zip(offsets, sizes, strict=True):
        if spans and sum(spans[-1]) == offset:
            spans[-1] = (spans[-1][0], spans[-1][1] + size)
        elif size:
            spans.append((offset, size))
    return spans
