"""Single requests to a deployment's workers: awaited on the spot, or as futures."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from rpcloader.payload.pickling import Payload
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReceivedResult,
    Task,
    next_number,
)

_LINGER_S = 0.1


def exchange(
    deployment: Deployment,
    request: Payload,
    what: str,
    worker: DedicatedWorker | None = None,
    retry_errors: bool = False,
) -> ReceivedResult | Loss | Exception:
    """Waits for the outcome, which `result_queue.unpack` turns into a result."""
    results = deployment.result_queue(retry_errors=retry_errors)
    task = Task(results.queue, 0, request, worker)
    try:
        results.submit([task])
        deployment.wait(results, lambda: task.outcome is not None, lambda: what)
        outcome: ReceivedResult | Loss | Exception = task.outcome
        return outcome
    finally:
        results.close()


class _Future(Future[Any]):
    """Runs from the moment that its task is first sent, and can be cancelled until then."""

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
        self._results = deployment.result_queue(ordered=False, retry=retry, retry_errors=retry)
        self._pending: dict[Task, _Future] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, request: Payload, what: str) -> Future[Any]:
        future = _Future(what)
        task = Task(self._results.queue, next_number(), request, may_start=future.claim)
        with self._lock:
            self._pending[task] = future
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="rpcloader-futures", daemon=True
                )
                self._thread.start()
        self._results.submit([task])
        return future

    def _run(self) -> None:
        results = self._results
        while self._has_work():
            try:
                self.deployment.wait_until_started()
                self.deployment.wait(results, lambda: results.finished, self._oldest)
            except BaseException as error:
                for task in list(self._pending):
                    self._resolve(task, partial(_raise, error))
            while results.finished:
                task = results.finished.popleft()
                self._resolve(task, partial(unpack, task.outcome))

    def _has_work(self) -> bool:
        if not self._pending:
            # One call after another shouldn't start a thread each.
            self._results.listening = True
            if not self._pending:
                self._results.sleep(_LINGER_S)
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
        self._results.take(task)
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
