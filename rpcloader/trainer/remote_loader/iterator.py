"""What `iter(loader)` returns. Dropping it frees all that its epoch holds, on both sides."""

import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from rpcloader.errors import RpcLoaderError, warn_user
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.remote_loader.device_transfer import DeviceTransfer, Staged
from rpcloader.trainer.remote_loader.stats import Recorder
from rpcloader.trainer.scheduling.records import ReceivedResult, Task


class Epoch(Protocol):
    """MapEpoch or IterableEpoch. A task stays the next one until it is committed."""

    def next_ready(self) -> Task | None: ...
    def next_if_ready(self) -> Task | None: ...
    def commit(self, task: Task) -> None: ...
    def describe(self, task: Task) -> str: ...
    def close(self) -> None: ...


class EmptyEpoch:
    """What is left of an epoch after its last step."""

    def next_ready(self) -> Task | None:
        return None

    def next_if_ready(self) -> Task | None:
        return None

    def commit(self, task: Task) -> None: ...

    def describe(self, task: Task) -> str:
        return "no batch"

    def close(self) -> None: ...


class _Named:
    """Names a batch only if an error comes to need that."""

    def __init__(self, epoch: Epoch, task: Task) -> None:
        self._epoch, self._task = epoch, task

    def __str__(self) -> str:
        return self._epoch.describe(self._task)


class LoaderIterator(Iterator[Any]):
    """Unpickles each batch, moves it to the device, and only then counts it as delivered."""

    def __init__(
        self,
        epoch: Epoch,
        transfer: DeviceTransfer,
        pin: bool,
        recorder: Recorder,
        length: Callable[[], int],
        on_read: Callable[[bool], None],
        reported_length: int | None = None,
    ) -> None:
        """`on_read` hears of the first read that gets through, and, with True, of the end.

        `reported_length` is the length that a stream has claimed, if it was asked.
        """
        self._reported_length, self._yielded = reported_length, 0
        self._on_read, self._unread = on_read, True
        self._epoch, self._transfer, self._pin = epoch, transfer, pin
        self._recorder, self._length = recorder, length
        self._staged: tuple[Task, Staged | Exception] | None = None
        self._returned_at: float | None = None
        self._exhausted = False
        self.close = weakref.finalize(self, epoch.close)

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        if not self.close.alive:
            raise RpcLoaderError("this iterator's loader has been closed; start a new epoch")
        asked_at, epoch = time.perf_counter(), self._epoch
        task = epoch.next_ready()
        if self._unread or task is None:
            self._unread = False
            self._on_read(task is None)
        if task is None:
            self._exhausted = True
            self.close()
            raise StopIteration
        outcome = task.outcome
        staged = self._staged[1] if self._staged and self._staged[0] is task else self._stage(task)
        self._staged = None
        # An error takes its batch's place, so iteration can go on. Ctrl-C takes nothing.
        try:
            if isinstance(staged, Exception):
                raise staged
            batch = self._transfer.finish(staged)
        except Exception as error:
            epoch.commit(task)
            if isinstance(error, StopIteration):
                raise RuntimeError("StopIteration was raised while preparing a batch") from error
            raise
        finally:
            del staged
        self._check_length()
        self._record(outcome, asked_at)
        epoch.commit(task)
        if self._transfer.works_ahead and (following := epoch.next_if_ready()):
            self._staged = following, self._stage(following)
        return batch

    def _check_length(self) -> None:
        """torch's warning, which compares batches with samples as this does."""
        if self._reported_length is not None and self._yielded == self._reported_length:
            self._reported_length = None
            warn_user(
                f"Length of IterableDataset was reported to be {self._yielded} (when accessing "
                f"len(dataloader)), but {self._yielded + 1} samples have been fetched. Every "
                "stream may be giving all of them: have each take its share by get_worker_info()."
            )
        self._yielded += 1

    def _stage(self, task: Task) -> Staged | Exception:
        try:
            batch = unpack(task.outcome, _Named(self._epoch, task))
            return self._transfer.stage(torch_internals.pin(batch) if self._pin else batch)
        except Exception as error:
            return error

    def _record(self, received: ReceivedResult, asked_at: float) -> None:
        now = time.perf_counter()
        self._recorder.add(received, now - (self._returned_at or asked_at), now - asked_at)
        self._returned_at = now

    def __reduce__(self) -> Any:
        raise TypeError("a loader's iterator can't be pickled; save loader.state_dict() instead")
