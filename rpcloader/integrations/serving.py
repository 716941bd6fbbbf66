"""`install()`: serves torch's own DataLoaders, subclasses included, from the nodes.

A served loader stays the object that it was, and gains one hidden attribute: a ServedLoader, whose
core makes the iterator that torch would have made.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from rpcloader.errors import DatasetMismatchError
from rpcloader.integrations import fallback, rebuild, unserved
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.report import ServedStats, ServingReport
from rpcloader.plugins import hook_frameworks
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.building import StaysInTrainer
from rpcloader.trainer.client.pool import WorkerPool, Workers, pool_for
from rpcloader.trainer.remote_loader.core import (
    NO_WORKERS_DRAWS,
    LoaderCore,
    LoaderOptions,
    epoch_listeners,
)
from rpcloader.trainer.remote_loader.epoch_start import TORCH_PREFETCH_FACTOR
from rpcloader.trainer.remote_loader.iterator import LoaderIterator
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader
from rpcloader.trainer.remote_loader.recorder import Recorder

_ATTRIBUTE = "_rpcloader"
_NO_WORKERS = "it has num_workers=0. To serve it, pass all_loaders=True."

# The installation of the innermost `with` block comes last.
_installed: list["Installation"] = []


def install(
    workers: Workers = None, *, all_loaders: bool = False, **loader_options: Any
) -> "Installation":
    """Serves every DataLoader of this process that has workers from the nodes, from its next epoch.

    The installation lasts until the process ends, or to the end of a `with` block.

    Args:
        workers: The nodes, as for RemoteDataLoader.
        all_loaders: Also serve those with `num_workers=0`.
        loader_options: RemoteDataLoader's keywords, except those that form batches.
    """
    rebuild.refuse_batching(loader_options, "install")
    hook_frameworks()
    return Installation(workers, all_loaders, _checked(loader_options), lambda: None)


class Installation:
    """What `install` returns: the patch that has the nodes serve torch's own loaders.

    The patch is in force from its creation until `close()`, which also prints a report.
    """

    def __init__(
        self,
        workers: Workers,
        all_loaders: bool,
        options: dict[str, Any],
        on_first_loader: Callable[[], None],
    ) -> None:
        """`options` must have been checked already.

        Checking them makes a loader. That can't be done under `rpcloader run`, which gets here
        while torch is being imported.
        """
        own = {name: options[name] for name in options if name in LoaderOptions._fields}
        self.options = LoaderOptions(pool_for(workers), **own)
        # These replace the values that the program gave to torch's class.
        self.overrides = {name: options[name] for name in options if name not in own}
        self.report = ServingReport(on_first_loader)
        self.latest = rebuild.LatestLoaders()
        self._all_loaders = all_loaders

        _installed.append(self)
        unserved.watch()
        unserved.listeners.append(self._notice_torch_iterator)
        epoch_listeners.append(self._notice_remote_loader)
        torch_internals.replace_iterator_source(_start_epoch)

    def close(self) -> None:
        """Gives later epochs back to torch. Epochs that are under way stay on the nodes."""
        if self in _installed:
            _installed.remove(self)
            unserved.listeners.remove(self._notice_torch_iterator)
            epoch_listeners.remove(self._notice_remote_loader)
            if not _installed:
                torch_internals.replace_iterator_source(torch_internals.torch_iterator)
            self.report.finish()

    def stats(self) -> ServedStats:
        """Returns each served loader's `stats()` so far, by the name that the report gives it."""
        return self.report.stats()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def attach(self, loader: DataLoader[Any]) -> "ServedLoader | None":
        """Returns the loader's ServedLoader, or None for a loader that is not to be served."""
        served: ServedLoader | None = vars(loader).get(_ATTRIBUTE)
        if served is None or served.installation is not self:
            served = vars(loader)[_ATTRIBUTE] = ServedLoader(self, holds_handle(loader.dataset))
        num_workers = self.overrides.get("num_workers") or loader.num_workers
        if not (num_workers or self._all_loaders or served.is_remote_data):
            cause = NO_WORKERS_DRAWS if self.options.seeding == "worker" else _NO_WORKERS
            self.report.name_local(unserved.name_of(loader), cause)
            return None
        return None if served.is_refused else served

    def leave_local(self, loader: DataLoader[Any], cause: str) -> None:
        if self.report.leave_local(unserved.name_of(loader), cause):
            unserved.warn(loader, cause)

    def _notice_remote_loader(
        self, loader: DataLoader[Any], pool: WorkerPool, recorder: Recorder
    ) -> None:
        if get_worker_info() is None:
            self.report.serve(unserved.name_of(loader), pool.summary(), recorder)

    def _notice_torch_iterator(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader, fallback.StandInLoader):
            return
        if get_worker_info() is None and (loader.num_workers or self._all_loaders):
            self.leave_local(loader, unserved.BYPASSES)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return {}
    loader: RemoteDataLoader[Any] = RemoteDataLoader(Dataset(), **options)
    return {name: getattr(loader, name) for name in options}


