"""RemoteDataset: a handle on a dataset that is built, and stays, on the nodes."""

import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from rpcloader.errors import warn_user
from rpcloader.introspection.functions import is_special
from rpcloader.payload import requests, steps
from rpcloader.plugins import hook_frameworks
from rpcloader.stored_names import stable_name
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.client import building
from rpcloader.trainer.client.building import BuildSteps, Handle
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import pool_for
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.epochs.iterable_epoch import IterableEpoch
from rpcloader.trainer.epochs.stream_cursor import StreamCursor, StreamPlan, StreamProgress
from rpcloader.trainer.remote_dataset.backend import DatasetBackend, request_seed
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec

_ITEMS_IN_FLIGHT = 16
_LOADING_METHODS = ("__getitem__", "__getitems__", "__len__", "__iter__")


@stable_name
class RemoteDataset(Handle, Dataset[Any]):
    """A handle on `dataset(*args, **kwargs)`, which runs once on each of the `workers`.

    The signature is `RemoteDataset(workers, dataset, *args, **kwargs)`. Reading an attribute
    returns a copy. Assignments, methods and `apply` change every node's dataset, and reach a loader
    when its next epoch starts. The handle is an IterableDataset exactly when the real dataset is.
    """

    # The handle keeps only these names to itself. All others are the real dataset's.
    _remote: DatasetBackend
    _warned_of_blocking = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        overridden = [name for name in _LOADING_METHODS if name in vars(cls)]
        if overridden and cls.__module__ != __name__:
            raise TypeError(
                f"{cls.__name__} can't override {overridden[0]}, as the nodes load from the real "
                "dataset and would never call it. Write a Dataset that holds a RemoteDataset."
            )

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        hook_frameworks()
        positional = list(args)
        # `workers=` and `dataset=` go to the constructor if ours have already come by position.
        has_workers = bool(positional) and not callable(positional[0])
        workers = positional.pop(0) if has_workers else kwargs.pop("workers", None)
        if not positional and "dataset" not in kwargs:
            raise TypeError("RemoteDataset needs `dataset`: a class or function that makes one")
        dataset = positional.pop(0) if positional else kwargs.pop("dataset")
        if not callable(dataset):
            raise TypeError(
                f"`dataset` must be a class or function that makes a dataset, not a "
                f"{type(dataset).__name__}. To send one that exists, use "
                "RemoteDataLoader(dataset, workers=...)."
            )
        construct = steps.Construct(dataset, tuple(positional), kwargs)
        backend = vars(self)["_remote"] = DatasetBackend.build(pool_for(workers), construct)
        if backend.description.iterable and not isinstance(self, IterableDataset):
            object.__setattr__(self, "__class__", _iterable_twin(type(self)))

    def __len__(self) -> int:
        length: int | None = self._remote.description.length
        if length is None:
            # An iterable dataset is asked only now. One with no length raises its own error.
            length = self._remote.call(requests.Length(), "len()")
        return cast(int, length)

    def __bool__(self) -> bool:
        return self._remote.description.length != 0

    def __getitem__(self, index: Any) -> Any:
        self._warn_if_blocking()
        return self._remote.call(requests.GetItem(request_seed(), index), _sample(index))

    @property
    def __getitems__(self) -> Callable[[list[Any]], list[Any]]:
        # If a wrapper's __getattr__ passed this on, torch would skip the wrapper's __getitem__.
        is_delegated = sys._getframe(1).f_code.co_name == "__getattr__"
        if is_delegated and not self._remote.description.has_getitems:
            raise AttributeError("__getitems__")
        return self._get_items

    def _get_items(self, indices: list[Any]) -> list[Any]:
        self._warn_if_blocking()
        request = requests.GetItems(request_seed(), indices)
        samples: list[Any] = self._remote.call(request, f"samples {reprlib.repr(indices)}")
        return samples

    def _warn_if_blocking(self) -> None:
        if self._warned_of_blocking or get_worker_info():
            return
        callers = (
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if DataLoader.__module__ in callers:
            vars(self)["_warned_of_blocking"] = True
            warn_user(
                "a plain DataLoader is reading a RemoteDataset, and waits for the nodes at each "
                "batch. To load ahead, use RemoteDataLoader or rpcloader.install(), or pass a "
                "loader that a library built to rpcloader.integrations.make_remote."
            )

    def fetch(self, index: Any) -> Future[Any]:
        """Returns a future of `self[index]`. Many such requests can be in flight at once."""
        return self._remote.submit(requests.GetItem(request_seed(), index), _sample(index))

    def apply(self, fn: Callable[[Any], object]) -> None:
        """Runs `fn(dataset)` on every node's copy, and on those of nodes that join later."""
        self._remote.change_with_seed(partial(steps.Apply, fn), "apply")
        self._remote.edited_copies.forget_reported()

    def close(self) -> None:
        self._remote.close()

    def __enter__(self) -> "RemoteDataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name == "_remote" or is_special(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        is_method, value = self._remote.read(name)
        return _Method(self, name) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_remote" not in vars(self) or is_special(name):
            super().__setattr__(name, value)
            return
        self._remote.change(steps.Assign(name, value), f"in the assignment to {name!r}")
        self._remote.edited_copies.forget(name)
        self._remote.edited_copies.forget_given([value])

    def __delattr__(self, name: str) -> None:
        self._remote.change(steps.Delete(name), f"in the deletion of {name!r}")
        self._remote.edited_copies.forget(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        hook_frameworks()
        vars(self).update(state)

    def __copy__(self) -> "RemoteDataset":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _remote=self._remote.twin())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "RemoteDataset":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"RemoteDataset({self._remote.pool!r}, {self._remote.description.type_name})"

    def _steps_for_nodes(self) -> BuildSteps:
        self._remote.check_open()
        self._remote.edited_copies.check(thoroughly=True)
        return self._remote.build_steps


class _Method:
    """A method of the real dataset. Sent to the nodes, say as `collate_fn`, it runs there."""

    def __init__(self, handle: RemoteDataset, name: str) -> None:
        self._handle, self.__name__ = handle, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handle._remote.call_method(self.__name__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._handle, self.__name__)


@stable_name
class RemoteIterableDataset(RemoteDataset, IterableDataset[Any]):
    """What a RemoteDataset turns into when the real dataset is iterable."""

    def __iter__(self) -> Iterator[Any]:
        # Inside one of torch's own workers, only that worker's stream is read.
        info = get_worker_info()
        plan = StreamPlan(
            streams=info.num_workers if info else 0,
            only=info.id if info else 0,
            base_seed=info.seed - info.id if info else request_seed(),
            depth=_ITEMS_IN_FLIGHT,
            continued=True,
        )
        backend = self._remote
        backend.deployment().wait_until_started()
        options = backend.pool.connections.options
        serve = steps.Serve(self, requests.unchanged, None, False, None, False)
        payloads = building.extend(
            BuildSteps(), building.pack_object(serve, is_step=True), options
        ).steps
        spec = DeploymentSpec(payloads, "while starting a stream", backend.records)
        earlier, last = backend.passes.get(os.getpid(), (0, None))
        cursor = StreamCursor(
            persistent_state=last.cursors[0].persistent_state if last else None,
            # A persistent worker of torch's keeps its seed, which would repeat the first pass.
            reseed=derive_seed(plan.base_seed, plan.only or 0, earlier) if earlier else None,
        )
        progress = StreamProgress(plan, [cursor])
        backend.passes[os.getpid()] = earlier + 1, progress
        return _items(Deployment(backend.pool.connections, spec), progress)


def _items(deployment: Deployment, progress: StreamProgress) -> Iterator[Any]:
    epoch = IterableEpoch(lambda: deployment, progress)
    try:
        while task := epoch.next_ready():
            outcome, what = task.outcome, epoch.describe(task)
            epoch.commit(task)
            yield unpack(outcome, what)
    finally:
        epoch.close()
        deployment.close()


def _iterable_twin(kind: type[RemoteDataset]) -> type[RemoteDataset]:
    if kind is RemoteDataset:
        return RemoteIterableDataset
    return type(kind.__name__, (kind, RemoteIterableDataset), {})


def _sample(index: Any) -> str:
    return f"sample {reprlib.repr(index)}"


def backend_of(handle: Handle) -> DatasetBackend:
    assert isinstance(handle, RemoteDataset)
    return handle._remote
