"""The kinds of random generator that a user's code may hold, and one way to handle their states."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

GENERATORS = (
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    random.Random,
    torch.Generator,
)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def restorer_of(generator: object) -> Callable[[], None]:
    """Returns a function that puts the generator back in its present state."""
    return partial(set_state, generator, state_of(generator))
