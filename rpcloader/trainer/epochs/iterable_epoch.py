"""An epoch over an iterable dataset: a process per stream, read in turn as torch reads workers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.payload.pickling import pack_request
from rpcloader.payload.requests import FinishPasses
from rpcloader.trainer.client import calls
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue, unpack
from rpcloader.trainer.epochs.reader import StreamSource, report_of
from rpcloader.trainer.epochs.stream import Stream
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.epochs.stream_moves import StreamMoves
from rpcloader.trainer.scheduling.deployment_spec import DatasetRecords
from rpcloader.trainer.scheduling.records import DedicatedWorker, ReceivedResult, Task

_LOOK_AHEAD_WAIT_S = 30.0


@dataclass
class IdleWorkers:
    """Keeps the processes of persistent streams between two epochs."""

    deployment: Deployment | None = None
    workers: list[DedicatedWorker] = field(default_factory=list)
    retired: bool = False
    # The nodes that there were when the workers were last spread out.
    nodes: set[str] = field(default_factory=set)

    def take(self, deployment: Deployment, progress: StreamProgress) -> list[DedicatedWorker]:
        """Hands the workers over, unless they hold an outdated version of the dataset."""
        old, taken = self.deployment, self.workers if self.deployment is deployment else []
        if old and old.usable and not taken:
            self._finish_passes(old, progress)
        self.deployment, self.workers = None, []
        return taken

    def _finish_passes(self, deployment: Deployment, progress: StreamProgress) -> None:
        """Asks the old workers where abandoned passes ended, which spares new ones a replay."""
        bookmark = progress.bookmark
        for index, (worker, cursor) in enumerate(zip(self.workers, progress.cursors, strict=False)):
            if cursor.abandoned:
                request, what = pack_request(FinishPasses(cursor.abandoned)), "an epoch's end"
                outcome = calls.exchange(deployment, request, what, worker)
                has_answered = isinstance(outcome, ReceivedResult) and not outcome.failure
                if has_answered and (state := unpack(outcome, what)):
                    finished = cursor.changed(persistent_state=state, abandoned=())
                    bookmark.now = bookmark.now.with_cursor(index, finished)

    def retire(self) -> None:
        for worker in self.workers:
            assert self.deployment
            self.deployment.close_dedicated(worker)
        self.deployment, self.workers, self.retired = None, [], True


class IterableEpoch:
    """Delivers the streams' batches in turn, or as they come if the order doesn't matter."""

    def __init__(
        self,
        deploy: Callable[[], Deployment],
        progress: StreamProgress,
        allocator: Allocator | None = None,
        idle: IdleWorkers | None = None,
    ) -> None:
        self.progress, self.bookmark = progress, progress.bookmark
        self._deploy, self._allocator, self._idle = deploy, allocator, idle
        self._deployment: Deployment | None = None
        self._results: ResultQueue | None = None
        self._streams: list[Stream] = []
        self._moves: StreamMoves | None = None
        self._nodes_at_start: set[str] = set()
        self._placed_among: set[str] = set()
        # Keeps a checkpoint in a signal handler from reading ahead while the streams are changing.
        self._busy = False

    @property
    def batches(self) -> "IterableEpoch":
        return self

    @property
    def finished(self) -> bool:
        return self.progress.finished

    def next_ready(self) -> Task | None:
        """Waits for the next batch, and returns None at the epoch's end."""
        if self._moves and not self.progress.finished:
            self._busy = True
            try:
                self._moves.advance()
            finally:
                self._busy = False
        stream = self._next(lambda: False)
        if stream and stream.error:
            raise stream.error()
        return stream.reader.reads[0] if stream else None

    def ready_after(self, task: Task) -> Task | None:
        """Returns the read that will probably follow `task`, if it is here. Nothing is changed."""
        index = task.position % len(self._streams)
        in_turn = self._streams[index + 1 :] + self._streams[: index + 1]
        reads = next(stream.reader.reads for stream in in_turn if not stream.cursor.ended)
        following = next((read for read in reads if read is not task), None)
        report = report_of(following and following.outcome)
        return following if report and not (report.ended or report.diverged) else None

    def look_ahead(self) -> None:
        """Learns, for a checkpoint, whether the epoch is over and what each stream gives next."""
        deployment = self._deployment
        if self._busy or not self._streams or deployment is None or not deployment.usable:
            return
        limit_s = min(_LOOK_AHEAD_WAIT_S, self.progress.plan.timeout_s / 2 or _LOOK_AHEAD_WAIT_S)
        deadline = time.monotonic() + limit_s
        if not deployment.status.problem and not any(stream.error for stream in self._streams):
            self._next(lambda: not deployment.status.serving or time.monotonic() > deadline)
        for stream in self._streams:
            stream.has_batch()

    def _next(self, give_up: Callable[[], bool]) -> Stream | None:
        if self.progress.finished:
            return None
        self._busy = True
        try:
            deployment, results = self._start()
            deployment.wait(
                results,
                lambda: self._due() or self.progress.finished or give_up(),
                self._describe_wait,
                self.progress.plan.timeout_s,
            )
            return self._due()
        finally:
            self._busy = False

    def _start(self) -> tuple[Deployment, ResultQueue]:
        if self._deployment is None or self._results is None:
            self._deployment = self._deploy()
            self._results = self._deployment.result_queue(allocator=self._allocator)
        deployment, results, progress = self._deployment, self._results, self.progress
        if not self._streams:
            # Without this wait, all streams would go to the node that is ready first.
            deployment.wait_until_started(progress.plan.timeout_s)
            idle = dict(enumerate(self._idle.take(deployment, progress) if self._idle else []))
            progress.has_begun = True
            source = StreamSource(deployment, results, progress)
            self._streams = [Stream(source, n, idle.get(n)) for n in range(len(progress.cursors))]
            nodes = self._nodes_at_start = deployment.serving_nodes
            placed_among = self._placed_among = self._idle.nodes if self._idle and idle else nodes
            self._moves = StreamMoves(source, self._streams, placed_among)
            for stream in self._streams:
                stream.request_more()
        return deployment, results

    def _due(self) -> Stream | None:
        """Returns the stream to deliver from, if it has a batch or an error."""
        turn, count, awaited = self.bookmark.now.turn, len(self._streams), []
        for offset in range(count):
            stream = self._streams[(turn + offset) % count]
            if stream.has_batch():
                return stream
            if not stream.cursor.ended:
                awaited.append(stream)
                if self.progress.plan.in_order:
                    break
        now = time.monotonic()
        for stream in awaited:
            if stream.seems_stuck(now):
                self._rescue(stream, now)
        return None

    def _rescue(self, stuck: Stream, now: float) -> None:
        """Also rescues the node's other streams, or each would hold the loop up as long again."""
        nodes = stuck.awaited_nodes()
        stuck.rescue(now)
        if stuck.is_being_rescued:
            for stream in self._streams:
                if not stream.is_being_rescued and stream.awaited_nodes() & nodes:
                    stream.rescue(now)

    def _stream_of(self, task: Task) -> Stream:
        return self._streams[task.position % len(self._streams)]

    def commit(self, task: Task) -> None:
        self._busy = True
        try:
            self._stream_of(task).commit()
        finally:
            self._busy = False

    def discard(self, task: Task) -> None:
        if self._streams:  # A signal handler may have closed the loader, and then raised.
            self._stream_of(task).reader.is_torn = True

    def explain(self, task: Task, error: Exception) -> None:
        """A stream's errors need no note."""

    def describe(self, task: Task) -> str:
        return self._stream_of(task).describe(task)

    def _describe_wait(self) -> str:
        assert self._deployment
        heads = [stream.reader.reads[0] for stream in self._streams if stream.reader.reads]
        task = min(heads, key=lambda task: task.position)
        return self._stream_of(task).describe(task) + self._deployment.whereabouts(task)

    def _note_repetition(self, records: DatasetRecords) -> None:
        """Two equal passes show that reading the source doesn't use it up."""
        if self.progress.finished and self.progress.delivered:
            chains = [cursor.chain for cursor in self.progress.cursors]
            records.streams_repeat |= chains == records.last_pass
            records.last_pass = chains

    def close(self) -> None:
        moves, self._moves = self._moves, None
        is_settled = bool(moves and moves.is_settled)
        for stream in self._streams:
            stream.drop_standbys()
        deployment, self._deployment = self._deployment, None
        streams, self._streams = self._streams, []
        if self._results:
            self._results.close()
        if deployment is None or not streams:
            return
        self._note_repetition(deployment.spec.records)
        idle, is_whole = self._idle, all(stream.is_in_step for stream in streams)
        if (
            idle
            and self.progress.plan.continued
            and is_whole
            and not (idle.workers or idle.retired)
        ):
            idle.deployment = deployment
            idle.nodes = self._nodes_at_start if is_settled else self._placed_among
            idle.workers = [stream.reader.worker for stream in streams]
            return
        for stream in streams:
            deployment.close_dedicated(stream.reader.worker)
        if deployment.usable:
            deployment.shared_workers.release(self)  # This also waits for the workers to exit.
