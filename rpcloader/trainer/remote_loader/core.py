"""Runs a DataLoader's epochs on the nodes, and keeps what must last from one epoch to the next.

RemoteDataLoader, `install()` and the frameworks' hooks each hold a LoaderCore. They pass it a torch
DataLoader, which is only read, and the LoaderOptions that torch's class has no place for.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch.utils.data import DataLoader, IterableDataset

from rpcloader.errors import warn_user, worded
from rpcloader.net.addresses import parse_workers
from rpcloader.payload import steps
from rpcloader.plugins import hook_frameworks
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.epochs.loader_options import LoaderFields, Seeding
from rpcloader.trainer.epochs.map_style.epoch import NO_SKIPPING, MapEpoch
from rpcloader.trainer.epochs.map_style.trainer_check import TrainersDataset
from rpcloader.trainer.epochs.sampling import samplers_of
from rpcloader.trainer.remote_loader.dataset_versions import (
    DatasetVersions,
    EpochVersion,
    LazyDeployment,
)
from rpcloader.trainer.remote_loader.device_transfer import DeviceTransfer
from rpcloader.trainer.remote_loader.iterator import LoaderIterator
from rpcloader.trainer.remote_loader.progress import LoaderProgress
from rpcloader.trainer.remote_loader.recorder import Limits, Recorder
from rpcloader.trainer.remote_loader.replay import BatchHistory
from rpcloader.trainer.remote_loader.stats import LoaderStats

NO_WORKERS_DRAWS = (
    "the nodes can't repeat torch's draws for a loader with num_workers=0, as those come from the "
    "trainer's own generators. Set num_workers=1 or more, also in any run that you compare with, "
    "or leave seeding at its default."
)
_REPLAY_ADVICE = "To make this batch again in this process: loader.replay({position})"
# A loader that `install()` serves has no `replay` method.
_INLINE_ADVICE = 'To load in this process: --workers inline, or install(workers="inline")'

# The last of these hears of each epoch that a loader starts without `install()`, for its report.
epoch_listeners: list[Callable[[DataLoader[Any], WorkerPool, Recorder], None]] = []


class LoaderOptions(LoaderFields):
    """The options that torch's DataLoader lacks, with the checks that need torch."""

    def checked(self, dataset: object) -> "LoaderOptions":
        """Returns the options in their normal form. Raises ValueError for an invalid one."""
        lookahead, skip_errors, workers = self.lookahead, self.skip_errors, self.workers
        if lookahead is not None and (not isinstance(lookahead, int) or lookahead < 0):
            raise ValueError(f"lookahead must be a number of batches, or None; got {lookahead!r}")
        if type(skip_errors) is not int or skip_errors < 0:
            raise ValueError(f"skip_errors must be a number of samples; got {skip_errors!r}")
        if type(self.trust_state) is not bool:
            raise ValueError(f"trust_state must be True or False; got {self.trust_state!r}")
        _check_seeding(dataset, self.seeding, skip_errors)
        if workers is not None and not isinstance(workers, WorkerPool):
            workers = workers if isinstance(workers, str | int) else list(workers)
            parse_workers(workers)
        device = None if self.device is None else torch.device(self.device)
        return self._replace(workers=workers, device=device)


