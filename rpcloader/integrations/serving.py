"""`install()`: serves torch's own DataLoaders, subclasses included, from the nodes.

A served loader stays the object that it was. It keeps a RemoteDataLoader out of sight, which copies
its options at the start of each epoch, and makes the iterator that torch would have made.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from rpcloader.errors import DatasetMismatchError
from rpcloader.integrations import fallback, rebuild, unserved
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.report import ServingReport
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.building import StaysInTrainer
from rpcloader.trainer.client.pool import Workers, pool_for
from rpcloader.trainer.remote_loader.epoch_start import TORCH_PREFETCH_FACTOR
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader

_ATTRIBUTE = "_rpcloader"
_NO_WORKERS = "it has num_workers=0. To serve those too, use --all-loaders or all_loaders=True."

# The innermost `with` is last.
_installed: list["Installation"] = []


def install(
    workers: Workers = None, *, all_loaders: bool = False, **loader_options: Any
) -> "Installation":
    """Serves every DataLoader of this process that has workers from the nodes, from its next epoch.

    It lasts until the process ends, or to the end of a `with` block.

    Args:
        workers: The nodes, as for RemoteDataLoader.
        all_loaders: Also serve those with `num_workers=0`.
        loader_options: RemoteDataLoader's keywords, but for those that form batches.
    """
    rebuild.refuse_batching(loader_options, "install")
    return Installation(workers, all_loaders, _checked(loader_options), lambda: None)


class _Attachment(StaysInTrainer):
    """What a loader holds from its first epoch on.

    A pickled or deep-copied loader starts without it. One from `copy.copy` has the same one, and so
    shares the original's workers and its count of epochs.
    """

    def __init__(self, installation: "Installation", is_remote_data: bool) -> None:
        self.installation, self.is_remote_data = installation, is_remote_data
        self.remote: RemoteDataLoader[Any] | None = None
        # Its dataset can't be sent, or gives other samples on the nodes, so it stays with torch.
        self.is_refused = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Installation:
    """What `install` returns: the patch that has the nodes serve torch's own loaders.

    In force from its creation until `close()`, which also prints its report.
    """

    def __init__(
        self,
        workers: Workers,
        all_loaders: bool,
        options: dict[str, Any],
        on_first_loader: Callable[[], None],
    ) -> None:
        """`options` are taken as checked.

        Checking makes a loader, which hooks the frameworks. `rpcloader run` can't have that, since
        it gets here while torch is being imported, perhaps by a half-imported framework.
        """
        self._pool, self._options = pool_for(workers), options
        self._all_loaders, self._report = all_loaders, ServingReport(on_first_loader)
        self._latest = rebuild.LatestLoaders()

        _installed.append(self)
        unserved.watch()
        unserved.listeners.append(self._notice_torch_iterator)
        torch_internals.replace_iterator_source(_new_iterator)

    def close(self) -> None:
        """Epochs that are under way go on. Later ones are torch's own again."""
        if self in _installed:
            _installed.remove(self)
            unserved.listeners.remove(self._notice_torch_iterator)
            if not _installed:
                torch_internals.replace_iterator_source(torch_internals.torch_iterator)
            self._report.finish()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start_epoch(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """None if it stays with torch."""
        attachment = vars(loader).get(_ATTRIBUTE)
        if attachment is None or attachment.installation is not self:
            attachment = vars(loader)[_ATTRIBUTE] = _Attachment(self, holds_handle(loader.dataset))
        num_workers = self._options.get("num_workers") or loader.num_workers
        if not (num_workers or self._all_loaders or attachment.is_remote_data):
            self._report.leave_local(unserved.name_of(loader), _NO_WORKERS)
            return None
        if attachment.is_refused:
            return None
        if attachment.remote is None:
            workers = None if attachment.is_remote_data else self._pool
            attachment.remote = self._new_remote(loader, workers)
        remote: RemoteDataLoader[Any] = attachment.remote
        torch_internals.copy_loader_fields(loader, remote)
        if remote.prefetch_factor == TORCH_PREFETCH_FACTOR:
            remote.prefetch_factor = None  # torch's default, which is too shallow for a network.
        for name, value in self._options.items():
            object.__setattr__(remote, name, value)
        try:
            version = remote._current_version()
        except Exception as error:  # Whatever pickling the user's objects may raise.
            attachment.remote, attachment.is_refused = None, True
            self._leave_local(loader, str(error) or repr(error))
            return None
        remote._recorder = self._report.serve(unserved.name_of(loader), version.pool.summary())
        return remote._start_epoch(remote._device_transfer(), version, loader)

    def fall_back(self, loader: DataLoader[Any], error: DatasetMismatchError) -> Iterator[Any]:
        """For an epoch that has delivered nothing. Its batches will be exactly torch's."""
        attachment = vars(loader)[_ATTRIBUTE]
        # torch's workers would read the same nodes, or would have to meet the other ranks again.
        if attachment.is_remote_data or torch_internals.is_datapipe(loader.dataset):
            raise error
        remote, attachment.remote, attachment.is_refused = attachment.remote, None, True
        seed_source, indices = remote._progress.give_back()
        remote.close()
        self._report.withdraw(unserved.name_of(loader))
        self._leave_local(loader, str(error))
        return fallback.on_torchs_workers(loader, seed_source, indices)

    def _new_remote(self, loader: DataLoader[Any], workers: Workers) -> RemoteDataLoader[Any]:
        remote: RemoteDataLoader[Any] = RemoteDataLoader(Dataset(), workers=workers)
        if not isinstance(loader.dataset, IterableDataset):
            self._latest.add(loader.dataset, remote)
        return remote

    def _leave_local(self, loader: DataLoader[Any], cause: str) -> None:
        if self._report.leave_local(unserved.name_of(loader), cause):
            unserved.warn(loader, cause)

    def _notice_torch_iterator(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader, fallback.StandInLoader):
            return
        if get_worker_info() is None and (loader.num_workers or self._all_loaders):
            self._leave_local(loader, unserved.BYPASSES)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return {}
    loader: RemoteDataLoader[Any] = RemoteDataLoader(Dataset(), **options)
    return {name: getattr(loader, name) for name in options}


def _installation() -> Installation | None:
    # A loader inside a dataset belongs to the worker that runs it.
    return _installed[-1] if _installed and get_worker_info() is None else None


def _new_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    installation = _installation()
    epoch = installation.start_epoch(loader) if installation else None
    if installation is None or epoch is None:
        return torch_internals.torch_iterator(loader)
    return _ServedIterator(epoch, partial(installation.fall_back, loader))


class _ServedIterator(torch_internals.PersistentIteratorSeam, StaysInTrainer, Iterator[Any]):
    """An epoch on the nodes, or on torch's workers once the nodes have failed the first check."""

    def __init__(
        self, epoch: Any, fall_back: Callable[[DatasetMismatchError], Iterator[Any]] | None
    ) -> None:
        self._epoch, self._fall_back = epoch, fall_back

    def restart(self, loader: DataLoader[Any]) -> None:
        if torch_internals.is_torch_iterator(self._epoch):
            torch_internals.reset_iterator(self._epoch, loader)
            return
        self.close()
        installation = _installation()
        epoch = installation.start_epoch(loader) if installation else None
        if installation is None or epoch is None:
            self._epoch, self._fall_back = torch_internals.torch_iterator(loader), None
        else:
            self._epoch, self._fall_back = epoch, partial(installation.fall_back, loader)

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
                self._fall_back = None  # It refers to the loader, which may refer to this.
        return next(self._epoch)

    def __len__(self) -> int:
        return len(self._epoch)
