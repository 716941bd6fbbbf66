"""One process that reads a stream from a cursor onwards, as the trainer sees it."""

import enum
import time
from collections import deque
from typing import NamedTuple

from rpcloader.net.messages import StreamReport
from rpcloader.payload import requests
from rpcloader.payload.pickling import pack_request
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.epochs.stream_cursor import StreamCursor, StreamProgress
from rpcloader.trainer.scheduling.records import DedicatedWorker, ReceivedResult, Task

_READ_ON = pack_request(requests.Read(None))


class Reason(enum.Enum):
    """Why a reader is started. For the last three, the stream's own reader goes on meanwhile."""

    NEW_EPOCH = enum.auto()
    # The stream's reader has died, failed, or been interrupted.
    RESTART = enum.auto()
    STUCK = enum.auto()
    NODE_JOINED = enum.auto()
    SLOW = enum.auto()


class StreamSource(NamedTuple):
    """What all readers of one epoch share."""

    deployment: Deployment
    results: ResultQueue
    progress: StreamProgress


class ReadPace(NamedTuple):
    """The mean time of a stream's batch on one node: in its worker, and on the node's link."""

    work_s: float
    link_s: float

    def round_s(self, streams: int, workers: float) -> float:
        """Returns the time in which the node gives one batch of each of that many such streams."""
        return max(self.work_s * max(1, streams / workers), self.link_s * streams)


