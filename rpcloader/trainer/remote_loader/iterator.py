"""What `iter(loader)` returns. Dropping it frees all that its epoch holds, on the nodes too."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from rpcloader.errors import RpcLoaderError, warn_user
from rpcloader.payload.exceptions import add_note
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.torch_internals import IteratorSeam
from rpcloader.trainer.client.building import StaysInTrainer
from rpcloader.trainer.client.result_queue import is_mismatch, unpack
from rpcloader.trainer.epochs.position import Bookmark
from rpcloader.trainer.epochs.skipping import cause_of
from rpcloader.trainer.remote_loader.device_transfer import DeviceTransfer, Staged
from rpcloader.trainer.remote_loader.recorder import Recorder
from rpcloader.trainer.remote_loader.replay import BatchHistory
from rpcloader.trainer.scheduling.records import Loss, ReceivedResult, Task

# torch's profiler, and the tools that read its traces, know a loader's waits by this form.
_PROFILER_LABEL = "enumerate(DataLoader)#RemoteDataLoaderIter.__next__"
_NEXT = object()


class Batches(Protocol):
    """Holds an epoch's tasks. A task stays the next one until it is committed."""

    def ready_after(self, task: Task) -> Task | None: ...
    def commit(self, task: Task) -> None: ...
    def discard(self, task: Task) -> None:
        """Drops the task's result, committed or not. The bookmark says whether it is remade."""

    def explain(self, task: Task, error: Exception) -> None: ...
    def describe(self, task: Task) -> str: ...


class Epoch(Protocol):
    """A MapEpoch or an IterableEpoch. It has `batches` once `next_ready` has returned a task."""

    bookmark: Bookmark

    @property
    def finished(self) -> bool: ...
    @property
    def batches(self) -> Batches | None: ...
    def next_ready(self) -> Task | None: ...
    def close(self) -> None: ...


class _Named:
    """Describes a batch lazily, since that is slow and only an error message needs it."""

    def __init__(self, batches: Batches, task: Task) -> None:
        self._batches, self._task = batches, task

    def __str__(self) -> str:
        outcome = self._task.outcome
        if isinstance(outcome, ReceivedResult) and outcome.failure and outcome.failure.index:
            return f"batch {self._task.position}, at index {outcome.failure.index}"
        return self._batches.describe(self._task)


