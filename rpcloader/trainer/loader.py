"""RemoteDataLoader: torch's DataLoader, with its workers on other machines."""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from rpcloader.integrations import lightning
from rpcloader.integrations.triggers import hook_frameworks
from rpcloader.trainer import devices
from rpcloader.trainer.devices import Feeder
from rpcloader.trainer.iterator import EmptyEpoch, LoaderIterator
from rpcloader.trainer.notices import warn_user
from rpcloader.trainer.pool import WorkerPool, Workers
from rpcloader.trainer.service import Service
from rpcloader.trainer.stats import LoaderStats, Recorder
from rpcloader.trainer.timeline import Timeline
from rpcloader.wire import requests
from rpcloader.wire.addresses import parse_workers
from rpcloader.wire.buffers import Allocator

Sample = TypeVar("Sample", covariant=True)


class RemoteDataLoader(DataLoader[Sample]):
    """Takes all of DataLoader's arguments, and gives the same batches.

    Args:
        workers: The nodes, or a WorkerPool. By default those of the RemoteDataset, else
            $RPCLOADER_WORKERS, else a node on this machine.
        device: Batches are yielded on it. For CUDA, they are copied one ahead on a side stream.
        device_transform: Applied to each batch once it is on the device.
        lookahead: The most batches that the sampler may be drawn ahead of the delivered ones.
    """

    # Frameworks rebuild a loader from its public attributes, and assign to them afterwards. So
    # every option is one, and is read when an epoch starts.
    def __init__(
        self,
        dataset: Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        workers: Workers = None,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        lookahead: int | None = None,
    ) -> None:
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError(f"prefetch_factor must be at least 1, or None; got {prefetch_factor}")
        if lookahead is not None and (not isinstance(lookahead, int) or lookahead < 0):
            raise ValueError(f"lookahead must be a number of batches, or None; got {lookahead!r}")
        if workers is not None and not isinstance(workers, WorkerPool):
            workers = workers if isinstance(workers, str | int) else list(workers)
            parse_workers(workers)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers
            or 1,  # torch refuses some options without workers, and we always have some.
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.num_workers = num_workers
        self.prefetch_factor = prefetch_factor
        self.workers = workers
        self.device = None if device is None else torch.device(device)
        self.device_transform = device_transform
        self.lookahead = lookahead
        self._timeline = Timeline()
        self._start_afresh()

    def _start_afresh(self) -> None:
        hook_frameworks()
        self._service = Service()
        self._recorder = Recorder()
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._warned_of_one_stream = False

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        stand_in = lightning.resume(self, self._timeline, self._iterate)
        return self._iterate() if stand_in is None else cast(LoaderIterator, stand_in)

    def _iterate(self) -> LoaderIterator:
        feeder = Feeder(
            None if self.device is None else torch.device(self.device), self.device_transform
        )
        if self._timeline.reopens_finished_epoch(self):
            on_read = self._timeline.read_listener(self, empty=True)
            return LoaderIterator(
                EmptyEpoch(), feeder, False, self._recorder, self.__len__, on_read
            )
        allocator = None
        if self.pin_memory or feeder.works_ahead:
            allocator = devices.pinned_allocator(self.pin_memory, feeder.cuda_index)
        return self._start_epoch(feeder, allocator, pin=allocator is not None)

    def _start_epoch(
        self, feeder: Feeder, allocator: Allocator | None, pin: bool
    ) -> LoaderIterator:
        if isinstance(self.dataset, IterableDataset):
            self._recorder.streams = max(1, self.num_workers)
            if not self.num_workers and not self._warned_of_one_stream:
                self._warned_of_one_stream = True
                warn_user(
                    "an iterable dataset with num_workers=0 is one stream, on one worker. For "
                    "more, set num_workers=N on a dataset that shards itself by get_worker_info()."
                )
        serve = requests.Serve(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
        )
        context = self.multiprocessing_context
        isolated = context is not None and context.get_start_method() != "fork"
        version = self._service.current(serve, self.workers, self.num_workers, isolated)
        epoch = self._timeline.start_epoch(self, self.lookahead, version, allocator)
        on_read = self._timeline.read_listener(self)
        iterator = LoaderIterator(epoch, feeder, pin, self._recorder, self.__len__, on_read)
        self._iterators.add(iterator)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, counting delivered batches. It loads under `weights_only=True`."""
        return lightning.save(self, self._timeline)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next `iter()` goes on from there. Raises ValueError if the state doesn't fit."""
        self._timeline.load(self, state_dict)

    def stats(self, *, reset: bool = False) -> LoaderStats:
        """Figures since the first batch, or since the last call with `reset=True`."""
        stats = LoaderStats(self._recorder)
        if reset:
            vars(self._recorder).update(vars(Recorder(streams=self._recorder.streams)))
        return stats

    def close(self) -> None:
        """Frees this loader's workers and buffers. A later epoch would start them again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._timeline.drop_idle_lanes()
        self._service.close()

    def __enter__(self) -> "RemoteDataLoader[Sample]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        live = ("_service", "_recorder", "_iterators")
        state = {name: value for name, value in vars(self).items() if name not in live}
        return state | {"_timeline": copy.copy(self._timeline)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def check_worker_number_rationality(self) -> None:
        """torch compares num_workers with this machine's CPUs, which are not the ones in use."""


def share_workers(donor: RemoteDataLoader[Any], loader: RemoteDataLoader[Any]) -> None:
    """For a loader rebuilt from `donor`: one set of workers, and of figures, serves both."""
    loader._service, loader._recorder = donor._service, donor._recorder
    loader._iterators, loader._timeline.idle_lanes = donor._iterators, donor._timeline.idle_lanes
    loader._warned_of_one_stream = donor._warned_of_one_stream


def copy_progress(donor: RemoteDataLoader[Any], loader: RemoteDataLoader[Any]) -> None:
    """`loader` goes on with the donor's next epoch, or with a state that was loaded into it."""
    idle_lanes, loader._timeline = loader._timeline.idle_lanes, copy.copy(donor._timeline)
    loader._timeline.idle_lanes = idle_lanes
