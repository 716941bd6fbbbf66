"""An epoch over an iterable dataset: a process per stream, read in turn as torch reads workers."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.payload.pickling import pack_request
from rpcloader.payload.requests import FinishPasses
from rpcloader.trainer.client import calls
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue, unpack
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.epochs.stream_moves import StreamMoves
from rpcloader.trainer.epochs.stream_worker import StreamWorker
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.deployment_spec import DatasetHistory
from rpcloader.trainer.scheduling.health import PROOF
from rpcloader.trainer.scheduling.records import DedicatedWorker, ReceivedResult, Task

logger = logging.getLogger(__name__)

_LOOK_AHEAD_WAIT_S = 30.0
# A stream that gives nothing for this long, and for several of its slowest reads, may be stuck.
_STUCK_AFTER_S = 10.0
_STUCK_AFTER_READS = 4


@dataclass
class IdleWorkers:
    """Streams' processes between two epochs."""

    deployment: Deployment | None = None
    workers: list[DedicatedWorker] = field(default_factory=list)
    retired: bool = False
    # The nodes that there were when they were last spread out.
    nodes: set[str] = field(default_factory=set)

    def take(self, deployment: Deployment, progress: StreamProgress) -> list[DedicatedWorker]:
        """None of those that hold an outdated version of the dataset."""
        old, taken = self.deployment, self.workers if self.deployment is deployment else []
        if old and old.usable and not taken:
            self._finish_passes(old, progress)
        self.deployment, self.workers = None, []
        return taken

    def _finish_passes(self, deployment: Deployment, progress: StreamProgress) -> None:
        """Asks the old workers where abandoned passes ended, which spares new ones a replay."""
        for worker, cursor in zip(self.workers, progress.cursors, strict=False):
            if cursor.abandoned:
                request, what = pack_request(FinishPasses(cursor.abandoned)), "an epoch's end"
                outcome = calls.exchange(deployment, request, what, worker)
                has_answered = isinstance(outcome, ReceivedResult) and not outcome.failure
                if has_answered and (state := unpack(outcome, what)):
                    cursor.persistent_state, cursor.abandoned = state, ()

    def retire(self) -> None:
        for worker in self.workers:
            assert self.deployment
            self.deployment.close_dedicated(worker)
        self.deployment, self.workers, self.retired = None, [], True


@dataclass
class _Wait:
    """For one stream's next batch, and the workers that race its own for it."""

    index: int
    delivered: int
    next_standby_at: float
    standbys: list[StreamWorker] = field(default_factory=list)
    nodes_tried: set[str] = field(default_factory=set)


