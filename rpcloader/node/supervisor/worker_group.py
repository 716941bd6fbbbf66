"""Decides which of a replica's workers runs which attempt. Events and the time in, actions out.

An attempt waits (for its upload, for its turn on a dedicated worker, then in the node's FairShare
for a slot), runs, and ends. Its trainer hears of the end exactly once: as a result, or through an
Abandon.

Attempts that take under a millisecond cost less than waking two processes for each. They are
pipelined: sent to a worker while it is still running an earlier one.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from rpcloader.net.messages import Crashed, InlinePayload, Returned
from rpcloader.node.supervisor.fair_share import FairShare, ReplicaQueue
from rpcloader.node.supervisor.records import NodeAttempt, WorkerState

# A cancelled attempt gets this long, or a few usual attempts' time, to end by itself.
STUCK_AFTER_S = 2.0
_STUCK_AFTER_ATTEMPTS = 4
_QUICK_ATTEMPT_S = 0.001
_MAX_PIPELINED = 24
# Attempts that are pipelined behind one that has run this long go to other workers.
PIPELINE_STALLED_S = 0.25


class StartWorker(NamedTuple):
    worker: WorkerState


class StopWorker(NamedTuple):
    worker: WorkerState
    reason: str


class Start(NamedTuple):
    worker: WorkerState
    attempt: NodeAttempt


class Pipeline(NamedTuple):
    worker: WorkerState
    attempts: list[NodeAttempt]


class Abandon(NamedTuple):
    """The attempt has ended without a result, which its trainer is to be told."""

    attempt: NodeAttempt
    reply: Crashed | Returned


WorkerAction = StartWorker | StopWorker | Start | Pipeline | Abandon


class WorkerGroup:
    """One replica's workers: shared ones, which any attempt may use, and dedicated ones."""

    def __init__(self, fair_share: FairShare, queue: ReplicaQueue, may_pipeline: bool) -> None:
        self.actions: deque[WorkerAction] = deque()
        # When check_time() wants to be called.
        self.deadline: float | None = None
        self._fair_share, self._queue, self._may_pipeline = fair_share, queue, may_pipeline
        self._shared: dict[int, WorkerState] = {}
        self._idle: list[WorkerState] = []
        # By the trainer's number for them.
        self._dedicated: dict[int, WorkerState] = {}
        self._unfinished: dict[NodeAttempt, None] = {}
        self._usual_attempt_s = _QUICK_ATTEMPT_S

    # Events from the trainer

    def start_all_workers(self) -> None:
        self._idle = [self._add_shared() for _ in range(self._queue.workers)][::-1]

    def accept(self, attempt: NodeAttempt, now: float) -> None:
        """If its request is still being uploaded, call `enqueue` once that has arrived."""
        self._unfinished[attempt] = None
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
        """Has it wait for a slot, unless it still waits for something else."""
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
        """FairShare has given it a slot."""
        if attempt.worker:
            attempt.worker.backlog.popleft()
        else:
            attempt.worker = self._idle.pop() if self._idle else self._add_shared()
        attempt.worker.running = attempt
        self.actions.append(Start(attempt.worker, attempt))

    def finished(self, worker: WorkerState, took_s: float, held_bytes: int, now: float) -> None:
        """The caller passes the result on, unless the attempt was cancelled."""
        attempt, worker.running = worker.running, None
        assert attempt
        self._usual_attempt_s += (took_s - self._usual_attempt_s) * 0.2
        self._fair_share.finish(attempt, None if attempt.is_cancelled else held_bytes, now)
        del self._unfinished[attempt]
        if attempt.is_cancelled and not attempt.is_placeholder:
            self.actions.append(Abandon(attempt, Returned(attempt.message.attempt)))
        if worker.pipeline:
            following = worker.running = worker.pipeline.popleft()
            self._fair_share.start(following, now)
            if following.is_placeholder:
                self._unfinished[following] = None
                self.cancel(following, now)
        elif worker.index is not None:
            self._idle.append(worker)
        elif worker.backlog:
            self.enqueue(worker.backlog[0], now)

    def retire(self, worker: WorkerState, reason: str, suspect: bool, now: float) -> None:
        """Its process has died, or must. `suspect`: the running attempt may be the cause."""
        self.actions.append(StopWorker(worker, reason))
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
        """Returns for how long every running worker now has work."""
        if not self._may_pipeline or self._usual_attempt_s >= _QUICK_ATTEMPT_S:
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

    # Bookkeeping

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
        del self._unfinished[attempt]
        if not attempt.is_placeholder:
            self.actions.append(Abandon(attempt, reply))


def _is_stalled(worker: WorkerState, now: float) -> bool:
    started_at = worker.running.started_at if worker.running else None
    return started_at is not None and now - started_at > PIPELINE_STALLED_S
