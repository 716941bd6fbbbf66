"""Tells whether a call has drawn random numbers."""

import contextlib
import functools
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.generators import set_state, state_of
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, derive_seed, seed_all

# Code with these names may make a generator of its own, whose draws leave no state to compare.
UNSEEDED_SOURCES = frozenset(
    [
        *("default_rng", "RandomState", "Random", "SystemRandom", "Generator", "SeedSequence"),
        *("urandom", "secrets", "uuid4", "fork_rng", "initial_seed", "get_worker_info"),
    ]
)
_GLOBAL = {each: f"the global generator of {name}" for name, each in GLOBAL_GENERATORS.items()}


_entropy_requests = 0


def entropy_requests() -> int:
    """Counts the requests for the system's randomness, which NumPy makes for an unseeded generator.

    A request does not prove a draw: MONAI's `Compose` makes such a generator in any case.
    """
    _count_entropy_requests()
    return _entropy_requests


@functools.cache
def _count_entropy_requests() -> None:
    def counted(size: int) -> bytes:
        global _entropy_requests
        _entropy_requests += 1
        return os.urandom(size)

    # NumPy asks `secrets`, which asks `random.SystemRandom`, which calls this. There is no hook.
    vars(random)["_urandom"] = counted


class GeneratorStates:
    """A snapshot of the states of the global generators, and of those in `held`."""

    def __init__(self, held: Mapping[object, str]) -> None:
        generators = {**held, **_GLOBAL}.items()
        self._states = [(name, each, state_of(each)) for each, name in generators]

    def drawn_from(self, held_only: bool = False) -> str | None:
        """Returns the name of a generator whose state has changed since the snapshot."""
        states = (state for state in self._states if not (held_only and state[1] in _GLOBAL))
        changed = (n for n, each, was in states if not _are_equal(state_of(each), was))
        return next(changed, None)

    def restore(self) -> None:
        for _, generator, state in self._states:
            set_state(generator, state)


@contextlib.contextmanager
def other_seeds(number: int) -> Iterator[None]:
    """Seeds the generators as for another batch, so that a result that depends on them differs."""
    states, info, seed = GeneratorStates({}), get_worker_info(), derive_seed("repeat", number)
    seed_all(seed)
    if info:
        torch_internals.set_worker_info(info.id, info.num_workers, seed, info.dataset)
    try:
        yield
    finally:
        states.restore()
        if info:
            torch_internals.set_worker_info(info.id, info.num_workers, info.seed, info.dataset)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_are_equal(value, other[name]) for name, value in one.items())
    return bool(one.tobytes() == other.tobytes() if isinstance(one, np.ndarray) else one == other)
