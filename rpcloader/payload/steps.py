"""Build steps, which turn a clean process into a template one after another.

requests.CallMethod serves as a step too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rpcloader.payload.variable_paths import Variable


class Source(NamedTuple):
    path: str
    text: str
    # The folders of a package, or None for a plain module.
    search_path: list[str] | None


class ProcessSettings(NamedTuple):
    """What a forked worker would inherit, as far as it means the same on another machine."""

    # None: unset.
    environ: dict[str, str | None]
    folder: str | None
    argv: tuple[str, ...]
    default_dtype: torch.dtype
    # The rank and the world size, if torch.distributed is set up.
    group: tuple[int, int] | None
    # Environment variables that apply only where the node has none of that name.
    environ_defaults: tuple[tuple[str, str], ...] = ()


class Environment(NamedTuple):
    modules: dict[str, Source]
    settings: ProcessSettings
    variables: list[Variable]


class Rank(NamedTuple):
    """Makes a fork of another rank's template this rank's."""

    variables: dict[str, str | None]
    group: tuple[int, int] | None


class Import(NamedTuple):
    """Imports what a later step will need, so that each version of that step finds it done."""

    modules: tuple[str, ...]


class Setup(NamedTuple):
    """Calls a pool's `setup`, unless one with this digest has been called already."""

    fn: Callable[[], object]
    digest: int


class SeedConstructor(NamedTuple):
    """The trainer's global generators, for the Construct step that comes next to draw from."""

    # Seeds CUDA's generators, whose states are not sent.
    initial_seed: int
    states: dict[str, Any]


class Construct(NamedTuple):
    dataset: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Assign(NamedTuple):
    name: str
    value: Any


class Delete(NamedTuple):
    name: str


class Apply(NamedTuple):
    fn: Callable[[Any], object]
    seed: int


class StoreDataset(NamedTuple):
    """Puts the dataset made so far aside, for a later step that mentions its handle."""

    key: str


class Serve(NamedTuple):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    seeds_samples: bool = False
    # The loader's own. 0 leaves the workers' ids to each node.
    num_workers: int = 0


# The datasets that StoreDataset has put aside in this process.
stored_datasets: dict[str, Any] = {}


def stored_dataset(key: str) -> Any:
    return stored_datasets[key]
