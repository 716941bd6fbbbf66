"""Serves batchgenerators' two augmenters under `install()`, and through them nnU-Net.

An augmenter starts processes that each call `next()` on their own copy of a generator. Here that
generator becomes the dataset of a DataLoader, which is served like any other. An augmenter that
can't be served starts its own processes as usual.
"""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from rpcloader.errors import DatasetMismatchError, RpcLoaderError
from rpcloader.integrations.serving import ServedLoader, served_loader
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.client.building import StaysInTrainer

_ATTRIBUTE = "_rpcloader"
_UNORDERED, _ORDERED = "NonDetMultiThreadedAugmenter", "MultiThreadedAugmenter"


def install(module: ModuleType) -> None:
    name = _ORDERED if hasattr(module, _ORDERED) else _UNORDERED
    kind = getattr(module, name)
    start, finish, take = kind._start, kind._finish, kind.__next__

    @functools.wraps(start)
    def _start(augmenter: Any) -> None:
        if not (vars(augmenter).get(_ATTRIBUTE) or augmenter._processes):
            vars(augmenter)[_ATTRIBUTE] = _feed_for(augmenter, is_ordered=name == _ORDERED)
        if not vars(augmenter).get(_ATTRIBUTE):
            start(augmenter)

    @functools.wraps(finish)
    def _finish(augmenter: Any, *args: Any, **kwargs: Any) -> None:
        if feed := vars(augmenter).pop(_ATTRIBUTE, None):
            feed.close()
        finish(augmenter, *args, **kwargs)

    @functools.wraps(take)
    def __next__(augmenter: Any) -> Any:
        if not (vars(augmenter).get(_ATTRIBUTE) or augmenter._processes):
            augmenter._start()
        if feed := vars(augmenter).get(_ATTRIBUTE):
            try:
                return feed.take()
            except DatasetMismatchError as error:
                feed.refuse(error)
            augmenter._finish()
            start(augmenter)
        return take(augmenter)

    kind._start, kind._finish, kind.__next__ = _start, _finish, __next__


class _WorkersCopy:
    """What each of the augmenter's processes would hold."""

    __slots__ = ("generator", "seeds", "transform")

    def __init__(self, augmenter: Any) -> None:
        self.generator, self.transform = augmenter.generator, augmenter.transform
        self.seeds = list(augmenter.seeds)

    def start_worker(self, worker: int) -> None:
        self.generator.set_thread_id(worker)

    def transformed(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(**batch)


class RandomBatches(_WorkersCopy, Dataset[Any]):
    """An endless generator whose batches have no order, so that the whole pool can make them."""

    def __getitem__(self, position: int) -> Any:
        return self.transformed(next(self.generator))


class OrderedBatches(_WorkersCopy, IterableDataset[tuple[int, Any]]):
    """One pass of each process, as pairs of its number and a batch. None ends the pass."""

    def start_worker(self, worker: int) -> None:
        if self.seeds[worker] is not None:
            np.random.seed(self.seeds[worker])
        super().start_worker(worker)
        # A lost worker's replacement is given the dataset's small attributes. The generator's
        # position must count as one of those, however large its data is.
        self.__dict__ = vars(self.generator)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        info = get_worker_info()
        assert info
        while True:
            try:
                yield info.id, self.transformed(next(self.generator))
            except StopIteration:
                break
        yield info.id, None


def _start_worker(worker: int) -> None:
    info: Any = get_worker_info()
    info.dataset.start_worker(worker)


def _unchanged(batch: Any) -> Any:
    """torch's default would turn arrays into tensors."""
    return batch


def _feed_for(augmenter: Any, is_ordered: bool) -> "_Feed | None":
    """Returns None if the augmenter is to start its own processes."""
    generator, seeds = augmenter.generator, list(augmenter.seeds)
    is_seeded = any(seed is not None for seed in seeds)
    # Unseeded, endless batches are as good in one order as in any other.
    is_ordered = is_ordered and (is_seeded or not getattr(generator, "infinite", False))
    # The augmenter leaves the trainer's generators alone, and so must the loader.
    source_of_seeds = torch.Generator()
    if is_seeded:
        source_of_seeds.manual_seed(derive_seed(*map(str, seeds)))
    else:
        source_of_seeds.seed()
    # The report calls a loader by its class. torch would warn by this machine's number of CPUs.
    members = {"check_worker_number_rationality": lambda _: None}
    loader = type(type(augmenter).__name__, (DataLoader,), members)(
        (OrderedBatches if is_ordered else RandomBatches)(augmenter),
        batch_size=None,
        sampler=None if is_ordered else range(sys.maxsize),
        num_workers=augmenter.num_processes,
        collate_fn=_unchanged,
        pin_memory=bool(augmenter.pin_memory) and torch.cuda.is_available(),
        worker_init_fn=_start_worker,
        generator=source_of_seeds,
        persistent_workers=is_ordered and augmenter.num_processes > 0,
    )
    served = served_loader(loader)
    if served is None:
        return None
    if hasattr(generator, "was_initialized"):
        generator.was_initialized = False
    feed = _Feed(served, loader)
    return feed if feed.start_pass() else None


class _Feed(StaysInTrainer):
    """Takes the place of one augmenter's processes and queues."""

    def __init__(self, served: ServedLoader, loader: DataLoader[Any]) -> None:
        self._served, self._loader = served, loader
        self._batches: Iterator[Any] | None = None
        self._has_delivered = False
        self._turns = 0

    def start_pass(self) -> bool:
        plain = self._served.copy_of(self._loader)
        # The generator divides its data by the number of processes, so no option may change that.
        plain.num_workers = self._loader.num_workers
        self._batches = self._served.start_epoch(self._loader, plain)
        self._turns = 0
        return self._batches is not None

    def take(self) -> Any:
        if self._batches is None and not self.start_pass():
            raise RpcLoaderError("the augmenter's generator can no longer be sent to the nodes")
        assert self._batches is not None
        is_ordered = isinstance(self._loader.dataset, OrderedBatches)
        batch = self._next_in_turn(self._batches) if is_ordered else next(self._batches)
        self._has_delivered = True
        return batch

    def _next_in_turn(self, batches: Iterator[tuple[int, Any]]) -> Any:
        for worker, batch in batches:
            due, self._turns = self._turns % self._loader.num_workers, self._turns + 1
            if worker != due:
                raise RpcLoaderError(
                    f"process {due} of this MultiThreadedAugmenter has ended its pass while "
                    f"process {worker} has not. batchgenerators would now mix the next pass into "
                    "this one, which the nodes can't do. Deal the batches out to the processes in "
                    "turn, as its DataLoader does, or run without rpcloader."
                )
            if batch is not None:
                return batch
        self._batches = None
        raise StopIteration

    def refuse(self, error: DatasetMismatchError) -> None:
        """Raises `error` unless the augmenter's own processes can still take over."""
        if self._has_delivered:
            raise error
        self._served.refuse(self._loader, error)

    def close(self) -> None:
        self._served.core(self._loader).close()
