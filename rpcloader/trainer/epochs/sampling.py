"""A loader's samplers: finds the ones inside each other, and saves and restores their states."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from rpcloader.introspection.object_graph import is_stateful, optional_attribute
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.ranks import rank_and_world_size
from rpcloader.torch_compat.seeding import python_number
from rpcloader.trainer.epochs.loader_options import Seeding as Seeding
from rpcloader.trainer.epochs.rng_states import Generators

_ARRAY_TAG = "rpcloader.ndarray"
_INNER_SAMPLERS = ("batch_sampler", "sampler", "_sampler")

Loader = DataLoader[Any]


def without_numpy(value: Any) -> Any:
    """Replaces NumPy's arrays and scalars, which torch.load refuses under weights_only."""
    if isinstance(value, np.ndarray):
        return {_ARRAY_TAG: value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: without_numpy(item) for key, item in value.items()}
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value


def with_numpy(value: Any) -> Any:
    """Brings back the arrays that `without_numpy` replaced."""
    if type(value) is dict:
        if _ARRAY_TAG in value:
            return np.array(value[_ARRAY_TAG], value["dtype"])
        return {key: with_numpy(item) for key, item in value.items()}
    return type(value)(map(with_numpy, value)) if type(value) in (list, tuple) else value


def whole_number(holder: object, name: str) -> int | None:
    """Returns the attribute if it is an integer, be it Python's, NumPy's or torch's."""
    value = python_number(optional_attribute(holder, name))
    return value if isinstance(value, int) else None


def is_epochal(holder: object) -> bool:
    has_setter = optional_attribute(holder, "set_epoch") is not None
    return has_setter and whole_number(holder, "epoch") is not None


class Share(NamedTuple):
    """A sampler's part of an order that the ranks take from in turn, `run` samples at a time."""

    rank: int
    ranks: int
    run: int = 1


# An integration adds a function here that returns the Share of its framework's samplers.
share_readers: list[Callable[[object], Share | None]] = []
# An integration adds a function here that corrects the list of the samplers whose `generator` a
# checkpoint must hold.
generator_owner_rules: list[Callable[[list[Any]], list[Any]]] = []


class Samplers:
    """A loader's index sampler, and the samplers inside it."""

    def __init__(self, outermost: Iterable[Any], loader: object) -> None:
        self.outermost = outermost
        self.all: list[Any] = [outermost]
        for sampler in self.all:
            for name in _INNER_SAMPLERS:
                inner = optional_attribute(sampler, name)
                if inner is not None and not any(inner is known for known in self.all):
                    self.all.append(inner)
        self.stateful = [sampler for sampler in self.all if is_stateful(sampler)]
        self.snapshot_error = ""
        owners = self.all
        for rule in generator_owner_rules:
            owners = rule(owners)
        self.generators = Generators([loader, *owners])
        self._check_iterator = optional_attribute(loader, "check_index_iterator")
        # The sampler that a training loop calls set_epoch on, if any.
        self.epochal: Any = next(filter(is_epochal, self.all), None)

    @property
    def epoch(self) -> int | None:
        return whole_number(self.epochal, "epoch")

    @property
    def runs_users_code(self) -> bool:
        kinds = (type(sampler).__module__ for sampler in self.all)
        is_generator = any(isinstance(sampler, Iterator) for sampler in self.all)
        return is_generator or not all(k.startswith(("torch.", "builtins")) for k in kinds)

    def start_pass(self) -> Iterator[Any]:
        """Calls iter() on the index sampler. An integration's loader may refuse the result."""
        iterator = iter(self.outermost)
        if self._check_iterator:
            self._check_iterator(self.outermost, iterator)
        return iterator

    def snapshot(self) -> bytes | None:
        """Pickles the samplers' states. A `state_dict` that raises must not stop the epoch."""
        try:
            return pickle.dumps([s.state_dict() for s in self.stateful]) if self.stateful else None
        except Exception as error:
            self.snapshot_error = repr(error)
            return None

    def load(self, states: list[Any]) -> None:
        for sampler, state in zip(self.stateful, states, strict=True):
            sampler.load_state_dict(with_numpy(state))

    def finish_old_pass(self, states: list[Any]) -> None:
        """Keeps loaded `states` from cutting the next pass short.

        They were saved at the end of a pass. If the rank's share has grown since, that place lies
        inside the new pass, and the sampler would give only the rest. This uses that rest up.
        """
        before = self.generators.states()
        if length := length_of(self.outermost):
            is_whole = sum(1 for _ in islice(self.outermost, length)) == length
            if is_whole:
                self.load(states)
        self.generators.set_states(before)

    def announce_epoch(self, number: int | None) -> None:
        if self.epochal is not None and number is not None:
            self.epochal.set_epoch(number)

    def rank(self) -> tuple[int, int]:
        """Returns the process's rank and world size. A lone process goes by its sampler's."""
        rank, world_size = rank_and_world_size()
        for sampler in self.all if world_size == 1 else ():
            own = whole_number(sampler, "rank"), whole_number(sampler, "num_replicas")
            if own[0] is not None and own[1] is not None:
                return own[0], own[1]
        return rank, world_size

    def share(self) -> Share:
        """Asks the samplers and not the process, as ranks that share a model read one share."""
        for sampler in self.all:
            for read in share_readers:
                if share := read(sampler):
                    return share
            if ranks := whole_number(sampler, "num_replicas"):
                return Share(whole_number(sampler, "rank") or 0, ranks)
        return Share(0, 1)


def samplers_of(loader: Loader) -> Samplers:
    batch_sampler = loader.batch_sampler
    return Samplers(loader.sampler if batch_sampler is None else batch_sampler, loader)


def open_snapshot(snapshot: bytes | None) -> list[Any] | None:
    """Returns the states in a snapshot, in the form that a checkpoint holds."""
    return list(without_numpy(pickle.loads(snapshot))) if snapshot else None
