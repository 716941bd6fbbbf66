"""The user's dataset, where it is loaded from: the steps that make it, and its uses."""

import abc
import contextlib
import importlib
import inspect
import pickle
import reprlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Sized
from types import ModuleType
from typing import Any

from torch.utils.data import IterableDataset, Subset

from rpcloader.introspection.object_graph import attributes_of, optional_attribute
from rpcloader.net.messages import Description, GeneratorState
from rpcloader.payload import requests, shared_memory, steps
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.ranks import rank_and_world_size
from rpcloader.torch_compat.seeding import (
    changed_generators,
    cpu_states,
    python_number,
    seed_all,
    seed_torch,
    set_global_states,
)
from rpcloader.usercode.loading import inspect_dataset
from rpcloader.usercode.loading.held_generators import HeldGenerators
from rpcloader.usercode.loading.machine import installed_packages, library_versions

_CHANGES = (steps.Assign, requests.CallMethod, steps.Apply)

# The datasets that SetAside steps have put aside in this process, by their keys.
datasets_set_aside: dict[str, Any] = {}


def dataset_set_aside(key: str) -> Any:
    """A RemoteDataset inside a step is unpickled by this function."""
    return datasets_set_aside[key]


class DatasetHost(abc.ABC):
    """Holds the dataset, and the loader's options once a Serve step has given them."""

    def __init__(self) -> None:
        self.dataset: Any = None
        self.loader: steps.Serve | None = None
        self.shared_copies = shared_memory.received
        # These describe the request in hand, for the trainer's statistics and errors.
        self.samples = 0
        self.collate_s = 0.0
        self.failed_index = ""
        # The thread that is collating a batch which will be sent, if any is.
        self.collating: int | None = None
        # While it is set, this takes the place of `collate_fn`, and gives the same batch.
        self.collate_instead: Callable[[Any], Any] | None = None
        # How often the trainer's changes have assigned each attribute of an iterable dataset.
        self.assignments: Counter[str] = Counter()
        self._change_finder: inspect_dataset.ChangeFinder | None = None
        self._held_generators: HeldGenerators | None = None
        # The digests of the generators' states that the dataset's changes have made.
        self._changed_generators: set[int] = set()

    @abc.abstractmethod
    def user_modules(self) -> list[ModuleType]:
        """Returns the user's modules that have been imported, in the order of their names."""

    def generator_states(self, before_init: Container[int] | None = None) -> list[GeneratorState]:
        """Lists the held generators. `before_init` has their digests before `worker_init_fn`."""
        states = []
        for name, digest in self.held_generators.digests.items():
            state = GeneratorState(name, digest, "dataset")
            if before_init is not None and digest not in before_init:
                state.origin = "worker_init_fn"
            elif digest in self._changed_generators:
                state.origin = "change"
            states.append(state)
        return states

    def start_worker(self, worker: int, workers: int, seed: int) -> None:
        """Makes this process one of torch's workers. The caller seeds the global generators."""
        torch_internals.set_worker_info(worker, workers, seed, self.dataset)
        torch_internals.name_process_as_worker(worker)
        if self.loader and self.loader.worker_init_fn is not None:
            self._held_generators = None  # `worker_init_fn` may add or replace generators.
            self.loader.worker_init_fn(worker)

    @property
    def held_generators(self) -> HeldGenerators:
        if self._held_generators is None:
            collate_fn = self.loader.collate_fn if self.loader else None
            roots = {"dataset": self.dataset, "collate_fn": collate_fn}
            self._held_generators = HeldGenerators(roots, self.user_modules())
        return self._held_generators

    def reseed(self, seed: int) -> None:
        """Makes the next samples' draws depend on `seed` alone."""
        self.held_generators.reseed(seed)
        seed_all(seed)

    def shard_datapipe(self, stream: int, streams: int) -> None:
        rank, ranks = rank_and_world_size()
        torch_internals.shard_datapipe(self.dataset, streams * ranks, stream * ranks + rank)

    @property
    def loads_singly(self) -> bool:
        """Whether each sample of a batch comes from a call of `__getitem__`."""
        dataset = self.dataset
        while type(dataset) is Subset:  # A Subset's __getitems__ only passes the call on.
            dataset = dataset.dataset
        return not optional_attribute(dataset, "__getitems__")

    def get_item(self, key: Any) -> Any:
        try:
            return self.dataset[key]
        except Exception:
            self.failed_index = reprlib.repr(python_number(key))
            raise

    def get_items(self, keys: Any) -> Any:
        if self.loads_singly:
            return [self.get_item(key) for key in keys]
        return self.dataset.__getitems__(keys)

    def fetch(self, indices: Any) -> Any:
        assert self.loader
        if not self.loader.batched:
            self.samples = 1
            return self.dataset[indices]
        self.samples = len(indices) if isinstance(indices, Sized) else 1
        return self.get_items(indices)

    def collate(self, samples: Any, will_be_sent: bool = True) -> Any:
        assert self.loader
        started = time.perf_counter()
        self.collating = threading.get_ident() if will_be_sent else None
        try:
            return (self.collate_instead or self.loader.collate_fn)(samples)
        finally:
            self.collating = None
            self.collate_s = time.perf_counter() - started

    def refuse_shared_writes(self, is_last: bool = False) -> None:
        if self.loader:  # The methods of a RemoteDataset may write to its own copies.
            self.shared_copies.refuse_writes(self.loader, is_last)

    def get_attribute(self, name: str) -> tuple[bool, Any]:
        value = getattr(self.dataset, name)
        is_method = callable(value) and (
            name.startswith("set_")
            or getattr(value, "__self__", None) is self.dataset
            # This is a class method, or one that a wrapper's __getattr__ takes from the dataset
            # inside.
            or (inspect.ismethod(value) and name not in attributes_of(self.dataset))
        )
        return is_method, None if is_method else value

    def call_method(self, call: requests.CallMethod) -> tuple[Any, list[str], str | None]:
        """Returns the result, the attributes that have changed, and the one holding the result."""
        finder = self._change_finder = self._change_finder or inspect_dataset.ChangeFinder(
            self.dataset
        )
        before = finder.outline()
        result = getattr(self.dataset, call.name)(*call.args, **call.kwargs)
        return result, finder.changed_since(before), finder.holder_of(result, before)


