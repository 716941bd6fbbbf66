"""Decides which of a replica's workers runs which attempt. It turns events into actions.

An attempt may wait for its upload, then for its turn on a dedicated worker, and then in the node's
FairShare for a slot. Then it runs, and ends. Its trainer hears of the end exactly once: as a
result, or through an Abandon.

An attempt that takes under a millisecond costs less than waking two processes for it. Such attempts
are pipelined: they are sent to a worker while it is still running an earlier one.

A batch whose samples have seeds of their own is divided: workers that have nothing else to do help
to load it. For the first round after a pause, as at an epoch's start, helping goes before starting
later batches, so that all workers share the wait for the first batch.
"""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rpcloader.net.messages import Crashed, InlinePayload, Returned
from rpcloader.node.supervisor.scheduling.fair_share import FairShare, ReplicaQueue
from rpcloader.node.supervisor.scheduling.records import NodeAttempt, WorkerState

# A cancelled attempt gets this long, or a few usual attempts' time, to end by itself.
STUCK_AFTER_S = 2.0
_STUCK_AFTER_ATTEMPTS = 4
_QUICK_ATTEMPT_S = 0.001
_MAX_PIPELINED = 24
# Attempts that are pipelined behind one that has run this long go to other workers.
PIPELINE_STALLED_S = 0.25
# A quicker sample costs nearly as much to pass between workers as to load.
_MIN_DIVIDED_SAMPLE_S = 0.0005


class StartWorker(NamedTuple):
    worker: WorkerState


class StopWorker(NamedTuple):
    worker: WorkerState
    reason: str
    is_busy: bool


class Start(NamedTuple):
    worker: WorkerState
    attempt: NodeAttempt


class Pipeline(NamedTuple):
    worker: WorkerState
    attempts: list[NodeAttempt]


class Abandon(NamedTuple):
    """The attempt has ended without a result, and `reply` must be sent to its trainer."""

    attempt: NodeAttempt
    reply: Crashed | Returned


class EndDivision(NamedTuple):
    """The divided attempt has ended, so its helpers are to claim no more samples."""

    attempt: NodeAttempt


WorkerAction = StartWorker | StopWorker | Start | Pipeline | Abandon | EndDivision


@dataclass
class _Division:
    """A running attempt's helpers. No more are added once one has found nothing left to do."""

    goes_first: bool
    wanted: float
    helpers: list[NodeAttempt] = field(default_factory=list)


