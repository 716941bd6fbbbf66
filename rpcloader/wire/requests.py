"""What a trainer asks of the processes that run its code. These travel as pickles.

Steps turn a clean process into a template, one after another. Requests go to its workers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rpcloader.wire.variables import Variable

# Steps


class Source(NamedTuple):
    path: str
    text: str
    # The folders of a package, or None for a plain module.
    search_path: list[str] | None


class Surroundings(NamedTuple):
    """What a forked worker would inherit, as far as it means the same on another machine."""

    # None: unset.
    environ: dict[str, str | None]
    folder: str | None
    argv: tuple[str, ...]
    default_dtype: torch.dtype
    # The rank and the world size, if torch.distributed is set up.
    group: tuple[int, int] | None


class Environment(NamedTuple):
    modules: dict[str, Source]
    surroundings: Surroundings
    variables: list[Variable]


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


class Shelve(NamedTuple):
    """Puts the dataset made so far aside, for a later step that mentions its handle."""

    key: str


class Serve(NamedTuple):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    batch_size: int | None
    drop_last: bool


# The datasets that Shelve has put aside in this process.
shelf: dict[str, Any] = {}


def from_shelf(key: str) -> Any:
    return shelf[key]


def unchanged(sample: Any) -> Any:
    return sample


# Requests


class Batch(NamedTuple):
    seed: int
    indices: Any


class GetItem(NamedTuple):
    seed: int
    key: Any


class GetItems(NamedTuple):
    seed: int
    keys: list[Any]


class Length(NamedTuple):
    """Answered with the dataset's length, or None."""


class GetAttribute(NamedTuple):
    """Answered with (is it a method, its value if not)."""

    name: str


class CallMethod(NamedTuple):
    """Answered with (its result, the attributes that it changed). Also a step."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Computed tensors would otherwise arrive as leaves, whose backward() trains nothing.
    detach_result: bool = False


class Probe(NamedTuple):
    """Answered with a Fingerprint."""

    keys: list[Any]
    # Probe evenly over the dataset's length instead, if it has one.
    spread: bool
    # Load a sample first, so that a generator which the dataset holds itself moves on.
    warm_up: bool


class Seek(NamedTuple):
    """How to get back into a stream, and how to tell that it worked."""

    state: bytes | None = None
    skip: int = 0
    chain_before: int = 0
    chain_after: int = 0
    first_digest: int | None = None
    next_digest: int | None = None


class Pass(NamedTuple):
    """One stream's pass over an iterable dataset."""

    stream: int
    # 0 means one stream, for which get_worker_info() is None.
    streams: int
    base_seed: int
    # Replaces the generators' state, which otherwise runs on from the last pass.
    reseed: int | None
    shared_seed: int
    # Whether this pass's leftovers matter to the next one, and those of the last one.
    continued: bool
    carry: bytes | None
    # How far an abandoned pass in this process was asked to read ahead.
    earlier_reads: int
    # How many of its batches have been delivered, and how to get past them.
    position: int
    seek: Seek


class Read(NamedTuple):
    begin: Pass | None
