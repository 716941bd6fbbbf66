"""The random generators that can decide an epoch's order: the global ones and the samplers' own."""

from typing import Any

import torch

from rpcloader.introspection.object_graph import optional_attribute
from rpcloader.torch_compat.seeding import global_states, set_global_states

States = dict[str, Any]


class Generators:
    """The global generators by name, and each owner's `generator` as generator0, 1 and so on."""

    def __init__(self, owners: list[object]) -> None:
        found = (optional_attribute(owner, "generator") for owner in owners)
        unique = {id(g): g for g in found if isinstance(g, torch.Generator)}
        self._own = {f"generator{n}": generator for n, generator in enumerate(unique.values())}

    @property
    def own_names(self) -> set[str]:
        return set(self._own)

    def states(self) -> States:
        return global_states() | {name: own.get_state() for name, own in self._own.items()}

    def set_states(self, states: States) -> None:
        set_global_states(states)
        for name, own in self._own.items():
            if name in states:
                own.set_state(states[name].cpu())

    def initial_seeds(self) -> dict[str, int]:
        own = {name: generator.initial_seed() for name, generator in self._own.items()}
        return {"torch": torch.initial_seed(), **own}

    def reseeded(self, earlier_seeds: dict[str, int]) -> set[str]:
        """Names the generators that have another seed now, or have only just been seeded."""
        return {
            name
            for name, generator in {"torch": torch.default_generator, **self._own}.items()
            if generator.initial_seed() != earlier_seeds.get(name) or _is_fresh(generator)
        }

    def rewound(self, earlier_seeds: dict[str, int], earlier: States) -> bool:
        """Whether a generator that had been drawn from has just been given the same seed again."""
        return any(
            generator.initial_seed() == earlier_seeds.get(name)
            and _is_fresh(generator)
            and not torch.equal(generator.get_state(), earlier[name].cpu())
            for name, generator in {"torch": torch.default_generator, **self._own}.items()
            if name in earlier
        )


def _is_fresh(generator: torch.Generator) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(fresh.get_state(), generator.get_state())


def draw_seed(generator: torch.Generator | None) -> int:
    """Draws a seed as torch's loaders and samplers do, but by default always on the CPU.

    Only the CPU's global generator is always in a checkpoint, and restored on every rank.
    """
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def after_seed_draws(state: torch.Tensor, count: int) -> torch.Tensor:
    """Returns a torch generator's state once that many seeds have been drawn from it."""
    generator = torch.Generator().set_state(state)
    for _ in range(count):
        draw_seed(generator)
    return generator.get_state()


def only(states: States, names: set[str]) -> States:
    return {name: state for name, state in states.items() if name in names}
