"""The consumer's end of a flow of tasks."""

import queue
from collections import deque
from typing import Any

from rpcloader.errors import NodeUnavailableError, WorkerCrashError
from rpcloader.trainer.engine import Engine
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import Crew, Flow, Loss, Task
from rpcloader.wire import failures
from rpcloader.wire.buffers import Allocator
from rpcloader.wire.codec import unpack_result


class Inbox:
    """Results stay on their tasks until taken, so a wait that Ctrl-C breaks off loses nothing."""

    def __init__(
        self,
        engine: Engine,
        crew: Crew,
        *,
        ordered: bool = True,
        retry: bool = True,
        hedge: bool = False,
        allocator: Allocator | None = None,
    ) -> None:
        self.flow = Flow(crew, self._delivered, ordered, retry, hedge, allocator)
        # In the order of arrival, for a flow that is not ordered.
        self.finished: deque[Task] = deque()
        self.listening = False
        # Set by a consumer with so many results in hand that asking for more can wait.
        self.well_stocked = False
        # If set, only this task is worth waking the consumer for.
        self.awaited: Task | None = None
        self._engine = engine
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def submit(self, tasks: list[Task]) -> None:
        self._engine.post(self._engine.dispatcher.submit, tasks)

    def submit_soon(self, tasks: list[Task]) -> None:
        """For tasks that are not needed for a while."""
        self._engine.post_soon(self._engine.dispatcher.submit, tasks, self.well_stocked)

    def take(self, task: Task) -> None:
        self._engine.post_soon(self._engine.scheduler.take, task, self.well_stocked)

    def close(self) -> None:
        self._engine.post(self._engine.scheduler.close, self.flow)

    def _delivered(self, task: Task) -> None:
        if not self.flow.ordered:
            self.finished.append(task)
        if self.awaited is None or self.awaited is task:
            self.ring()

    def ring(self) -> None:
        if self.listening:
            self.listening = False
            self._bell.put(None)

    def sleep(self, limit_s: float) -> None:
        self._engine.wake()
        try:
            self._bell.get(timeout=limit_s)
        except queue.Empty:
            return


def unpack(outcome: Arrival | Loss | Exception, what: object) -> Any:
    """A task's result, or its error raised. `str(what)` names the task, as in "batch 3"."""
    if isinstance(outcome, Arrival):
        if outcome.failure:
            raise failures.restore(outcome.failure, outcome.node, outcome.executable, f"in {what}")
        try:
            return unpack_result(outcome.head, outcome.buffers)
        except Exception as error:
            failures.add_note(error, f"Raised while unpickling {what}, made on {outcome.node}.")
            raise
    if isinstance(outcome, Exception):
        failures.add_note(outcome, f"Raised for {what}.")
        raise outcome
    raise loss_error(outcome, what)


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
