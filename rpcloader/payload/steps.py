"""Build steps, which turn a clean process into a template one after another.

requests.CallMethod serves as a step too.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rpcloader.payload.variables import SentVariable
from rpcloader.stored_names import serve_former_names, stable_name
from rpcloader.torch_compat.ranks import OWN_RANK_VARIABLES

# Ranks may share a build although these variables differ, provided that building doesn't read them.
PER_RANK_VARIABLES = (*OWN_RANK_VARIABLES, "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID")


@stable_name
class Source(NamedTuple):
    path: str
    text: str
    # The folders of a package, or None for a plain module.
    search_path: list[str] | None
    # The trainer imported other code than `text`, so a node must refuse to import this.
    was_edited: bool = False


@stable_name
class TimeZone(NamedTuple):
    offsets: tuple[int, ...]
    # Values of $TZ for a node to try, if the trainer's own doesn't give those offsets there.
    other_names: tuple[str, ...]


def utc_offsets() -> tuple[int, ...]:
    """Returns this process's offsets from UTC in January and in July 2025."""
    return tuple(time.localtime(moment).tm_gmtoff for moment in (1_737_000_000, 1_752_600_000))


@stable_name
class ProcessSettings(NamedTuple):
    """What a forked worker would inherit, as far as it means the same on another machine."""

    # A value of None means that the variable is unset.
    environ: dict[str, str | None]
    folder: str | None
    argv: tuple[str, ...]
    default_dtype: torch.dtype
    # The rank and the world size, if torch.distributed is set up.
    group: tuple[int, int] | None
    # Only pickles of format version 2 and earlier have these variables, which `environ` overrides.
    environ_defaults: tuple[tuple[str, str], ...] = ()
    # None leaves the node its own time zone.
    time_zone: TimeZone | None = None
    # Each category's name, such as LC_COLLATE, and its locale.
    locale: tuple[tuple[str, str], ...] = ()


class Environment(NamedTuple):
    modules: dict[str, Source]
    settings: ProcessSettings
    variables: list[SentVariable]


class Rank(NamedTuple):
    """Gives this rank's identity to a fork of another rank's template."""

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

    # This seeds CUDA's generators, whose states are not sent.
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


class SetAside(NamedTuple):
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
    # The loader's `num_workers`. With 0, each node numbers its workers itself.
    num_workers: int = 0
    # Whether the loader moves its batches to a GPU, which can then expand coded images itself.
    for_gpu: bool = False


serve_former_names(globals())