class Reader:
    """Starts a dedicated worker at `cursor`, and keeps a few reads in flight, oldest first.

    The worker gets there by the first of `seeks`. Its first read reports that it has diverged
    unless the checksums prove that it is in the same place of the same stream.
    """

    def __init__(
        self,
        source: StreamSource,
        index: int,
        cursor: StreamCursor,
        reason: Reason,
        worker: DedicatedWorker,
        seeks: list[requests.Seek] | None = None,
    ) -> None:
        self._source, self._index, self._plan = source, index, source.progress.plan
        self._values = source.deployment.shared_values
        self._shared = source.progress.shared[self._plan.stream_at(index)]
        self.cursor, self.reason, self.worker = cursor, reason, worker
        self.seeks = seeks or cursor.seeks(self._plan.trusts_state)
        self.started_at, self.first_batch = time.monotonic(), cursor.delivered
        self.reads: deque[Task] = deque()
        # If set, the worker may not be where the cursor is, and this reader can't be used.
        self.is_torn = False
        # The node that gave its last batch, and that node's number of workers.
        self.node, self.node_workers = "", 1
        # The batches that have been timed since `take_pace`, and the sums of their times.
        self.timed, self._work_s, self._link_s = 0, 0.0, 0.0
        self._first_read: Task | None = None
        # A second reader's tasks must not wait behind the stream's own, which may never end.
        is_second = reason not in (Reason.NEW_EPOCH, Reason.RESTART)
        self._queue = source.results.another_queue() if is_second else source.results.queue

    @property
    def outcome(self) -> object:
        """The outcome of the oldest read, or None while there is none."""
        return self.reads[0].outcome if self.reads else None

    @property
    def pace(self) -> ReadPace:
        return ReadPace(self._work_s / self.timed, self._link_s / self.timed)

    def take_pace(self) -> ReadPace:
        pace = self.pace
        self.timed, self._work_s, self._link_s = 0, 0.0, 0.0
        return pace

    def top_up(self, depth: int = 0) -> None:
        """Requests reads until `depth` are in flight, which by default is the plan's."""
        plan, feed, values = self._plan, self._source.progress.feed, self._values
        depth = depth or (values.followed and plan.torch_depth) or plan.depth
        while len(self.reads) < depth and not self.cursor.ended:
            count, batch = self.cursor.delivered + len(self.reads), None
            if feed:
                place = count * plan.stride + plan.stream_at(self._index)
                if place < len(feed.batches):
                    batch = feed.batches[place]
                elif not feed.is_complete or place - plan.stride >= len(feed.batches):
                    return  # The sampler has yet to give this batch, or the end is requested.
            begin = None if self._first_read else self._describe_pass()
            read = requests.Read(begin, batch, self._shared.for_request(count, values))
            request = pack_request(read) if any(read) else _READ_ON
            # Positions follow the order of delivery, so that the scheduler knows which is due.
            task = Task(self._queue, count * plan.count + self._index, request, self.worker)
            was_torn, self.is_torn = self.is_torn, True
            self._first_read = self._first_read or task
            self.reads.append(task)
            self._source.results.submit_soon([task])
            self.is_torn = was_torn

    def _describe_pass(self) -> requests.StreamPass:
        plan, cursor, feed = self._plan, self.cursor, self._source.progress.feed
        stream, seek = plan.stream_at(self._index), self.seeks[0]
        is_recovery = self.reason is not Reason.NEW_EPOCH or cursor.is_loaded
        return requests.StreamPass(
            stream=stream,
            streams=plan.streams,
            base_seed=plan.base_seed,
            shared_seed=plan.seed_of_all,
            number=plan.number,
            reseed=cursor.reseed,
            continued=plan.continued,
            persistent_state=cursor.persistent_state,
            abandoned=cursor.abandoned,
            must_be_exact=is_recovery and not plan.trusts_state,
            position=cursor.delivered,
            seek=seek,
            skipped_batches=tuple(feed.batches[stream :: plan.stride][: seek.skip] if feed else ()),
            shared_changes=self._shared.changes,
        )

    def accept(self, report: StreamReport) -> None:
        """Takes the oldest read, which has not diverged, as the stream's next batch or its end."""
        if self.reads[0] is self._first_read:
            seek = self.seeks[0]
            if seek.skip and seek.state is None:
                self._source.deployment.spec.records.streams_repeat = True
            self.cursor = self.cursor.reached_by(seek)
        self.cursor = self.cursor.before(report)

    def advance(self, result: ReceivedResult, report: StreamReport) -> None:
        """Moves past the oldest read, which has been accepted."""
        self.is_torn = True
        self.cursor = self.cursor.after(report)
        self.node, self.node_workers = result.node, result.workers
        if self.reads[0] is not self._first_read:  # The first includes the way to the cursor.
            self.timed += 1
            self._work_s += result.timing.total_s
            self._link_s += result.transfer_s
        self._source.results.take(self.reads[0])
        self.reads.popleft()
        self.top_up()
        self.is_torn = False

    def catch_up(self, target: StreamCursor) -> bool | None:
        """Discards the batches that the stream has delivered since this reader started.

        Returns whether they were the same batches, or None while some have yet to come.
        """
        while not self.is_torn and self.cursor.delivered < target.delivered:
            self.top_up()
            if (outcome := self.outcome) is None:
                return None
            if not (report := report_of_batch(outcome)):
                return False
            assert isinstance(outcome, ReceivedResult)
            self.accept(report)
            self.advance(outcome, report)
        is_level = self.cursor.delivered == target.delivered
        return is_level and not self.is_torn and self.cursor.chain == target.chain

    def after_answered_reads(self) -> StreamCursor | None:
        """Returns the cursor at the first read that has no answer, if only batches precede it."""
        cursor = self.cursor
        for task in self.reads:
            if task.outcome is None:
                return cursor
            if not (report := report_of_batch(task.outcome)):
                break
            if task is self._first_read:
                cursor = cursor.reached_by(self.seeks[0])
            cursor = cursor.after(report)
        return None

    def end(self) -> None:
        """Marks the stream as ended. The worker stays only if the next epoch goes on in it."""
        self.is_torn = True
        self.cursor = self.cursor.changed(ended=True)
        self._drop_reads()
        if not self._plan.continued:
            self._source.deployment.close_dedicated(self.worker)
        self.is_torn = False

    def stop(self) -> None:
        self.is_torn = True
        self._drop_reads()
        self._source.deployment.close_dedicated(self.worker)

    def _drop_reads(self) -> None:
        while self.reads:
            self._source.results.take(self.reads[-1])
            self.reads.pop()


def report_of(outcome: object) -> StreamReport | None:
    return outcome.stream_report if isinstance(outcome, ReceivedResult) else None


def report_of_batch(outcome: object) -> StreamReport | None:
    """Returns a read's report only if the read gave a batch, and no error, end or divergence."""
    report = None if getattr(outcome, "failure", None) else report_of(outcome)
    return None if report is None or report.diverged or report.ended else report
