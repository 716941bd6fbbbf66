"""RemoteDataLoader: torch's DataLoader, with its workers on other machines."""

import copy
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, TypeVar, get_args

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from rpcloader.errors import warn_user
from rpcloader.net.addresses import parse_workers
from rpcloader.payload import steps
from rpcloader.plugins import hook_frameworks
from rpcloader.stored_names import PICKLE_VERSION, check_pickle_version
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.pool import WorkerPool, Workers
from rpcloader.trainer.epochs.map_style.epoch import NO_SKIPPING, MapEpoch
from rpcloader.trainer.epochs.map_style.trainer_check import TrainersDataset
from rpcloader.trainer.epochs.sampling import Seeding
from rpcloader.trainer.epochs.skipping import SkippedSample
from rpcloader.trainer.remote_loader import profiling, training_loops
from rpcloader.trainer.remote_loader.checkpoints.checkpoint_format import samplers_of
from rpcloader.trainer.remote_loader.dataset_versions import (
    DatasetVersions,
    EpochVersion,
    LazyDeployment,
)
from rpcloader.trainer.remote_loader.device_transfer import DeviceTransfer
from rpcloader.trainer.remote_loader.epoch_start import EpochOptions
from rpcloader.trainer.remote_loader.iterator import LoaderIterator
from rpcloader.trainer.remote_loader.profile_report import LoaderProfile
from rpcloader.trainer.remote_loader.progress import LoaderProgress
from rpcloader.trainer.remote_loader.replay import BatchHistory
from rpcloader.trainer.remote_loader.stats import Limits, LoaderStats, Recorder

Sample = TypeVar("Sample", covariant=True)

_REPLAY_ADVICE = "To make this batch again in this process: loader.replay({position})"
# For a plain DataLoader that is served, and has no such method.
_INLINE_ADVICE = 'To load in this process: --workers inline, or install(workers="inline")'
# The options that a plain DataLoader lacks.
OWN_OPTIONS = (
    "workers",
    "device",
    "device_transform",
    "lookahead",
    "skip_errors",
    "seeding",
    "trust_state",
)


