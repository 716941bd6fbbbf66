"""The global generators: torch's on the CPU and on the GPUs, NumPy's and Python's own."""

import hashlib
import random
from typing import Any

import numpy as np
import torch

from rpcloader.stored_names import pickled_under
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.gpu_generators import gpu_generators

GLOBAL_GENERATORS: dict[str, object] = {
    "torch": torch.default_generator,
    "numpy": getattr(np.random.rand, "__self__"),  # noqa: B009
    "random": getattr(random.random, "__self__"),  # noqa: B009
    "cuda": gpu_generators,
}


@pickled_under("rpcloader.wire.randomness")
def global_generator(name: str) -> object:
    return GLOBAL_GENERATORS[name]


def derive_seed(*parts: int | str) -> int:
    """Returns 63 bits that depend on every part, and on nothing else."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_torch(seed: int) -> None:
    """Replaces torch.manual_seed, which visits every accelerator and is 100 times slower."""
    torch.default_generator.manual_seed(seed)
    gpu_generators.seed(seed)


def seed_all(seed: int) -> None:
    seed_each(seed, seed, seed)


def seed_each(for_torch: int, for_numpy: int, for_random: int) -> None:
    seed_torch(for_torch)
    # torch feeds the low 32 bits to the same algorithm. NumPy gets other bits, so the two draw
    # differently.
    np.random.seed((for_numpy >> 31) & 0xFFFFFFFF)
    random.seed(for_random)


def seed_as_worker(base_seed: int, worker_id: int) -> None:
    """Seeds the global generators as torch does in that worker before `worker_init_fn`."""
    random.seed(base_seed + worker_id)
    seed_torch(base_seed + worker_id)
    np.random.seed(torch_internals.numpy_worker_seed(base_seed, worker_id))


def global_states() -> dict[str, Any]:
    """Returns the states as built-in values and tensors, which `weights_only=True` accepts."""
    on_gpus = gpu_generators.save()
    return cpu_states() if on_gpus is None else cpu_states() | {"cuda": on_gpus}


def cpu_states() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "random": random.getstate(),
    }


def set_global_states(states: dict[str, Any]) -> None:
    """Sets the state of each global generator that `states` names."""
    if "torch" in states:
        torch.set_rng_state(states["torch"].cpu())
    if "numpy" in states:
        np.random.set_state(tuple(states["numpy"]))
    if "random" in states:
        version, words, gauss = states["random"]
        random.setstate((version, tuple(words), gauss))
    if "cuda" in states:
        gpu_generators.load(states["cuda"])


def changed_generators(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """Returns the names of the generators whose states differ."""
    return {
        name
        for name, state in before.items()
        if not (torch.equal(state, after[name]) if torch.is_tensor(state) else state == after[name])
    }


def python_number(value: Any) -> Any:
    """Makes a Python number of a NumPy scalar or a 0-d array. Other values pass through."""
    if issubclass(type(value), np.generic | np.ndarray | torch.Tensor) and not value.shape:
        return value.item()
    return value
