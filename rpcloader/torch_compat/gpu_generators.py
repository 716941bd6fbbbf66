"""CUDA's default generators, one for each GPU, handled as if they were one.

They exist only once a process has set up CUDA, which no fork survives. Until then torch keeps the
latest seeds in a queue. So nothing here sets it up, except to restore saved states.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rpcloader.torch_compat import torch_internals


@dataclass
class _State:
    """Two states are equal if nothing was drawn between them, even if CUDA was set up meanwhile."""

    positions: list[tuple[int, int]]
    saved: torch.Tensor | None = field(compare=False)
    queued_seeds: dict[str, Any] = field(compare=False)


class GpuGenerators:
    """All of CUDA's default generators, as one that can be seeded, saved and loaded."""

    def seed(self, seed: int) -> None:
        if _existing():
            _seed_existing(seed)
        else:
            torch_internals.queue_gpu_seeding(partial(_seed_existing, seed))

    def save(self) -> torch.Tensor | None:
        """Returns a row for each GPU, or None before CUDA is set up."""
        states = [generator.get_state() for generator in _existing()]
        return torch.stack(states) if states else None

    def load(self, saved: torch.Tensor) -> None:
        """Loads states, which may come from a machine with more GPUs than this one, or fewer."""
        for index, state in zip(range(torch.cuda.device_count()), saved.cpu(), strict=False):
            # CUDA is set up first, because a seed that is still queued would replace this state
            # later.
            torch.cuda.init()  # type: ignore[no-untyped-call]
            torch.cuda.default_generators[index].set_state(state.clone())

    @property
    def state(self) -> _State:
        """The state for use within this process, under the name that NumPy has for it."""
        positions = [(g.initial_seed(), g.get_offset()) for g in _existing() if g.get_offset()]
        return _State(positions, self.save(), torch_internals.queued_gpu_seeds())

    @state.setter
    def state(self, state: _State) -> None:
        if state.saved is None:
            torch_internals.restore_queued_gpu_seeds(state.queued_seeds)
        else:
            self.load(state.saved)


def _existing() -> tuple[torch.Generator, ...]:
    is_set_up = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators if is_set_up else ()


def _seed_existing(seed: int) -> None:
    # `_existing()` would be empty here, as torch runs its queue before it counts CUDA as set up.
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


gpu_generators = GpuGenerators()
