"""An epoch over an iterable dataset: a process per stream, read in turn as torch reads workers."""

import copy
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rpcloader.errors import DatasetMismatchError
from rpcloader.net.messages import StreamReport
from rpcloader.payload import requests
from rpcloader.payload.allocators import Allocator
from rpcloader.payload.pickling import pack_request
from rpcloader.payload.requests import Seek
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue, loss_error
from rpcloader.trainer.epochs.stream_position import StreamPosition
from rpcloader.trainer.scheduling.records import DedicatedWorker, Loss, ReceivedResult, Task
from rpcloader.trainer.scheduling.scheduler import MAX_CRASHES

_READ_ON = pack_request(requests.Read(None))
_LOOK_AHEAD_WAIT_S = 30.0


@dataclass(frozen=True)
class StreamPlan:
    """A loader's options as they stood when the epoch started."""

    # As torch's num_workers: 0 is one stream outside any worker.
    streams: int
    base_seed: int
    depth: int
    # Read this one stream of them, not all.
    only: int | None = None
    shared_seed: int | None = None
    # Whether the next epoch goes on in the same processes.
    continued: bool = False
    in_order: bool = True
    timeout_s: float = 0


@dataclass
class StreamProgress:
    """How far each stream has been delivered. It outlives the epoch, for checkpoints."""

    plan: StreamPlan
    cursors: list[StreamPosition]
    turn: int = 0
    # The stream of the last delivered batch, and its cursor and the turn before that.
    undo: tuple[int, StreamPosition, int] | None = None

    @classmethod
    def fresh(cls, plan: StreamPlan) -> "StreamProgress":
        count = max(1, plan.streams) if plan.only is None else 1
        return cls(plan, [StreamPosition() for _ in range(count)])

    def before_last(self) -> "StreamProgress":
        if self.undo is None:
            return self
        index, cursor, turn = self.undo
        return StreamProgress(
            self.plan, [*self.cursors[:index], cursor, *self.cursors[index + 1 :]], turn
        )

    @property
    def finished(self) -> bool:
        return all(cursor.ended for cursor in self.cursors)


@dataclass
class IdleWorkers:
    """Streams' processes between two epochs."""

    deployment: Deployment | None = None
    # Each with the number of reads that its last pass was asked for.
    dedicated_workers: list[tuple[DedicatedWorker, int]] = field(default_factory=list)
    retired: bool = False

    def retire(self) -> None:
        for worker, _ in self.dedicated_workers:
            assert self.deployment
            self.deployment.close_dedicated(worker)
        self.deployment, self.dedicated_workers, self.retired = None, [], True


@dataclass
class _Stream:
    """One stream in this epoch: its worker, and its reads in flight, oldest first."""

    index: int
    cursor: StreamPosition
    worker: DedicatedWorker
    earlier_reads: int
    reads: deque[Task] = field(default_factory=deque)
    recovery_plans: list[Seek] = field(default_factory=list)
    # Since its last delivered batch.
    crashes: int = 0
    retries: int = 0
    error: Callable[[], Exception] | None = None


