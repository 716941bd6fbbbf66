"""Puts a RemoteDataLoader in the place of a plain DataLoader that a framework has built."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from rpcloader.integrations.subclasses import with_class_of
from rpcloader.trainer.remote_loader.core import LoaderCore
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, options_of

Loader = TypeVar("Loader")

# These are copied past DataLoader's constructor, which would derive new samplers or refuse them.
_BATCHING = ("batch_size", "drop_last", "sampler", "batch_sampler")
_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)


class UnexpectedLoaderError(TypeError):
    """Raised for an object that neither is a DataLoader nor holds exactly one."""


class PreparedLoader(RemoteDataLoader[Any]):
    """A loader without `state_dict`, which Accelerate would otherwise call after every batch."""

    @property
    def state_dict(self) -> Any:
        raise AttributeError(
            "a prepared loader has a state only with "
            "DataLoaderConfiguration(use_stateful_dataloader=True)"
        )


class LatestLoaders:
    """Makes all the loaders of one dataset share their workers.

    A Trainer makes a new loader for each evaluation and keeps them all, so each would otherwise
    leave a set of workers on the nodes. Persistent workers hold their own loader's state and seeds,
    so those are never shared.
    """

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, LoaderCore] = weakref.WeakValueDictionary()

    def add(self, loader: DataLoader[Any], core: LoaderCore) -> None:
        if loader.persistent_workers:
            return
        dataset = loader.dataset
        if (donor := self._by_id.get(id(dataset))) is not None:
            core.share_workers_of(donor)
        self._by_id[id(dataset)] = core


def make_remote(loader: Loader, **options: Any) -> Loader:
    """Moves a loader that something else has built onto the nodes.

    For a DataLoader, it returns a new RemoteDataLoader with the same dataset, samplers and options,
    which is also of the loader's own class. An object that holds a DataLoader, as timm's and
    Accelerate's loaders do, is changed in place and returned.

    Args:
        options: RemoteDataLoader's keywords, such as `workers`, except those that form batches.
    """
    refuse_batching(options, "make_remote")
    return replace_within(loader, lambda plain, holder: remote_copy(plain, holder, options))


def refuse_batching(options: dict[str, Any], caller: str) -> None:
    if fixed := sorted(options.keys() & {"dataset", "shuffle", *_BATCHING}):
        raise TypeError(f"{caller} keeps the loader's own batches; it can't set {fixed[0]}")


def replace_within(loader: Loader, replace: Callable[[DataLoader[Any], object], Any]) -> Loader:
    """Swaps the innermost DataLoader for `replace(that loader, its holder or None)`."""
    holder, name, inner = _locate(loader)
    replacement: Loader = replace(inner, holder)
    if holder is None:
        return replacement
    setattr(holder, name, replacement)
    return loader


def innermost(loader: object) -> DataLoader[Any]:
    return _locate(loader)[2]


def _locate(loader: Any) -> tuple[object, str, DataLoader[Any]]:
    holder, name = None, ""
    # This uses type(), because Accelerate's wrappers pass for DataLoaders under isinstance().
    while not issubclass(type(loader), DataLoader):
        fields = getattr(loader, "__dict__", {})
        names = [name for name, value in fields.items() if isinstance(value, DataLoader)]
        if len(names) != 1:
            raise UnexpectedLoaderError(
                f"a {type(loader).__name__} is not a DataLoader, and does not hold exactly one"
            )
        holder, name, loader = loader, names[0], fields[names[0]]
    return holder, name, loader


def own_options(loader: RemoteDataLoader[Any]) -> dict[str, Any]:
    """Returns the options that a plain DataLoader lacks, or would change if it were given them."""
    changed = {"num_workers": loader.num_workers, "prefetch_factor": loader.prefetch_factor}
    return changed | options_of(loader)._asdict()


def remote_copy(
    loader: DataLoader[Any], holder: object, options: dict[str, Any]
) -> RemoteDataLoader[Any]:
    kept = {name: getattr(loader, name) for name in _OPTIONS}
    if isinstance(loader, RemoteDataLoader):
        kept |= own_options(loader)
    stateless = getattr(holder, "use_stateful_dataloader", None) is False
    remote = (PreparedLoader if stateless else RemoteDataLoader)(loader.dataset, **kept | options)
    vars(remote).update({name: getattr(loader, name) for name in _BATCHING})
    is_plain = type(loader) in (DataLoader, RemoteDataLoader, PreparedLoader)
    return remote if is_plain else with_class_of(loader, remote)
