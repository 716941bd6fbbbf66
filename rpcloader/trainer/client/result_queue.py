"""The consumer's end of a TaskQueue."""

from collections import deque
from queue import Empty, SimpleQueue
from typing import Any

from rpcloader.errors import DatasetMismatchError, NodeUnavailableError, WorkerCrashError
from rpcloader.payload import exceptions
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.payload.pickling import unpack_result
from rpcloader.trainer.client.inline_worker import InlineResult
from rpcloader.trainer.io.interface import Loop
from rpcloader.trainer.scheduling.records import Loss, ReceivedResult, ReplicaSet, Task, TaskQueue

Outcome = ReceivedResult | Loss | Exception


class ResultQueue:
    """One consumer's tasks, as the caller's thread sees them.

    Results stay on their tasks until taken, so a wait that Ctrl-C breaks off loses nothing.
    """

    def __init__(
        self,
        io_loop: Loop,
        replica_set: ReplicaSet,
        *,
        ordered: bool = True,
        retry: bool = True,
        hedge: bool = False,
        retry_errors: bool = False,
        allocator: Allocator | None = None,
    ) -> None:
        self.queue = TaskQueue(
            replica_set, self._delivered, ordered, retry, hedge, retry_errors, allocator
        )
        self._other_queues: list[TaskQueue] = []
        # The tasks of an unordered queue that have outcomes, in the order of arrival.
        self.finished: deque[Task] = deque()
        self.listening = False
        # A consumer sets this while it has so many results in hand that asking for more can wait.
        self.well_stocked = False
        # If set, only this task is worth waking the consumer for.
        self.awaited: Task | None = None
        self._io_loop = io_loop
        self._wake_signal: SimpleQueue[None] = SimpleQueue()

    def submit(self, tasks: list[Task]) -> None:
        self._io_loop.submit(tasks)

    def submit_soon(self, tasks: list[Task]) -> None:
        """Submits tasks that are not needed for a while, without waking the I/O thread for each."""
        self._io_loop.submit_soon(tasks, self.well_stocked)

    def take(self, task: Task) -> None:
        self._io_loop.take(task, self.well_stocked)

    def another_queue(self) -> TaskQueue:
        """Adds a queue with a due task of its own, for work that must not wait behind the rest."""
        first = self.queue
        queue = TaskQueue(first.replica_set, self._delivered, allocator=first.allocator)
        self._other_queues.append(queue)
        return queue

    def close(self) -> None:
        for queue in (self.queue, *self._other_queues):
            self._io_loop.close_queue(queue)
        # A closed pool no longer clears the tasks' outcomes, so drop these references to them.
        self.finished.clear()
        self.awaited = None

    def _delivered(self, task: Task) -> None:
        if not self.queue.ordered:
            self.finished.append(task)
        if self.awaited is None or self.awaited is task:
            self.wake()

    def wake(self) -> None:
        if self.listening:
            self.listening = False
            self._wake_signal.put(None)

    def sleep(self, limit_s: float) -> None:
        self._io_loop.attend_to(self.queue)
        try:
            self._wake_signal.get(timeout=limit_s)
        except Empty:
            return


def unpack(outcome: Outcome, what: object) -> Any:
    """Returns a task's result, or raises its error. `str(what)` names the task, as in "batch 3"."""
    if isinstance(outcome, ReceivedResult):
        if outcome.failure:
            raise error_in(outcome, f"in {what}")
        try:
            return unpack_result(outcome.head, outcome.buffers)
        except Exception as error:
            exceptions.add_note(error, f"Raised while unpickling {what}, made on {outcome.node}.")
            raise
    if isinstance(outcome, Exception):
        exceptions.add_note(outcome, f"Raised for {what}.")
        raise outcome
    raise loss_error(outcome, what)


def is_mismatch(outcome: object) -> bool:
    """Whether a worker has found that it can't load this dataset as torch's workers would."""
    failure = outcome.failure if isinstance(outcome, ReceivedResult) else None
    name = f"{DatasetMismatchError.__module__}.{DatasetMismatchError.__name__}:"
    return failure is not None and failure.summary.startswith(name)


def error_in(result: ReceivedResult, activity: str) -> BaseException:
    assert result.failure
    if isinstance(result, InlineResult) and result.error:
        return exceptions.with_origin(result.error, "inline", activity)
    return exceptions.restore(result.failure, result.node, result.executable, activity)


def loss_error(loss: Loss, what: object) -> WorkerCrashError | NodeUnavailableError:
    if loss.crashes:
        count = "its worker" if loss.crashes == 1 else f"{loss.crashes} workers"
        return WorkerCrashError(
            f"{what} crashed {count} with {loss.reason}, last on {loss.node}. Run it in a local "
            "process to find the cause; the launcher's log may show more."
        )
    return NodeUnavailableError(
        f"{what} was lost with its process on {loss.node} ({loss.reason}). It is not repeated, as "
        "it may have had effects. Check the launcher there, then start it again."
    )
