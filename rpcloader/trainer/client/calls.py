"""Single requests to a deployment's workers: awaited on the spot, or as futures."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any

from rpcloader.payload.pickling import Payload
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import Outcome, ResultQueue, unpack
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Task,
    next_number,
)

_LINGER_S = 0.1


def outcomes_of(
    deployment: Deployment,
    results: ResultQueue,
    work: Iterable[tuple[Payload, DedicatedWorker | None]],
    what: Callable[[int], str],
    timeout_s: float = 0,
) -> Iterator[Outcome]:
    """Submits all the requests, then waits for each outcome in turn. The caller closes `results`.

    `what(position)` names a request in messages, and `unpack` turns an outcome into its result.
    """
    tasks = [Task(results.queue, position, *each) for position, each in enumerate(work)]
    results.submit(tasks)
    for task in tasks:
        is_done = partial(getattr, task, "outcome")
        deployment.wait(results, is_done, partial(what, task.position), timeout_s)
        yield task.outcome
        results.take(task)


def exchange(
    deployment: Deployment,
    request: Payload,
    what: str,
    worker: DedicatedWorker | None = None,
    retry_errors: bool = False,
) -> Outcome:
    """Submits one request and waits for its outcome."""
    with closing(deployment.result_queue(retry_errors=retry_errors)) as results:
        return next(outcomes_of(deployment, results, [(request, worker)], lambda _: what))


class _Future(Future[Any]):
    """A future that counts as running once its task is sent, and can be cancelled until then."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what
        self._claim_lock = threading.Lock()
        self._claimed: bool | None = None

    def claim(self) -> bool:
        """Marks the future as running unless it was cancelled. Two threads may call this."""
        with self._claim_lock:
            if self._claimed is None:
                self._claimed = self.set_running_or_notify_cancel()
            return self._claimed


class Futures:
    """Resolves futures on a thread, so that unpickling and callbacks never hold up the I/O one."""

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
            # Linger a moment, so that calls made one after another share a thread.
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