class IterableEpoch:
    """Delivers the streams' batches in turn.

    A stream that seems stuck keeps its worker, since it may only be slow. If it is safe to read
    twice, a standby on another node finds its way to the same place, and whichever has the batch
    first goes on.
    """

    def __init__(
        self,
        deploy: Callable[[], Deployment],
        progress: StreamProgress,
        allocator: Allocator | None = None,
        idle: IdleWorkers | None = None,
    ) -> None:
        self.progress = progress
        self._deploy, self._allocator, self._idle = deploy, allocator, idle
        self._deployment: Deployment | None = None
        self._results: ResultQueue | None = None
        self._streams: list[StreamWorker] = []
        self._wait: _Wait | None = None
        self._moves: StreamMoves | None = None
        self._nodes_at_start: set[str] = set()
        self._placed_among: set[str] = set()
        self._committed: Task | None = None
        self._busy = False

    @property
    def finished(self) -> bool:
        return self.progress.finished

    def next_ready(self) -> Task | None:
        """Waits for the next batch. None at the epoch's end."""
        if self._moves and not self.progress.finished:
            self._busy = True
            try:
                self._moves.advance()
            finally:
                self._busy = False
        stream = self._next(lambda: False)
        if stream and stream.error:
            raise stream.error()
        return stream.reads[0] if stream else None

    def request_more(self, positions: Iterable[int] | None) -> None:
        """The feed has the batches at these positions now. None: it has come to its end."""
        streams = self._streams
        if streams and positions is not None:
            streams = [streams[position % len(streams)] for position in positions]
        for stream in streams:
            stream.request_more()

    def ready_after(self, task: Task) -> Task | None:
        """The next one, unless its stream starts again first. It changes nothing."""
        index = task.position % len(self._streams)
        in_turn = self._streams[index + 1 :] + self._streams[: index + 1]
        reads = next(stream.reads for stream in in_turn if not stream.cursor.ended)
        following = next((read for read in reads if read is not task), None)
        outcome = following and following.outcome
        report = outcome.stream_report if isinstance(outcome, ReceivedResult) else None
        return following if report and not (report.ended or report.diverged) else None

    def look_ahead(self) -> None:
        """For a checkpoint: learns whether the epoch is over, and what each stream gives next."""
        deployment = self._deployment
        if self._busy or not self._streams or deployment is None or not deployment.usable:
            return
        limit_s = min(_LOOK_AHEAD_WAIT_S, self.progress.plan.timeout_s / 2 or _LOOK_AHEAD_WAIT_S)
        deadline = time.monotonic() + limit_s
        if not deployment.status.problem and not any(stream.error for stream in self._streams):
            self._next(lambda: not deployment.status.serving or time.monotonic() > deadline)
        for stream in self._streams:
            stream.has_batch()

    def _next(self, give_up: Callable[[], bool]) -> StreamWorker | None:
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
            # First, so that the streams are spread over all the nodes and not just the quickest.
            deployment.wait_until_started(progress.plan.timeout_s)
            idle = dict(enumerate(self._idle.take(deployment, progress) if self._idle else []))
            progress.has_begun = True
            self._streams = [
                StreamWorker(deployment, results, progress, index, cursor, idle.get(index))
                for index, cursor in enumerate(self.progress.cursors)
            ]
            nodes = self._nodes_at_start = deployment.serving_nodes
            placed_among = self._placed_among = self._idle.nodes if self._idle and idle else nodes
            self._moves = StreamMoves(deployment, results, progress, self._streams, placed_among)
            for stream in self._streams:
                stream.has_batch()  # Starts its reads.
        return deployment, results

    def _due(self) -> StreamWorker | None:
        """The stream to deliver from, if it has a batch or an error."""
        progress, count, awaited = self.progress, len(self._streams), None
        for offset in range(count):
            stream = self._streams[(progress.turn + offset) % count]
            if stream.has_batch():
                return stream
            if not stream.cursor.ended:
                awaited = awaited or stream
                if progress.plan.in_order:
                    break
        return awaited and self._race(awaited)

    def _race(self, stream: StreamWorker) -> StreamWorker | None:
        """Returns a standby that has overtaken the stream's own worker."""
        wait, now = self._wait, time.monotonic()
        patience_s = max(_STUCK_AFTER_S, _STUCK_AFTER_READS * stream.longest_read_s)
        if wait is None or (wait.index, wait.delivered) != (stream.index, stream.cursor.delivered):
            self._end_race()
            wait = self._wait = _Wait(stream.index, stream.cursor.delivered, now + patience_s)
        for standby in list(wait.standbys):
            if (standby.has_batch() or standby.cursor.ended) and not standby.error:
                return self._replace(stream, standby, wait)
        if now >= wait.next_standby_at:
            # A standby needs the time for a replay on top.
            wait.next_standby_at = now + patience_s * 2 ** len(wait.standbys) + stream.replay_s
            self._add_standby(stream, wait)
        return None

    def _add_standby(self, stream: StreamWorker, wait: _Wait) -> None:
        deployment, results = self._deployment, self._results
        assert deployment and results
        for worker in (stream, *wait.standbys):
            wait.nodes_tried.update(deployment.locate(worker.reads[0]) if worker.reads else ())
        if not deployment.serving_nodes - wait.nodes_tried or any(s.error for s in wait.standbys):
            return
        if not stream.may_run_twice:
            wait.next_standby_at = math.inf
            logger.warning(
                "stream %d seems stuck. It is not started on another node too, as a second reader "
                "could use up its samples. If that is safe, pass trust_state=True.",
                stream.index,
            )
            return
        logger.warning("stream %d seems stuck, and is started on another node too", stream.index)
        process = DedicatedWorker(avoid=frozenset(wait.nodes_tried))
        cursor, queue = copy.copy(stream.cursor), results.another_queue()
        standby = StreamWorker(
            deployment, results, self.progress, stream.index, cursor, process, queue
        )
        standby.avoid |= wait.nodes_tried
        wait.standbys.append(standby)
        standby.has_batch()

    def _replace(
        self, stream: StreamWorker, standby: StreamWorker, wait: _Wait
    ) -> StreamWorker | None:
        assert self._deployment
        for node in self._deployment.locate(stream.reads[0]):
            self._deployment.blame_node(node, Evidence(PROOF, "a stream hung there on a batch"))
        stream.is_torn = True  # If Ctrl-C comes now, it starts again from its own cursor.
        stream.stop()
        wait.standbys.remove(standby)
        self._end_race()
        standby.retries += 1
        self._streams[stream.index], self.progress.cursors[stream.index] = standby, standby.cursor
        return self._due()

    def _end_race(self) -> None:
        wait, self._wait = self._wait, None
        for standby in wait.standbys if wait else ():
            standby.stop()

    def commit(self, task: Task) -> None:
        progress, stream = self.progress, self._streams[task.position % len(self._streams)]
        if self._wait and self._wait.index == stream.index:
            self._end_race()
        progress.undo = stream.index, copy.copy(stream.cursor), progress.turn
        self._committed, progress.is_committing = task, True
        progress.turn = (stream.index + 1) % len(self._streams)
        stream.commit()
        progress.is_committing = False

    def take_back(self, task: Task) -> None:
        progress = self.progress
        if streams := self._streams:  # A signal handler may have closed the loader, then raised.
            streams[task.position % len(streams)].is_torn = True
        if self._committed is task and progress.undo:
            index, before, progress.turn = progress.undo
            vars(progress.cursors[index]).update(vars(before))
            progress.undo, progress.is_committing = None, False

    def explain(self, task: Task, error: Exception) -> None:
        """A stream's errors need no more."""

    def describe(self, task: Task) -> str:
        return self._streams[task.position % len(self._streams)].describe(task)

    def _describe_wait(self) -> str:
        assert self._deployment
        heads = [stream.reads[0] for stream in self._streams if stream.reads]
        task = min(heads, key=lambda task: task.position)
        return self.describe(task) + self._deployment.whereabouts(task)

    def _note_repetition(self, history: DatasetHistory) -> None:
        """Two whole passes that are equal show that reading the source doesn't use it up."""
        if self.progress.finished and self.progress.delivered:
            chains = [cursor.chain for cursor in self.progress.cursors]
            history.streams_repeat |= chains == history.last_pass
            history.last_pass = chains

    def close(self) -> None:
        self._end_race()
        moves, self._moves = self._moves, None
        is_settled = bool(moves and moves.is_settled)
        if moves:
            moves.close()
        deployment, self._deployment = self._deployment, None
        streams, self._streams = self._streams, []
        if self._results:
            self._results.close()
        if deployment is None or not streams:
            return
        self._note_repetition(deployment.spec.history)
        idle, is_whole = self._idle, not any(stream.is_torn for stream in streams)
        if (
            idle
            and self.progress.plan.continued
            and is_whole
            and not (idle.workers or idle.retired)
        ):
            idle.deployment = deployment
            idle.nodes = self._nodes_at_start if is_settled else self._placed_among
            idle.workers = [stream.worker for stream in streams]
            return
        for stream in streams:
            deployment.close_dedicated(stream.worker)
        if deployment.usable:
            deployment.shared_workers.release(self)  # Which waits for those to exit, too.