class BuildingHost(DatasetHost):
    """A DatasetHost that gets its dataset by applying build steps."""

    def __init__(self) -> None:
        super().__init__()
        self._orders: dict[str, tuple[int, int]] = {}
        self._assigned_plainly = False
        self._constructors_seeds: steps.SeedConstructor | None = None
        self._states_after_constructor = b""
        self._follows_trainers_seed = False
        # The digests of the generators' states before the dataset's first change.
        self._generators_as_built: set[int] | None = None

    @abc.abstractmethod
    def enter(self, environment: steps.Environment) -> None:
        """Makes this process look like the trainer, as far as the user's code can tell."""

    @abc.abstractmethod
    def set_up(self, setup: steps.Setup) -> None: ...

    def apply(self, step: object) -> None:
        self._assigned_plainly = isinstance(step, steps.Assign) and _only_stores(
            self.dataset, step.name
        )
        self._states_after_constructor, self._held_generators = b"", None
        if isinstance(step, _CHANGES) and self._generators_as_built is None:
            self._generators_as_built = self._dataset_generators()
        # What a step draws must be the same on every node.
        seed_all(getattr(step, "seed", 0))
        with contextlib.ExitStack() as stack:
            if isinstance(step, _CHANGES) and isinstance(self.dataset, IterableDataset):
                stack.enter_context(
                    inspect_dataset.counting_assignments(self.dataset, self.assignments)
                )
            self._apply(step)

    def _apply(self, step: object) -> None:
        match step:
            case steps.Environment():
                self.enter(step)
            case steps.Setup():
                self.set_up(step)
            case steps.Import():
                for name in step.modules:
                    # If the later step does need the module, that step raises the same error.
                    with contextlib.suppress(ImportError):
                        importlib.import_module(name)
            case steps.SeedConstructor():
                self._constructors_seeds = step
            case steps.Construct():
                self._construct(step)
            case steps.Assign():
                setattr(self.dataset, step.name, step.value)
            case steps.Delete():
                delattr(self.dataset, step.name)
            case requests.CallMethod():
                getattr(self.dataset, step.name)(*step.args, **step.kwargs)
            case steps.Apply():
                step.fn(self.dataset)
            case steps.SetAside():
                datasets_set_aside[step.key] = self.dataset
                if self._generators_as_built is not None:
                    self._changed_generators |= (
                        self._dataset_generators() - self._generators_as_built
                    )
            case steps.Serve():
                self.dataset, self.loader = step.dataset, step
                self.shared_copies.accept_contents()
            case _:
                raise TypeError(f"not a step: {type(step).__name__}")

    def _construct(self, step: steps.Construct) -> None:
        seeds, self._constructors_seeds = self._constructors_seeds, None
        seeded_with_zero, self._generators_as_built = cpu_states(), None
        if seeds:
            seed_torch(seeds.initial_seed)
            set_global_states(seeds.states)
        before = cpu_states()
        self.dataset = step.dataset(*step.args, **step.kwargs)
        _check_is_dataset(self.dataset, step.dataset)
        self._orders |= inspect_dataset.orders(self.dataset)
        after = cpu_states()
        if drawn_from := changed_generators(before, after):
            self._states_after_constructor = pickle.dumps({n: after[n] for n in drawn_from})
            if drawn_from & changed_generators(before, seeded_with_zero):
                self._follows_trainers_seed = True

    def describe(self) -> Description:
        loader, iterable = self.loader, isinstance(self.dataset, IterableDataset)
        seeds_samples = bool(loader and loader.batched and loader.seeds_samples and not iterable)
        knows_generators = loader and loader.worker_init_fn is None and not iterable
        return Description(
            length=map_style_length(self.dataset),
            iterable=iterable,
            has_getitems=hasattr(type(self.dataset), "__getitems__"),
            type_name=type(self.dataset).__name__,
            libraries=(installed_packages() if loader and iterable else {}) | library_versions(),
            orders=self._orders,
            assigned_plainly=self._assigned_plainly,
            loads_singly=self.loads_singly,
            divides_batches=seeds_samples and self.loads_singly,
            states_after_constructor=self._states_after_constructor,
            follows_trainers_seed=self._follows_trainers_seed,
            generators=self.generator_states() if knows_generators else None,
        )

    def _dataset_generators(self) -> set[int]:
        return set(HeldGenerators({"dataset": self.dataset}, self.user_modules()).digests.values())


def _only_stores(dataset: object, name: str) -> bool:
    """Whether assigning the attribute only stores the value, and runs none of the user's code."""
    kind: Any = type(dataset)
    descriptor = type(inspect.getattr_static(kind, name, None))
    return kind.__setattr__ is object.__setattr__ and not hasattr(descriptor, "__set__")


def _check_is_dataset(made: object, maker: Callable[..., Any]) -> None:
    if not hasattr(type(made), "__getitem__") and not isinstance(made, IterableDataset):
        raise TypeError(
            f"{getattr(maker, '__name__', maker)} returned a {type(made).__name__}, not a dataset. "
            "It must return an object with __getitem__, or an IterableDataset."
        )
