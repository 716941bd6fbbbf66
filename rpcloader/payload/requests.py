"""What a trainer asks of a worker. These travel as pickles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpcloader.stored_names import pickled_under


@pickled_under("rpcloader.wire.requests")
def unchanged(sample: Any) -> Any:
    return sample


class Batch(NamedTuple):
    seed: int
    indices: Any
    # With seeding="sample": each sample's place in the epoch's order over all ranks. `seed` is then
    # the epoch's, and a sample's own is derive_seed(seed, place).
    places: Sequence[int] | None = None


class TrySample(NamedTuple):
    """Loads one sample of a batch that has failed, to see whether that was the cause."""

    seed: int
    index: Any


class GetItem(NamedTuple):
    seed: int
    key: Any


class GetItems(NamedTuple):
    seed: int
    keys: list[Any]


class Length(NamedTuple):
    """Answered with the dataset's length."""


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
    # Start the worker with another seed and load other samples first, to see if that matters.
    warm_up: bool


class Seek(NamedTuple):
    """How to get back into a stream, and how to tell that it worked."""

    state: bytes | None = None
    skip: int = 0
    chain_before: int = 0
    chain_after: int = 0
    first_digest: int | None = None
    next_digest: int | None = None


class StreamPass(NamedTuple):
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
    persistent_state: bytes | None
    # How far an abandoned pass in this process was asked to read ahead.
    earlier_reads: int
    # How many of its batches have been delivered, and how to get past them.
    position: int
    seek: Seek


class Read(NamedTuple):
    begin: StreamPass | None


class Profiled(NamedTuple):
    """Answered as `request` is, with a Trace in its timing."""

    request: Batch | Read