class RemoteDataLoader(torch_internals.LoaderSeam[Sample]):
    """Takes all of DataLoader's arguments, and gives the same batches.

    Args:
        workers: The nodes, or a WorkerPool. By default those of the RemoteDataset, else
            $RPCLOADER_WORKERS, else a node on this machine.
        device: Batches are yielded on it. For CUDA, they are copied one ahead on a side stream.
        device_transform: Applied to each batch once it is on the device.
        lookahead: The most batches that the sampler may be drawn ahead of the delivered ones. By
            default, one that could react to training is drawn only as far as the workers need.
        skip_errors: How many samples an epoch may fail on every node, and be left out.
        seeding: "worker" runs torch's own `num_workers` workers on the nodes, for its very draws.
            "batch" lets any worker make any batch, and "sample" lets several share one. "auto" is
            "worker" for a dataset that depends on its worker, and otherwise "batch".
        trust_state: Declares that a stream's `state_dict` leaves out no sample, so that the stream
            may be moved and recovered by that, with no replay.
    """

    # For loaders that were pickled before these existed.
    skip_errors = 0
    seeding: Seeding = "batch"
    trust_state = False
    # Our options whose names a library's subclass uses for something else. See `make_remote`.
    _hidden_options: Mapping[str, Any] = MappingProxyType({})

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
        skip_errors: int = 0,
        seeding: Seeding = "auto",
        trust_state: bool = False,
    ) -> None:
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError(f"prefetch_factor must be at least 1, or None; got {prefetch_factor}")
        if lookahead is not None and (not isinstance(lookahead, int) or lookahead < 0):
            raise ValueError(f"lookahead must be a number of batches, or None; got {lookahead!r}")
        if type(skip_errors) is not int or skip_errors < 0:
            raise ValueError(f"skip_errors must be a number of samples; got {skip_errors!r}")
        if type(trust_state) is not bool:
            raise ValueError(f"trust_state must be True or False; got {trust_state!r}")
        _check_seeding(dataset, seeding, skip_errors)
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
        self.skip_errors = skip_errors
        self.seeding = seeding
        self.trust_state = trust_state
        self._progress = LoaderProgress()
        self._start_afresh()

    def _start_afresh(self) -> None:
        hook_frameworks()
        self._versions = DatasetVersions(self.dataset, self.collate_fn)
        self._recorder = Recorder()
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._history: BatchHistory | None = None
        self._warned_of_one_stream = False

    def _new_iterator(self) -> Iterator[Any]:
        return training_loops.iterate(self, self._progress, self._iterate)

    def _iterate(self) -> LoaderIterator:
        transfer = self._device_transfer()
        if self._progress.reopens_finished_epoch(self):
            on_read = self._progress.read_listener(self, empty=True)
            return LoaderIterator(None, transfer, self._recorder, self.__len__, on_read)
        return self._start_epoch(transfer, self._current_version(), self)

    def _option(self, name: str) -> Any:
        return self._hidden_options[name] if name in self._hidden_options else getattr(self, name)

    def _device_transfer(self) -> DeviceTransfer:
        device = None if self._option("device") is None else torch.device(self._option("device"))
        return DeviceTransfer(device, self._option("device_transform"), self.pin_memory)

    def _serve_step(self) -> steps.Serve:
        return steps.Serve(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            seeds_samples=self._option("seeding") == "sample",
            num_workers=self.num_workers,
        )

    def _current_version(self) -> LazyDeployment:
        """Pickles the dataset, and raises if it can't be sent. It draws nothing."""
        serve, context = self._serve_step(), self.multiprocessing_context
        isolated = context is not None and context.get_start_method() != "fork"
        return self._versions.current(serve, self._option("workers"), self.num_workers, isolated)

    def _start_epoch(
        self, transfer: DeviceTransfer, version: LazyDeployment, measured: DataLoader[Any]
    ) -> LoaderIterator:
        own = {name: self._option(name) for name in EpochOptions._fields if name != "measured"}
        options = EpochOptions(**own, measured=measured)
        _check_seeding(self.dataset, options.seeding, options.skip_errors)
        version.pool.check_before_epoch()
        may_change_dataset = False
        if not isinstance(self.dataset, IterableDataset):
            may_change_dataset = samplers_of(self).runs_users_code
        else:
            self._recorder.streams = max(1, self.num_workers)
            if not self.num_workers and not self._warned_of_one_stream:
                self._warned_of_one_stream = True
                warn_user(
                    "an iterable dataset with num_workers=0 is one stream, on one worker. For "
                    "more, set num_workers=N on a dataset that shards itself by get_worker_info()."
                )
        used = EpochVersion(version, self._current_version if may_change_dataset else None)
        dataset = TrainersDataset(self._serve_step(), self._current_version, measured is not self)
        epoch = self._progress.start_epoch(self, options, used, dataset, transfer.allocator)
        on_progress, recorder = self._progress.read_listener(self), self._recorder
        limits = Limits(self.prefetch_factor, options.lookahead, options.seeding == "sample")

        def on_read(at_end: bool) -> None:
            on_progress(at_end)
            if isinstance(epoch, MapEpoch) and not at_end:  # By now it has chosen its workers.
                recorder.streams = epoch.own_workers
                recorder.limits = limits._replace(is_held_back=epoch.drawn.is_held_back)

        length = torch_internals.reported_stream_length(self)
        self._history = BatchHistory(used, _REPLAY_ADVICE if measured is self else _INLINE_ADVICE)
        recorder.start_epoch(limits)
        iterator = LoaderIterator(
            epoch,
            transfer,
            self._recorder,
            self.__len__,
            on_read,
            length,
            version.pool.note_batch,
            self._history,
        )
        self._iterators.add(iterator)
        version.pool.connections.iterators.add(iterator)
        return iterator

    @property
    def skipped(self) -> list[SkippedSample]:
        """The samples that `skip_errors` has left out so far, oldest first."""
        return self._progress.skipped()

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, counting delivered batches. It loads under `weights_only=True`."""
        with ExitStack() as stack:
            for iterator in list(self._iterators):
                stack.enter_context(iterator.kept_open())  # Saving reads ahead in streams.
            return training_loops.save(self, self._progress)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next `iter()` goes on from there. Raises ValueError if the state doesn't fit."""
        self._progress.load(self, state_dict)

    def stats(self, *, reset: bool = False) -> LoaderStats:
        """Figures since the first batch, or since the last call with `reset=True`."""
        stats = LoaderStats(self._recorder, self._versions.unwell_nodes())
        if reset:
            self._recorder.reset()
        return stats

    def replay(self, position: int) -> Any:
        """Makes a batch of the current or last epoch again, in this process, with the same draws.

        It is returned as `collate_fn` made it. Position -1 is the latest batch.
        """
        if self._history is None:
            raise IndexError("there is no batch to replay, as this loader has begun no epoch")
        return self._history.replay(operator.index(position))

    def profile(self, batches: int = 8) -> LoaderProfile:
        """Where the workers' time goes. It makes batches of its own, and disturbs no epoch."""
        return profiling.profile(self, self._current_version(), batches, bool(self.skip_errors))

    def close(self) -> None:
        """Frees this loader's workers and buffers. A later epoch would start them again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._progress.drop_idle_workers()
        self._versions.close()
        self._history = None

    def __enter__(self) -> "RemoteDataLoader[Sample]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        live = ("_versions", "_recorder", "_iterators", "_history")
        state = {name: value for name, value in vars(self).items() if name not in live}
        return state | {"_progress": copy.copy(self._progress), "_pickle_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if check_pickle_version(vars(self)) == 1:
            self._progress = vars(self).pop("_timeline")
        self._start_afresh()

    def check_worker_number_rationality(self) -> None:
        """torch compares num_workers with this machine's CPUs, which are not the ones in use."""


def _check_seeding(dataset: object, seeding: object, skip_errors: int) -> None:
    if seeding not in get_args(Seeding):
        raise ValueError(f'seeding must be "auto", "batch", "sample" or "worker"; got {seeding!r}')
    if skip_errors and seeding == "worker":
        raise ValueError(NO_SKIPPING)
    if skip_errors and isinstance(dataset, IterableDataset):
        raise ValueError(
            "skip_errors needs a map-style dataset, since an iterator that has raised can't be "
            "trusted to go on. Catch the error inside __iter__ instead."
        )


def share_workers(donor: RemoteDataLoader[Any], loader: RemoteDataLoader[Any]) -> None:
    """For a loader rebuilt from `donor`: one set of workers, and of figures, serves both."""
    loader._versions, loader._recorder = donor._versions, donor._recorder
    loader._iterators, loader._progress.idle_workers = (
        donor._iterators,
        donor._progress.idle_workers,
    )
    loader._warned_of_one_stream = donor._warned_of_one_stream


def copy_progress(donor: RemoteDataLoader[Any], loader: RemoteDataLoader[Any]) -> None:
    """`loader` goes on with the donor's next epoch, or with a state that was loaded into it."""
    idle_workers, loader._progress = loader._progress.idle_workers, copy.copy(donor._progress)
    loader._progress.idle_workers = idle_workers
