"""Single requests to a job's workers: awaited on the spot, or as futures."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.inbox import unpack
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import Lane, Loss, Task, next_number
from rpcloader.wire.codec import Packed

_LINGER_S = 0.1


def exchange(
    deployment: Deployment, request: Packed, what: str, lane: Lane | None = None
) -> Arrival | Loss | Exception:
    """Waits for the outcome, which `inbox.unpack` turns into a result."""
    inbox = deployment.inbox()
    task = Task(inbox.flow, 0, request, lane)
    try:
        inbox.submit([task])
        deployment.wait(inbox, lambda: task.outcome is not None, lambda: what)
        outcome: Arrival | Loss | Exception = task.outcome
        return outcome
    finally:
        inbox.close()


def call(deployment: Deployment, request: Packed, what: str) -> Any:
    return unpack(exchange(deployment, request, what), what)


class _Future(Future[Any]):
    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what
        self._claim_lock = threading.Lock()
        self._claimed: bool | None = None

    def claim(self) -> bool:
        """Marks it as running, unless it was cancelled. Two threads ask; a Future allows one."""
        with self._claim_lock:
            if self._claimed is None:
                self._claimed = self.set_running_or_notify_cancel()
            return self._claimed


class Futures:
    """A thread resolves them, so that unpickling and callbacks never hold up the I/O thread."""

    def __init__(self, deployment: Deployment, retry: bool) -> None:
        self.deployment = deployment
        self._inbox = deployment.inbox(ordered=False, retry=retry)
        self._pending: dict[Task, _Future] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, request: Packed, what: str) -> Future[Any]:
        future = _Future(what)
        task = Task(self._inbox.flow, next_number(), request, may_start=future.claim)
        with self._lock:
            self._pending[task] = future
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="rpcloader-futures", daemon=True
                )
                self._thread.start()
        self._inbox.submit([task])
        return future

    def _run(self) -> None:
        inbox = self._inbox
        while self._has_work():
            try:
                self.deployment.wait_until_started()
                self.deployment.wait(inbox, lambda: inbox.finished, self._oldest)
            except BaseException as error:
                for task in list(self._pending):
                    self._resolve(task, partial(_raise, error))
            while inbox.finished:
                task = inbox.finished.popleft()
                self._resolve(task, partial(unpack, task.outcome))

    def _has_work(self) -> bool:
        if not self._pending:
            # One call after another shouldn't start a thread each.
            self._inbox.listening = True
            if not self._pending:
                self._inbox.sleep(_LINGER_S)
        with self._lock:
            if not self._pending:
                self._thread = None
            return self._thread is not None

    def _oldest(self) -> str:
        with self._lock:
            return next(iter(self._pending.values())).what

    def _resolve(self, task: Task, result: Callable[[str], Any]) -> None:
        with self._lock:
            future = self._pending.pop(task, None)
        self._inbox.take(task)
        if future is None or not future.claim():
            return
        try:
            value = result(future.what)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(value)


def _raise(error: BaseException, _: str) -> None:
    raise error