class WorkerGroup:
    """One replica's workers: shared ones, which any attempt may use, and dedicated ones."""

    def __init__(self, fair_share: FairShare, queue: ReplicaQueue, may_pipeline: bool) -> None:
        self.actions: deque[WorkerAction] = deque()
        # When the owner should next call check_time().
        self.deadline: float | None = None
        self._fair_share, self._queue, self._may_pipeline = fair_share, queue, may_pipeline
        self._shared: dict[int, WorkerState] = {}
        self._idle: list[WorkerState] = []
        # The keys are the numbers that the trainer gave its dedicated workers.
        self._dedicated: dict[int, WorkerState] = {}
        self._unfinished: dict[NodeAttempt, None] = {}
        self._usual_attempt_s = _QUICK_ATTEMPT_S
        # The replica sets this once its template has reported that batches can be divided.
        self.may_divide = False
        self._divisions: dict[NodeAttempt, _Division] = {}
        self._first_round_left = 0
        # The time that a sample took in the latest batch, and that batch's size.
        self._sample_s = self._batch_samples = math.inf

    # Events from the trainer

    def start_all_workers(self) -> None:
        """Starts the shared workers that are not running yet."""
        missing = self._queue.workers - len(self._shared)
        self._idle[:0] = [self._add_shared() for _ in range(missing)][::-1]

    def retire_used_workers(self, now: float) -> None:
        """Ends the workers that an epoch has used. torch does so too, and programs rely on it."""
        for worker in [worker for worker in self._shared.values() if worker.is_used]:
            self.retire(worker, "the end of its epoch", False, now)

    def accept(self, attempt: NodeAttempt, now: float) -> None:
        """Takes a new attempt. If its request is still being uploaded, call `enqueue` later."""
        self._unfinished[attempt] = None
        if not self._queue.busy_workers and not self._queue.shared:
            self._first_round_left = self._queue.workers
        if number := attempt.message.dedicated_worker:
            if number not in self._dedicated:
                self._dedicated[number] = WorkerState(None)
                self.actions.append(StartWorker(self._dedicated[number]))
            worker = attempt.worker = self._dedicated[number]
            worker.backlog.append(attempt)
            if worker.death:
                self._end_dedicated(worker, worker.death, now)
        self.enqueue(attempt, now)

    def enqueue(self, attempt: NodeAttempt, now: float) -> None:
        """Queues the attempt for a slot, unless it still waits for its upload or for its worker."""
        if attempt in self._unfinished and attempt.has_arrived and attempt.started_at is None:
            worker = attempt.worker
            if worker is None or (worker.running is None and worker.backlog[0] is attempt):
                self._fair_share.add(attempt, now)

    def cancel(self, attempt: NodeAttempt, now: float) -> None:
        if attempt.started_at is not None:
            if not attempt.is_cancelled:
                patience_s = max(STUCK_AFTER_S, _STUCK_AFTER_ATTEMPTS * self._usual_attempt_s)
                attempt.stuck_at = now + patience_s
                self._check_at(attempt.stuck_at)
            return
        if attempt.worker and not attempt.dedicated:
            self._take_from_pipeline(attempt)
        self._abandon(attempt, Returned(attempt.message.attempt), now)
        if worker := attempt.worker:
            worker.backlog.remove(attempt)
            if worker.backlog:
                self.enqueue(worker.backlog[0], now)

    def hand_back_waiting(self, now: float) -> None:
        for attempt in [each for each in reversed(self._unfinished) if each.started_at is None]:
            self.cancel(attempt, now)

    def close_dedicated(self, number: int, now: float) -> None:
        if (worker := self._dedicated.pop(number, None)) and not worker.death:
            self.retire(worker, "being closed", False, now)

    def close(self, now: float) -> None:
        for worker in [*self._shared.values(), *self._dedicated.values()]:
            if not worker.death:
                self.retire(worker, "the loss of its template process", False, now)
        self.hand_back_waiting(now)

    # Events from the node

    def start(self, attempt: NodeAttempt) -> None:
        """Starts an attempt to which FairShare has given a slot."""
        if attempt.worker:
            attempt.worker.backlog.popleft()
        else:
            attempt.worker = self._idle.pop() if self._idle else self._add_shared()
        attempt.worker.running, attempt.worker.is_used = attempt, True
        self.actions.append(Start(attempt.worker, attempt))
        if self.may_divide and attempt.is_awaited and not attempt.dedicated:
            self._divide(attempt)

    def resize(self, workers: int, now: float) -> None:
        """Sets the number of shared workers. Any beyond that number end once they are idle."""
        self._queue.workers = workers
        for worker in list(self._idle):
            self._retire_if_surplus(worker, now)

    def note_samples(self, batch_samples: int, loaded: int, loading_s: float) -> None:
        """Records a finished batch's size, and how many samples its owner loaded in what time."""
        if loaded:
            self._batch_samples, self._sample_s = batch_samples, loading_s / loaded

    def finished(self, worker: WorkerState, took_s: float, held_bytes: int, now: float) -> None:
        """Ends the worker's attempt. The caller sends the result, unless it was cancelled."""
        attempt, worker.running = worker.running, None
        assert attempt
        if attempt.helps is None:
            self._usual_attempt_s += (took_s - self._usual_attempt_s) * 0.2
        has_result = attempt.is_awaited and not attempt.is_cancelled
        self._fair_share.finish(attempt, held_bytes if has_result else None, now)
        self._forget(attempt, now)
        if attempt.is_cancelled and attempt.is_awaited:
            self.actions.append(Abandon(attempt, Returned(attempt.message.attempt)))
        if worker.pipeline:
            following = worker.running = worker.pipeline.popleft()
            self._fair_share.start(following, now)
            if following.is_placeholder:
                self._unfinished[following] = None
                self.cancel(following, now)
        elif worker.index is not None:
            self._idle.append(worker)
            self._retire_if_surplus(worker, now)
        elif worker.backlog:
            self.enqueue(worker.backlog[0], now)
        if self._divisions:
            self._find_helpers(now)

    def retire(self, worker: WorkerState, reason: str, suspect: bool, now: float) -> None:
        """Removes a worker that has died or must end. `suspect` blames its running attempt."""
        self.actions.append(StopWorker(worker, reason, worker.running is not None))
        attempt, worker.running = worker.running, None
        if attempt:
            self._abandon(attempt, Crashed(attempt.message.attempt, reason, suspect), now)
        self._empty_pipeline(worker, now)
        if worker.index is None:
            self._end_dedicated(worker, reason, now)
        else:
            del self._shared[worker.index]
            if worker in self._idle:
                self._idle.remove(worker)

    # Decisions

    def fill_pipelines(self, now: float) -> float:
        """Pipelines waiting attempts, and returns for how long every busy worker has work."""
        if not self._may_pipeline or self._usual_attempt_s >= _QUICK_ATTEMPT_S or self._divisions:
            return 0.0
        busy = [worker for worker in self._shared.values() if worker.running]
        if not busy:
            return 0.0
        moving = [worker for worker in busy if not _is_stalled(worker, now)]
        length = min(_MAX_PIPELINED, -(-len(self._queue.shared) // max(1, len(moving))))
        for worker in moving:
            added: list[NodeAttempt] = []
            while len(added) < length and len(worker.pipeline) < _MAX_PIPELINED:
                attempt = self._fair_share.next_in_sole_queue()
                if not isinstance(attempt, NodeAttempt):
                    break
                if not isinstance(attempt.request, InlinePayload):
                    break
                self._fair_share.withdraw(attempt)
                attempt.worker = worker
                worker.pipeline.append(attempt)
                added.append(attempt)
            if added:
                self.actions.append(Pipeline(worker, added))
        self._check_at(now + PIPELINE_STALLED_S)
        if self._fair_share.running > len(busy):
            return 0.0
        return min(len(worker.pipeline) for worker in busy) * self._usual_attempt_s

    def check_time(self, now: float) -> None:
        """Replaces workers that are stuck on a cancelled attempt, and empties stalled pipelines."""
        self.deadline = None
        for worker in [*self._shared.values(), *self._dedicated.values()]:
            stuck_at = worker.running.stuck_at if worker.running else None
            if stuck_at is not None and stuck_at <= now:
                self.retire(worker, "being stuck", False, now)
                continue
            if stuck_at is not None:
                self._check_at(stuck_at)
            if self._queue.workers > 1 and worker.pipeline:
                if _is_stalled(worker, now):
                    self._empty_pipeline(worker, now)
                else:
                    self._check_at(now + PIPELINE_STALLED_S)

    def _divide(self, attempt: NodeAttempt) -> None:
        assert attempt.started_at is not None
        is_worth_it = self._sample_s >= _MIN_DIVIDED_SAMPLE_S and self._queue.workers > 1
        if is_worth_it and isinstance(attempt.request, InlinePayload):
            attempt.is_divided = True
            division = _Division(self._first_round_left > 0, self._batch_samples - 1)
            self._divisions[attempt] = division
            self._first_round_left -= 1
            self._find_helpers(attempt.started_at)

    def _find_helpers(self, now: float) -> None:
        """Starts helpers for the divided attempts, beginning with the oldest attempt."""
        fair_share = self._fair_share
        for attempt, division in self._divisions.items():
            while (
                len(division.helpers) < division.wanted
                and not attempt.is_cancelled
                and fair_share.has_slot_for_helper(self._queue, before_own=division.goes_first)
            ):
                helper = replace(attempt, helps=attempt, worker=None, held_bytes=0)
                division.helpers.append(helper)
                self._unfinished[helper] = None
                fair_share.start(helper, now)
                self.start(helper)

    # Bookkeeping

    def _forget(self, attempt: NodeAttempt, now: float) -> None:
        del self._unfinished[attempt]
        if attempt.helps in self._divisions:
            self._divisions[attempt.helps].wanted = 0
        elif division := self._divisions.pop(attempt, None):
            self.actions.append(EndDivision(attempt))
            for helper in division.helpers:
                if helper in self._unfinished:
                    self.cancel(helper, now)  # Cancelling gets a stuck helper replaced.

    def _retire_if_surplus(self, worker: WorkerState, now: float) -> None:
        if worker.index is not None and worker.index >= self._queue.workers:
            self.retire(worker, "being one too many", False, now)

    def _check_at(self, when: float) -> None:
        if self.deadline is None or when < self.deadline:
            self.deadline = when

    def _add_shared(self) -> WorkerState:
        index = next(index for index in range(self._queue.workers) if index not in self._shared)
        worker = self._shared[index] = WorkerState(index)
        self.actions.append(StartWorker(worker))
        return worker

    def _empty_pipeline(self, worker: WorkerState, now: float) -> None:
        for attempt in [each for each in worker.pipeline if not each.is_placeholder]:
            self._take_from_pipeline(attempt)
            self.enqueue(attempt, now)

    def _take_from_pipeline(self, attempt: NodeAttempt) -> None:
        assert attempt.worker
        pipeline = attempt.worker.pipeline
        pipeline[pipeline.index(attempt)] = replace(attempt, is_placeholder=True)
        attempt.worker = None

    def _end_dedicated(self, worker: WorkerState, reason: str, now: float) -> None:
        worker.death = reason
        while worker.backlog:
            attempt = worker.backlog.popleft()
            self._abandon(attempt, Crashed(attempt.message.attempt, reason, suspect=False), now)

    def _abandon(self, attempt: NodeAttempt, reply: Crashed | Returned, now: float) -> None:
        if attempt.started_at is None:
            self._fair_share.withdraw(attempt)
        else:
            self._fair_share.finish(attempt, None, now)
        self._forget(attempt, now)
        if attempt.is_awaited:
            self.actions.append(Abandon(attempt, reply))


def _is_stalled(worker: WorkerState, now: float) -> bool:
    started_at = worker.running.started_at if worker.running else None
    return started_at is not None and now - started_at > PIPELINE_STALLED_S
