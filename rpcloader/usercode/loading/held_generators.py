"""Finds the random generators that a dataset holds itself, so that each batch can reseed them.

Left alone, every worker would start from a copy of the same state and repeat the others' draws, and
a batch would depend on which worker made it.
"""

import random
import types
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from rpcloader.introspection.functions import SCRIPT_NAMES, module_of
from rpcloader.introspection.object_graph import Parts, code_parts, data_parts, is_a, walk
from rpcloader.introspection.ownership import is_in_base_package
from rpcloader.torch_compat.generators import GENERATORS, state_of
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, derive_seed

_LEAVES = (
    *(str, bytes, int, float, type(None), np.ndarray, np.generic, types.ModuleType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
# A longer list is taken for samples, unless it starts with a generator, dataset or transform.
_MAX_SEARCHED_ITEMS = 256
_IMPORT_SYSTEMS = ("__loader__", "__spec__")
_MAX_PARTS = 200_000
_MAX_DEPTH = 32


class HeldGenerators:
    """The generators that `roots` and the user's modules hold at the moment when this is made.

    A generator's name stands for the place where it was found, which is the same in every worker.
    """

    def __init__(self, roots: Mapping[str, object], modules: list[types.ModuleType]) -> None:
        # For each generator's name: the digest of the state that it had, and the function that
        # seeds it.
        self.digests: dict[str, int] = {}
        self.seeders: dict[str, Callable[[int], object]] = {}
        groups: dict[int, tuple[str, list[Callable[[int], object]]]] = {}
        paths: Counter[str] = Counter()
        for path, part in find_generators(roots, modules):
            paths[path] += 1  # Keys that have no name can make two paths alike.
            place = f"{path} {paths[path]}"
            name = f"{derive_seed(place):x}"  # Names are short, as every request lists them.
            self.digests[name], self.seeders[name] = digest_of_state(part), _seeder(part)
            groups.setdefault(self.digests[name], (place, []))[1].append(self.seeders[name])
        self._groups = list(groups.values())

    def reseed(self, seed: int) -> None:
        """Seeds all from `seed` alone. Generators with equal states stay in step, as pairs must."""
        for place, seeders in self._groups:
            own_seed = derive_seed(seed, place)
            for seed_one in seeders:
                seed_one(own_seed)


def find_generators(
    roots: Mapping[str, object],
    modules: list[types.ModuleType],
    not_inside: tuple[type, ...] = (),
) -> Parts:
    """Yields each generator with its path, apart from the global ones."""
    namespaces = {
        module.__name__: {n: v for n, v in vars(module).items() if n not in _IMPORT_SYSTEMS}
        for module in modules
    }

    def parts_of(obj: object) -> Parts:
        return iter(()) if issubclass(type(obj), not_inside) else _parts_of(obj)

    found = walk((roots, namespaces), "", parts_of, _MAX_DEPTH, _MAX_PARTS)
    return ((path, part) for path, part in found if _is_held_generator(part))


def _is_held_generator(part: object) -> bool:
    return (
        issubclass(type(part), GENERATORS)
        and not is_a(part, random.SystemRandom)
        and not any(part is known for known in GLOBAL_GENERATORS.values())
    )


def _parts_of(obj: Any) -> Parts:
    if issubclass(type(obj), GENERATORS) or _is_a_librarys_class(obj):
        return
    parts = list(data_parts(obj, _MAX_SEARCHED_ITEMS))
    if len(parts) >= _MAX_SEARCHED_ITEMS and (
        _starts_a_pipeline(parts[0][1]) or _is_namespace(obj)
    ):
        parts = list(data_parts(obj, _MAX_PARTS))
    # Globals of code that a node imports are reached through the user's modules, or not at all.
    is_imported = is_a(obj, types.FunctionType) and module_of(obj) not in (None, *SCRIPT_NAMES)
    for suffix, part in (*parts, *code_parts(obj, with_globals=not is_imported)):
        if not issubclass(type(part), _LEAVES) and suffix != "['__builtins__']":
            yield suffix, part


def _starts_a_pipeline(first: object) -> bool:
    return callable(first) or issubclass(type(first), (Dataset, *GENERATORS))


def _is_namespace(obj: Any) -> bool:
    return type(obj) is dict and "__name__" in obj


def _is_a_librarys_class(obj: Any) -> bool:
    module = vars(obj).get("__module__", "builtins") if is_a(obj, type) else None
    return is_a(module, str) and is_in_base_package(str(module))


def digest_of_state(generator: Any) -> int:
    """Returns a digest that is equal for two generators that would draw alike."""
    state = state_of(generator)
    if not isinstance(state, dict):
        return derive_seed(state.tobytes().hex() if isinstance(state, np.ndarray) else repr(state))
    numbers = (np.asarray(value).tolist() for value in state["state"].values())
    return derive_seed(repr((state["bit_generator"], *numbers)))


def _bits_of(generator: Any) -> Any:
    return generator.bit_generator if is_a(generator, np.random.Generator) else generator


def _seeder(generator: Any) -> Callable[[int], object]:
    if is_a(generator, random.Random):
        return partial(random.Random.seed, generator)
    if is_a(generator, torch.Generator):
        return partial(torch.Generator.manual_seed, generator)
    if not is_a(generator, np.random.RandomState):
        bits = _bits_of(generator)
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    kind = generator.get_state(legacy=False)["bit_generator"]
    if kind == "MT19937":
        return lambda seed: generator.seed(divmod(seed, 1 << 32))
    make_bits = getattr(np.random, kind)
    return lambda seed: generator.set_state(make_bits(seed).state | {"has_gauss": 0, "gauss": 0.0})