def served_loader(loader: DataLoader[Any]) -> "ServedLoader | None":
    """Returns None unless an installation is in force and is to serve this loader."""
    # A loader inside a dataset belongs to the worker that runs it.
    return _installed[-1].attach(loader) if _installed and get_worker_info() is None else None


class ServedLoader(StaysInTrainer):
    """What an installation keeps for one of the program's loaders, from its first epoch on.

    The loader holds this, so its methods take the loader as an argument to avoid a reference cycle.
    A pickled or deep-copied loader starts without it. One from `copy.copy` has the same one, and so
    shares the original's workers and its count of epochs.
    """

    def __init__(self, installation: Installation, is_remote_data: bool) -> None:
        self.installation, self.is_remote_data = installation, is_remote_data
        # A RemoteDataset is read on the nodes that hold it.
        options = installation.options
        self.options = options._replace(workers=None) if is_remote_data else options
        # True once the nodes have given other samples than the trainer. torch then takes over.
        self.is_refused = False
        self._core: LoaderCore | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def core(self, loader: DataLoader[Any]) -> LoaderCore:
        if self._core is None:
            self._core = LoaderCore()
            if not isinstance(loader.dataset, IterableDataset):
                self.installation.latest.add(loader, self._core)
        return self._core

    def copy_of(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """Returns a plain DataLoader with the loader's present fields and the overrides."""
        plain = fallback.StandInLoader(loader)
        if plain.prefetch_factor == TORCH_PREFETCH_FACTOR:
            plain.prefetch_factor = None  # torch's default is too shallow for a network.
        for name, value in self.installation.overrides.items():
            object.__setattr__(plain, name, value)
        return plain

    def start_epoch(self, loader: DataLoader[Any], plain: DataLoader[Any]) -> LoaderIterator | None:
        """Starts an epoch of `plain`, which is from `copy_of`. Returns None if it can't be sent.

        The cause may pass, as when the dataset holds an open file, so each epoch tries again.
        """
        core, installation = self.core(loader), self.installation
        try:
            version = core.current_version(plain, self.options)
        except Exception as error:  # Pickling the user's objects may raise anything.
            installation.leave_local(loader, str(error) or repr(error))
            return None
        core.recorder = installation.report.serve(unserved.name_of(loader), version.pool.summary())
        return core.start_epoch(plain, self.options, version, loader)

    def leave_local(self, loader: DataLoader[Any], cause: str) -> None:
        self.installation.leave_local(loader, cause)

    def refuse(self, loader: DataLoader[Any], error: DatasetMismatchError) -> None:
        """Leaves the loader to torch for good. Raises `error` if torch can't take it over."""
        # torch's workers would read the same nodes, or would have to meet the other ranks again.
        if self.is_remote_data or torch_internals.is_datapipe(loader.dataset):
            raise error
        self.is_refused = True
        self.installation.report.withdraw(unserved.name_of(loader))
        self.installation.leave_local(loader, str(error))

    def fall_back(self, loader: DataLoader[Any], error: DatasetMismatchError) -> Iterator[Any]:
        """Gives torch's workers an epoch that has delivered nothing yet."""
        self.refuse(loader, error)
        core, self._core = self.core(loader), None
        seed_source, indices = core.progress.give_back()
        core.close()
        return fallback.on_torchs_workers(loader, seed_source, indices)


def _start_epoch(loader: DataLoader[Any]) -> Iterator[Any]:
    """Chooses between the nodes and torch's workers."""
    served = served_loader(loader)
    epoch = served.start_epoch(loader, served.copy_of(loader)) if served else None
    if served is None or epoch is None:
        return torch_internals.torch_iterator(loader)
    return ServedIterator(epoch, partial(served.fall_back, loader))


class ServedIterator(torch_internals.PersistentIteratorSeam, StaysInTrainer, Iterator[Any]):
    """An epoch on the nodes, or on torch's workers once the nodes have failed the first check."""

    def __init__(
        self, epoch: Any, fall_back: Callable[[DatasetMismatchError], Iterator[Any]] | None
    ) -> None:
        self._epoch, self._fall_back = epoch, fall_back

    def restart(self, loader: DataLoader[Any]) -> None:
        # torch's persistent workers may hold state, so they keep the loader once they have it.
        if torch_internals.is_torch_iterator(self._epoch):
            torch_internals.reset_iterator(self._epoch, loader)
            return
        self.close()
        started = _start_epoch(loader)
        if isinstance(started, ServedIterator):
            self._epoch, self._fall_back = started._epoch, started._fall_back
        else:
            self._epoch, self._fall_back = started, None

    def close(self) -> None:
        if not torch_internals.is_torch_iterator(self._epoch):
            self._epoch.close()

    def __next__(self) -> Any:
        if self._fall_back is None:
            return next(self._epoch)
        try:
            return next(self._epoch)
        except DatasetMismatchError as error:
            if self._epoch.has_delivered:
                raise
            self._epoch, self._fall_back = self._fall_back(error), None
        finally:
            if self._fall_back and self._epoch.has_delivered:
                # The callback refers to the loader, and a persistent loader to this iterator.
                self._fall_back = None
        return next(self._epoch)

    def __len__(self) -> int:
        return len(self._epoch)
