"""The user's dataset inside a template or a worker: the steps that make it, and its uses."""

import contextlib
import inspect
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sized
from typing import Any

from torch.utils.data import IterableDataset

from rpcloader.net.messages import Description, Failure
from rpcloader.node.child import inspect_dataset
from rpcloader.node.child.held_generators import HeldGenerators
from rpcloader.node.child.regions import WorkerRegions
from rpcloader.node.shared import posix
from rpcloader.payload import exceptions, requests, steps
from rpcloader.payload.object_graph import attributes_of
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.library_versions import library_versions
from rpcloader.torch_compat.seeding import seed_all
from rpcloader.usercode.restore import environment, importer, library_state

_CHANGES = (steps.Assign, requests.CallMethod, steps.Apply)


class DatasetHost:
    """Holds the dataset, and the loader's options once a Serve step has given them."""

    def __init__(self) -> None:
        self.dataset: Any = None
        self.loader: steps.Serve | None = None
        # Of the request in hand, for the trainer's statistics.
        self.samples = 0
        self.collate_s = 0.0
        # How often the trainer's changes have assigned each attribute of an iterable dataset.
        self.assignments: Counter[str] = Counter()
        self._orders: dict[str, tuple[int, int]] = {}
        self._change_finder: inspect_dataset.ChangeFinder | None = None
        self._held_generators: HeldGenerators | None = None
        self._threads: set[str] = set()
        self._setups_run: set[int] = set()
        self._assigned_plainly = False

    def apply(self, step: object) -> None:
        threads_before = posix.thread_names()
        self._assigned_plainly = isinstance(step, steps.Assign) and _is_plain_attribute(
            self.dataset, step.name
        )
        # The same on every node, rank and run, so that a split made in a constructor is too.
        seed_all(getattr(step, "seed", 0))
        with contextlib.ExitStack() as stack:
            if isinstance(step, _CHANGES) and isinstance(self.dataset, IterableDataset):
                stack.enter_context(
                    inspect_dataset.counting_assignments(self.dataset, self.assignments)
                )
            self._apply(step)
        if not isinstance(step, steps.Environment):
            self._threads |= {n for t, n in posix.thread_names().items() if t not in threads_before}

    def _apply(self, step: object) -> None:
        match step:
            case steps.Environment():
                environment.enter(step)
            case steps.Setup():
                if step.digest not in self._setups_run:  # Each handle in a wrapper brings its own.
                    self._setups_run.add(step.digest)
                    with library_state.suspended():  # It may register what the trainer has too.
                        step.fn()
            case steps.Construct():
                self.dataset = step.dataset(*step.args, **step.kwargs)
                _check_is_dataset(self.dataset, step.dataset)
                self._orders |= inspect_dataset.orders(self.dataset)
            case steps.Assign():
                setattr(self.dataset, step.name, step.value)
            case steps.Delete():
                delattr(self.dataset, step.name)
            case requests.CallMethod():
                getattr(self.dataset, step.name)(*step.args, **step.kwargs)
            case steps.Apply():
                step.fn(self.dataset)
            case steps.StoreDataset():
                steps.stored_datasets[step.key] = self.dataset
            case steps.Serve():
                self.dataset, self.loader = step.dataset, step
            case _:
                raise TypeError(f"not a step: {type(step).__name__}")

    def describe(self) -> Description:
        return Description(
            length=map_style_length(self.dataset),
            iterable=isinstance(self.dataset, IterableDataset),
            has_getitems=hasattr(type(self.dataset), "__getitems__"),
            type_name=type(self.dataset).__name__,
            libraries=library_versions(),
            orders=self._orders,
            assigned_plainly=self._assigned_plainly,
            threads=tuple(sorted(self._threads)),
        )

    def start_worker(self, worker: int, workers: int, seed: int) -> None:
        """The global generators have been seeded with `seed`."""
        torch_internals.set_worker_info(worker, workers, seed, self.dataset)
        if self.loader and self.loader.worker_init_fn is not None:
            self.loader.worker_init_fn(worker)

    def reseed(self, seed: int) -> None:
        """Makes the next samples' draws depend on `seed` alone."""
        if self._held_generators is None:
            # Only now, since worker_init_fn may have made or replaced some.
            collate_fn = self.loader.collate_fn if self.loader else None
            roots = {"dataset": self.dataset, "collate_fn": collate_fn}
            self._held_generators = HeldGenerators(roots)
        self._held_generators.reseed(seed)
        seed_all(seed)

    def shard_datapipe(self, stream: int, streams: int) -> None:
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        torch_internals.shard_datapipe(self.dataset, streams * ranks, stream * ranks + rank)

    def get_items(self, keys: Any) -> Any:
        get_many = getattr(self.dataset, "__getitems__", None)
        return get_many(keys) if get_many else [self.dataset[key] for key in keys]

    def fetch(self, indices: Any) -> Any:
        assert self.loader
        if not self.loader.batched:
            self.samples = 1
            return self.dataset[indices]
        self.samples = len(indices) if isinstance(indices, Sized) else 1
        return self.get_items(indices)

    def collate(self, samples: Any, regions: WorkerRegions | None) -> Any:
        assert self.loader
        started = time.perf_counter()
        if regions:
            regions.collating = threading.get_ident()
        try:
            return self.loader.collate_fn(samples)
        finally:
            if regions:
                regions.collating = None
            self.collate_s = time.perf_counter() - started

    def get_attribute(self, name: str) -> tuple[bool, Any]:
        value = getattr(self.dataset, name)
        is_method = callable(value) and (
            name.startswith("set_")
            or getattr(value, "__self__", None) is self.dataset
            # A class method, or one that a wrapper's __getattr__ takes from the dataset inside.
            or (inspect.ismethod(value) and name not in attributes_of(self.dataset))
        )
        return is_method, None if is_method else value

    def call_method(self, call: requests.CallMethod) -> tuple[Any, list[str]]:
        finder = self._change_finder = self._change_finder or inspect_dataset.ChangeFinder(
            self.dataset
        )
        before = finder.outline()
        result = getattr(self.dataset, call.name)(*call.args, **call.kwargs)
        return result, finder.changed_since(before)


def capture_failure(error: Exception) -> Failure:
    """For the trainer, with a note if running on a node is the likely cause."""
    if note := importer.explain_missing_file(error):
        exceptions.add_note(error, note)
    return exceptions.capture(error)


def _is_plain_attribute(dataset: object, name: str) -> bool:
    """Whether assigning it only stores the value."""
    kind: Any = type(dataset)
    descriptor = type(inspect.getattr_static(kind, name, None))
    return kind.__setattr__ is object.__setattr__ and not hasattr(descriptor, "__set__")


def _check_is_dataset(made: object, maker: Callable[..., Any]) -> None:
    if not hasattr(type(made), "__getitem__") and not isinstance(made, IterableDataset):
        raise TypeError(
            f"{getattr(maker, '__name__', maker)} returned a {type(made).__name__}, not a dataset. "
            "It must return an object with __getitem__, or an IterableDataset."
        )