class IterableEpoch:
    """Keeps a few reads in flight on each stream's dedicated worker.

    A stream whose worker is lost starts again in a new one, and goes through its cursor's recovery
    plans until one is shown to lead back to the same place.
    """

    def __init__(
        self,
        deploy: Callable[[], Deployment],
        progress: StreamProgress,
        allocator: Allocator | None = None,
        idle: IdleWorkers | None = None,
    ) -> None:
        self.progress = progress
        self.results: ResultQueue | None = None
        self._deploy, self._allocator, self._idle = deploy, allocator, idle
        self._deployment: Deployment | None = None
        self._streams: list[_Stream] = []
        self._busy = False

    def next_ready(self) -> Task | None:
        """Waits for the next batch. None at the epoch's end."""
        return self._next(lambda: False)

    def next_if_ready(self) -> Task | None:
        return self._next(lambda: True)

    def look_ahead(self) -> None:
        """For a checkpoint: learns whether the epoch is over, and what each stream gives next."""
        deployment = self._deployment
        if self._busy or not self._streams or deployment is None or not deployment.usable:
            return
        deadline = time.monotonic() + min(
            _LOOK_AHEAD_WAIT_S, self.progress.plan.timeout_s / 2 or _LOOK_AHEAD_WAIT_S
        )
        if not deployment.status.problem and not any(stream.error for stream in self._streams):
            self._next(lambda: not deployment.status.serving or time.monotonic() > deadline, True)
        for stream in self._streams:
            self._head(stream)

    def _next(self, give_up: Callable[[], bool], quietly: bool = False) -> Task | None:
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
            stream = self._due()
        finally:
            self._busy = False
        if stream and stream.error:
            if quietly or give_up():
                return None
            raise stream.error()
        return stream.reads[0] if stream else None

    def _start(self) -> tuple[Deployment, ResultQueue]:
        if self._deployment is None or self.results is None:
            self._deployment = self._deploy()
            self.results = self._deployment.result_queue(allocator=self._allocator)
        if not self._streams:
            # First, so that the streams are spread over all the nodes and not just the quickest.
            self._deployment.wait_until_started(self.progress.plan.timeout_s)
            dedicated_workers: list[tuple[DedicatedWorker, int]] = []
            if self._idle and self._idle.deployment is self._deployment:
                dedicated_workers, self._idle.dedicated_workers = self._idle.dedicated_workers, []
            elif self._idle:
                self._idle.deployment, self._idle.dedicated_workers = (
                    None,
                    [],
                )  # Of an outdated version.
            self._streams = [
                _Stream(
                    index,
                    cursor,
                    *(
                        dedicated_workers[index]
                        if index < len(dedicated_workers)
                        else (DedicatedWorker(), 0)
                    ),
                )
                for index, cursor in enumerate(self.progress.cursors)
            ]
            for stream in self._streams:
                if not stream.cursor.ended:
                    stream.recovery_plans = stream.cursor.recovery_plans()
                    self._begin(stream)
        return self._deployment, self.results

    def _begin(self, stream: _Stream) -> None:
        plan, cursor = self.progress.plan, stream.cursor
        begin = requests.StreamPass(
            stream=stream.index if plan.only is None else plan.only,
            streams=plan.streams,
            base_seed=plan.base_seed,
            reseed=cursor.reseed,
            shared_seed=plan.base_seed if plan.shared_seed is None else plan.shared_seed,
            continued=plan.continued,
            persistent_state=cursor.persistent_state,
            earlier_reads=stream.earlier_reads,
            position=cursor.delivered,
            seek=stream.recovery_plans[0],
        )
        self._request(stream, pack_request(requests.Read(begin)))
        for _ in range(plan.depth - 1):
            self._request(stream, _READ_ON)

    def _request(self, stream: _Stream, request: object) -> None:
        assert self.results
        # In the order of delivery, so that the scheduler knows which one is due.
        position = (stream.cursor.delivered + len(stream.reads)) * len(self._streams) + stream.index
        stream.reads.append(Task(self.results.queue, position, request, stream.worker))
        self.results.submit_soon([stream.reads[-1]])

    def _due(self) -> _Stream | None:
        """The stream to deliver from, if it has a batch or an error."""
        progress, count = self.progress, len(self._streams)
        for offset in range(count):
            stream = self._streams[(progress.turn + offset) % count]
            if self._head(stream):
                return stream
            if progress.plan.in_order and not stream.cursor.ended:
                break
        return None

    def _head(self, stream: _Stream) -> bool:
        """Deals with whatever is no batch: a lost process, a failed way back, the end."""
        outcome = stream.reads[0].outcome if stream.reads else None
        if stream.error or outcome is None:
            return bool(stream.error)
        stream_report = outcome.stream_report if isinstance(outcome, ReceivedResult) else None
        if isinstance(outcome, Loss):
            self._recover(stream, outcome)
        elif stream_report is None:
            return True
        elif stream_report.diverged:
            self._try_next_plan(stream, outcome.node)
        else:
            cursor, outcome.retries = stream.cursor, stream.retries
            cursor.persistent_state = (
                stream_report.persistent_at_end
                or stream_report.persistent_at_start
                or cursor.persistent_state
            )
            cursor.next_digest = None if stream_report.ended else stream_report.digest
            if stream_report.persistent_names and not self.progress.plan.streams:
                self._warn_of_persistent_state(stream_report.persistent_names)
            if not stream_report.ended:
                return True
            self._end(stream)
        return bool(stream.error)

    def _warn_of_persistent_state(self, names: tuple[str, ...]) -> None:
        assert self._deployment
        self._deployment.warn_once(
            "persistent state",
            f"iterating the dataset changed its {', '.join(names)} on the node, where that lasts "
            "into later epochs. The trainer's copy doesn't show it, and setting the original value "
            "again there doesn't undo it. For a fresh copy each epoch, use num_workers=1.",
        )

    def _end(self, stream: _Stream) -> None:
        assert self._deployment
        stream.cursor.ended = True
        self._drop_reads(stream)
        if not self.progress.plan.continued:
            self._deployment.close_dedicated(stream.worker)

    def _recover(self, stream: _Stream, loss: Loss) -> None:
        stream.crashes += bool(loss.crashes)
        if stream.crashes >= MAX_CRASHES:
            what, fatal = self.describe(stream.reads[0]), loss._replace(crashes=stream.crashes)
            stream.error = lambda: loss_error(fatal, what)
            return
        stream.retries += 1
        stream.recovery_plans = stream.cursor.recovery_plans()
        self._restart(stream)

    def _try_next_plan(self, stream: _Stream, node: str) -> None:
        assert self._deployment
        del stream.recovery_plans[0]
        finding = (
            f"stream {stream.index} does not repeat on {node}: its first "
            f"{stream.cursor.delivered} batches came out differently when made again"
        )
        if not stream.recovery_plans:
            stream.error = lambda: DatasetMismatchError(
                f"{finding}, so going on would repeat or skip samples. Make the dataset depend "
                "only on its files and the global generators, or give it state_dict() and "
                "load_state_dict()."
            )
            return
        if stream.recovery_plans[0] == Seek(stream.cursor.state):
            self._deployment.warn_once(
                "unchecked",
                f"{finding}. It goes on from the dataset's own state_dict(), unchecked.",
            )
        self._restart(stream)

    def _restart(self, stream: _Stream) -> None:
        assert self._deployment
        self._drop_reads(stream)
        self._deployment.close_dedicated(stream.worker)
        stream.worker = DedicatedWorker()
        self._begin(stream)

    def _drop_reads(self, stream: _Stream) -> None:
        assert self.results
        while stream.reads:
            self.results.take(stream.reads.pop())

    def commit(self, task: Task) -> None:
        assert self.results
        stream, outcome = self._streams[task.position % len(self._streams)], task.outcome
        stream_report: StreamReport | None = (
            outcome.stream_report if isinstance(outcome, ReceivedResult) else None
        )
        self.progress.undo = stream.index, copy.copy(stream.cursor), self.progress.turn
        self.progress.turn = (stream.index + 1) % len(self._streams)
        if stream_report is None:
            self._end(stream)  # It failed outside the dataset's code, and its place is unknown.
            return
        stream.cursor.advance(stream_report)
        stream.crashes = stream.retries = 0
        self.results.take(stream.reads.popleft())
        self._request(stream, _READ_ON)

    def describe(self, task: Task) -> str:
        batch, stream = divmod(task.position, len(self._streams))
        return f"batch {batch} of stream {stream}"

    def _describe_wait(self) -> str:
        assert self._deployment
        heads = [stream.reads[0] for stream in self._streams if stream.reads]
        task = min(heads, key=lambda task: task.position)
        return self.describe(task) + self._deployment.whereabouts(task)

    def close(self) -> None:
        deployment, self._deployment = self._deployment, None
        streams, self._streams = self._streams, []
        if self.results:
            self.results.close()
        if deployment is None or not streams:
            return
        idle = self._idle
        if idle and self.progress.plan.continued and not (idle.dedicated_workers or idle.retired):
            idle.deployment = deployment
            idle.dedicated_workers = [
                (s.worker, s.cursor.delivered + len(s.reads)) for s in streams
            ]
            return
        for stream in streams:
            if self.progress.plan.continued or not stream.cursor.ended:
                deployment.close_dedicated(stream.worker)
