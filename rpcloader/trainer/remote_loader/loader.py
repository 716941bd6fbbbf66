"""RemoteDataLoader: torch's DataLoader, with its workers on other machines."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from rpcloader.stored_names import PICKLE_VERSION, check_pickle_version, stable_name
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.pool import Workers
from rpcloader.trainer.epochs.sampling import Seeding
from rpcloader.trainer.epochs.skipping import SkippedSample
from rpcloader.trainer.remote_loader import profiling, training_loops
from rpcloader.trainer.remote_loader.core import LoaderCore, LoaderOptions
from rpcloader.trainer.remote_loader.profile_report import LoaderProfile
from rpcloader.trainer.remote_loader.stats import LoaderStats

Sample = TypeVar("Sample", covariant=True)


@stable_name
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

    # These defaults apply to loaders that were pickled before the options existed.
    skip_errors = 0
    seeding: Seeding = "batch"
    trust_state = False
    # The values of our options whose names a library's subclass uses for something else.
    # `make_remote` fills this in.
    _hidden_options: Mapping[str, Any] = MappingProxyType({})

    # Frameworks rebuild a loader from its public attributes, and assign to them afterwards. So
    # every option is a public attribute, and is read again when an epoch starts.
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
        options = LoaderOptions(
            workers, device, device_transform, lookahead, skip_errors, seeding, trust_state
        ).checked(dataset)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            # torch refuses some options without workers, and this loader always has some.
            num_workers or 1,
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
        for name, value in options._asdict().items():
            setattr(self, name, value)
        self._core = LoaderCore(self.dataset, self.collate_fn)

    def _new_iterator(self) -> Iterator[Any]:
        start = partial(self._core.iterate, self, options_of(self))
        return training_loops.iterate(self, self._core.progress, start)

    @property
    def skipped(self) -> list[SkippedSample]:
        """The samples that `skip_errors` has left out so far, oldest first."""
        return self._core.progress.skipped()

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last delivered batch. It loads under `weights_only`."""
        with self._core.saving() as progress:
            return training_loops.save(self, progress)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the next `iter()` go on from a saved state. Raises ValueError if it doesn't fit."""
        if isinstance(state_dict, Mapping) and state_dict.keys() & {"_snapshot", "_num_yielded"}:
            raise ValueError(
                "can't load this state: it is a StatefulDataLoader's, and only that class has its "
                "order. Keep that loader, and pass it to rpcloader.integrations.make_remote."
            )
        training_loops.load(self, self._core.progress, state_dict)

    def stats(self, *, reset: bool = False) -> LoaderStats:
        """Returns statistics since the first batch, or since the last call with `reset=True`."""
        return self._core.stats(reset)

    def replay(self, position: int) -> Any:
        """Makes a batch of the current or last epoch again, in this process, with the same draws.

        The batch is returned as `collate_fn` made it. Position -1 is the latest batch.
        """
        return self._core.replay(operator.index(position))

    def profile(self, batches: int = 8) -> LoaderProfile:
        """Measures where the workers' time goes, on extra batches that disturb no epoch."""
        options = options_of(self)
        version = self._core.current_version(self, options)
        return profiling.profile(self, version, batches, bool(options.skip_errors))

    def close(self) -> None:
        """Frees this loader's workers and buffers. A later epoch would start them again."""
        self._core.close()

    def __enter__(self) -> "RemoteDataLoader[Sample]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        progress = copy.copy(state.pop("_core").progress)
        return state | {"_progress": progress, "_pickle_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = vars(self)
        fields.update(state)
        progress = fields.pop("_timeline" if check_pickle_version(fields) == 1 else "_progress")
        self._core = LoaderCore(self.dataset, self.collate_fn, progress)

    def check_worker_number_rationality(self) -> None:
        """Does nothing. torch would warn by this machine's CPUs, which the workers don't use."""


# These two are functions, as a method's name could clash with one of a library's subclass.
def core_of(loader: RemoteDataLoader[Any]) -> LoaderCore:
    return loader._core


def options_of(loader: RemoteDataLoader[Any]) -> LoaderOptions:
    hidden = loader._hidden_options
    names = (name for name in LoaderOptions._fields if name not in hidden)
    return LoaderOptions(**hidden, **{name: getattr(loader, name) for name in names})