class LoaderCore:
    """One loader's workers, its position in the run, and its statistics."""

    def __init__(
        self,
        dataset: object = None,
        collate_fn: object = None,
        progress: LoaderProgress | None = None,
    ) -> None:
        """Pass the dataset and `collate_fn` only if the program can't have changed them yet.

        The core notes the states of their random generators, to notice a later reseeding.
        """
        hook_frameworks()
        self.progress = progress or LoaderProgress()
        self.recorder = Recorder()
        self._versions = DatasetVersions(dataset, collate_fn)
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._history: BatchHistory | None = None
        self._warned_of_one_stream = False

    def iterate(self, loader: DataLoader[Any], options: LoaderOptions) -> LoaderIterator:
        """Starts the next epoch, or the rest of the one that a loaded checkpoint is from."""
        if self.progress.reopens_finished_epoch(loader):
            on_read = self.progress.read_listener(loader, empty=True)
            transfer = _device_transfer(loader, options)
            return LoaderIterator(None, transfer, self.recorder, loader.__len__, on_read)
        return self.start_epoch(loader, options, self.current_version(loader, options))

    def current_version(self, loader: DataLoader[Any], options: LoaderOptions) -> LazyDeployment:
        """Pickles the dataset, and raises if it can't be sent. No random number is drawn."""
        if options.seeding == "worker" and not loader.num_workers:
            raise ValueError(worded(NO_WORKERS_DRAWS))
        serve, context = _serve_step(loader, options), loader.multiprocessing_context
        isolated = context is not None and context.get_start_method() != "fork"
        return self._versions.current(
            serve, options.workers, loader.num_workers, isolated, loader.persistent_workers
        )

    def start_epoch(
        self,
        loader: DataLoader[Any],
        options: LoaderOptions,
        version: LazyDeployment,
        served: DataLoader[Any] | None = None,
    ) -> LoaderIterator:
        """Under `install()`, `served` is the program's own loader and `loader` is a copy of it."""
        transfer = _device_transfer(loader, options)
        _check_seeding(loader.dataset, options.seeding, options.skip_errors)
        version.pool.check_before_epoch()
        may_change_dataset = False
        if isinstance(loader.dataset, IterableDataset):
            self._count_streams(loader.num_workers)
        else:
            may_change_dataset = samplers_of(loader).runs_users_code
        look_again = partial(self.current_version, loader, options)
        used = EpochVersion(version, look_again if may_change_dataset else None)
        dataset = TrainersDataset(_serve_step(loader, options), look_again, served is not None)
        measured, allocator = loader if served is None else served, transfer.allocator
        epoch = self.progress.start_epoch(loader, measured, options, used, dataset, allocator)
        on_progress, recorder = self.progress.read_listener(loader), self.recorder
        limits = Limits(loader.prefetch_factor, options.lookahead, options.seeding == "sample")

        def on_read(at_end: bool) -> None:
            on_progress(at_end)
            used.latest.keep_warm()
            # By its first read, the epoch has chosen between the pool and torch's own workers.
            if isinstance(epoch, MapEpoch) and not at_end:
                recorder.streams = epoch.own_workers
                recorder.limits = limits._replace(is_held_back=epoch.drawn.is_held_back)

        length = torch_internals.reported_stream_length(loader)
        self._history = BatchHistory(used, _REPLAY_ADVICE if served is None else _INLINE_ADVICE)
        if served is None and epoch_listeners:
            epoch_listeners[-1](loader, version.pool, recorder)
        recorder.start_epoch(limits)
        iterator = LoaderIterator(
            epoch,
            transfer,
            recorder,
            loader.__len__,
            on_read,
            None if length is None else (loader.dataset, length),
            version.pool.batch_listener((version.records.number, version.length)),
            self._history,
        )
        self._iterators.add(iterator)
        version.pool.connections.dependents.add(iterator)
        return iterator

    def _count_streams(self, num_workers: int) -> None:
        self.recorder.streams = max(1, num_workers)
        if not num_workers and not self._warned_of_one_stream:
            self._warned_of_one_stream = True
            warn_user(
                "an iterable dataset with num_workers=0 is one stream, on one worker. For "
                "more, set num_workers=N on a dataset that shards itself by get_worker_info()."
            )

    @contextmanager
    def saving(self) -> Iterator[LoaderProgress]:
        """Keeps the iterators open while a checkpoint is made, which reads ahead in streams."""
        with ExitStack() as stack:
            for iterator in list(self._iterators):
                stack.enter_context(iterator.kept_open())
            yield self.progress

    def stats(self, reset: bool = False) -> LoaderStats:
        stats = LoaderStats(self.recorder, self._versions.unwell_nodes())
        if reset:
            self.recorder.reset()
        return stats

    def replay(self, position: int) -> Any:
        if self._history is None:
            raise IndexError("there is no batch to replay, as this loader has begun no epoch")
        return self._history.replay(position)

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self.progress.drop_idle_workers()
        self._versions.close()
        self._history = None

    def start_over(self) -> None:
        """Forgets all earlier epochs and any loaded checkpoint."""
        self.progress.drop_idle_workers()
        self.progress = LoaderProgress()

    def share_workers_of(self, donor: "LoaderCore") -> None:
        """Uses the donor's workers and statistics, for a loader that was rebuilt from its one."""
        self._versions, self.recorder = donor._versions, donor.recorder
        self._iterators, self._warned_of_one_stream = donor._iterators, donor._warned_of_one_stream
        self.progress.idle_workers = donor.progress.idle_workers

    def continue_from(self, donor: "LoaderCore") -> None:
        """Goes on with the donor's next epoch, or with a checkpoint that the donor has loaded."""
        theirs, ours = donor.progress, copy.copy(donor.progress)
        # The copy has no idle workers, and only one of the two loaders may go on in the donor's.
        ours.idle_workers, theirs.idle_workers = theirs.idle_workers, ours.idle_workers
        self.progress = ours


def _device_transfer(loader: DataLoader[Any], options: LoaderOptions) -> DeviceTransfer:
    device = None if options.device is None else torch.device(options.device)
    return DeviceTransfer(device, options.device_transform, loader.pin_memory)


def _serve_step(loader: DataLoader[Any], options: LoaderOptions) -> steps.Serve:
    return steps.Serve(
        loader.dataset,
        loader.collate_fn,
        loader.worker_init_fn,
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        seeds_samples=options.seeding == "sample",
        num_workers=loader.num_workers,
        for_gpu=options.device is not None and torch.device(options.device).type == "cuda",
    )


def _check_seeding(dataset: object, seeding: object, skip_errors: int) -> None:
    if seeding not in get_args(Seeding):
        raise ValueError(f'seeding must be "auto", "batch", "sample" or "worker"; got {seeding!r}')
    if skip_errors and seeding == "worker":
        raise ValueError(worded(NO_SKIPPING))
    if skip_errors and isinstance(dataset, IterableDataset):
        raise ValueError(
            "skip_errors needs a map-style dataset, since an iterator that has raised can't be "
            "trusted to go on. Catch the error inside __iter__ instead."
        )