class LoaderIterator(IteratorSeam, StaysInTrainer, Iterator[Any]):
    """Unpickles each batch, moves it to the device, and only then counts it as delivered.

    After a KeyboardInterrupt from inside `next()`, that batch is still the next to come.
    `close()` may come during `next()`, from another thread or a signal handler. The epoch is then
    closed only as `next()` returns, which would otherwise take it for the epoch's end.
    """

    def __init__(
        self,
        epoch: Epoch | None,
        transfer: DeviceTransfer,
        recorder: Recorder,
        length: Callable[[], int],
        on_read: Callable[[bool], None],
        reported_length: tuple[object, int] | None = None,
        on_batch: Callable[[ReceivedResult, float, float], None] | None = None,
        history: BatchHistory | None = None,
    ) -> None:
        """With no `epoch`, the iterator is the empty rest of an epoch after its last step.

        `on_read` hears of the first read that gets through, and, with True, of the end.
        `reported_length` is an iterable dataset and the length that it has claimed, if asked.
        `on_batch` hears of each batch as the recorder does.
        """
        self._epoch, self._transfer = epoch, transfer
        self._recorder, self._length, self._history = recorder, length, history
        self._on_read, self._on_batch, self._unread = on_read, on_batch, True
        self._reported_length, self._yielded = reported_length, 0
        # The batch after the last delivered one, if its copy to the device has begun.
        self._staged: tuple[Task, Staged | Exception] | None = None
        self._returned_at: float | None = None
        self._exhausted = self._is_closed = False
        # A token for each call that is reading from the epoch.
        self._readers: set[object] = set()
        self._close_epoch = weakref.finalize(self, epoch.close if epoch else lambda: None)

    def close(self) -> None:
        self._is_closed = True
        if not self._readers:
            self._close_epoch()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Puts `close()` off, as `next()` does, while something else reads from the epoch."""
        reader = object()
        try:
            self._readers.add(reader)
            yield
        finally:
            self._stop_reading(reader)

    def _stop_reading(self, reader: object = _NEXT) -> None:
        self._readers.discard(reader)
        if self._is_closed:
            self.close()

    @property
    def has_delivered(self) -> bool:
        """Whether a batch, or an error in its place, has been ready to go out."""
        return not self._unread

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        try:
            self._readers.add(_NEXT)
            if not torch_internals.is_profiling():
                return self._next()
            with torch.profiler.record_function(_PROFILER_LABEL):
                return self._next()
        except BaseException:
            # In a `finally`, Ctrl-C could lose a batch that already counts as delivered.
            self._stop_reading()
            raise

    def _next(self) -> Any:
        if self._exhausted:
            raise StopIteration
        epoch, on_device = self._epoch, self._transfer.stopwatch
        asked_at, before_s = time.perf_counter(), on_device.total_s
        if self._is_closed and not (epoch and epoch.finished):
            raise RpcLoaderError(
                "this iterator's loader or pool has been closed; start a new epoch on an open pool"
            )
        task = epoch.next_ready() if epoch else None
        if self._unread and task and is_mismatch(task.outcome):
            # The epoch stays unread, so that `install()` can give it back to torch's workers.
            unpack(task.outcome, "the epoch's first batch")
        if self._unread or task is None:
            self._on_read(task is None)
            self._unread = False
        if task is None or epoch is None:
            self._exhausted = True
            self._recorder.end_epoch()
            self.close()
            raise StopIteration
        batches = epoch.batches
        assert batches
        outcome, before = task.outcome, epoch.bookmark.now  # A commit clears the task's outcome.
        following = batches.ready_after(task) if self._transfer.works_ahead else None
        # An error is delivered in its batch's place, so iteration can go on after it. After Ctrl-C
        # nothing is delivered, as position.py explains.
        try:
            batch, error = self._prepare(batches, task, following)
            can_be_replayed = error is not None and cause_of(outcome) is not None
            if error is None:
                batch, error = self._transfer.transformed(batch)
            if error is None:
                self._record(outcome, asked_at + on_device.total_s - before_s)
            batches.commit(task)
            if self._history:
                self._history.note(batches, before, task)
            if error is None:
                self._stop_reading()
                return batch
        except BaseException:
            epoch.bookmark.reset(before)
            # A batch's own `to`, or the transform, may have changed the results in place.
            self._staged = None
            batches.discard(task)
            if following:
                batches.discard(following)
            raise
        try:
            if isinstance(error, StopIteration):
                raise RuntimeError("StopIteration was raised while preparing a batch") from error
            if can_be_replayed and self._history:
                add_note(error, self._history.advice(isinstance(outcome, Loss)))
            raise error
        finally:
            del error  # The traceback refers to this frame, which would make a cycle.

    def _prepare(
        self, batches: Batches, task: Task, following: Task | None
    ) -> tuple[Any, Exception | None]:
        """Returns the batch on its device, or its error, and starts copying `following`."""
        staged = self._staged[1] if self._staged and self._staged[0] is task else None
        staged = self._stage(batches, task) if staged is None else staged
        self._staged = (following, self._stage(batches, following)) if following else None
        if isinstance(staged, Exception):
            batches.explain(task, staged)
            try:
                return None, staged
            finally:
                del staged  # Its traceback refers to this frame, which would make a cycle.
        self._check_length()
        return self._transfer.hand_over(staged), None

    def _stage(self, batches: Batches, task: Task) -> Staged | Exception:
        try:
            return self._transfer.stage(unpack(task.outcome, _Named(batches, task)))
        except Exception as error:
            return error

    def _check_length(self) -> None:
        """Gives torch's warning in torch's words, so that a program's filters for it apply."""
        if self._reported_length and self._yielded == self._reported_length[1]:
            dataset, self._reported_length = self._reported_length[0], None
            warn_user(
                f"Length of IterableDataset {dataset} was reported to be {self._yielded}(when "
                f"accessing len(dataloader)), but {self._yielded + 1} samples have been fetched. "
                "For multiprocessing data-loading, this could be caused by not properly "
                "configuring the IterableDataset replica at each worker. Have each worker take its "
                "share by get_worker_info()."
            )
        self._yielded += 1

    def _record(self, received: ReceivedResult, asked_at: float) -> None:
        now = time.perf_counter()
        elapsed_s, wait_s = now - (self._returned_at or asked_at), now - asked_at
        self._recorder.add(received, elapsed_s, wait_s)
        if self._on_batch:
            self._on_batch(received, elapsed_s, wait_s)
        self._returned_at = now

    def __reduce__(self) -> Any:
        raise TypeError("a loader's iterator can't be pickled; save loader.state_dict() instead")
