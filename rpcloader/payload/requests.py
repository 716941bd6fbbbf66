"""What a trainer asks of a worker. These travel as pickles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpcloader.net.messages import InlinePayload
from rpcloader.stored_names import pickled_under, stable_name


@pickled_under("rpcloader.wire.requests")
def unchanged(sample: Any) -> Any:
    return sample


class WorkerSeeds(NamedTuple):
    """What a worker needs for a batch besides its indices. Each request carries it as a pickle."""

    base_seed: int
    # A batch seeds each generator from its own seed and the generator's key, which stands for the
    # state that the generator has in torch's worker 0. A generator without a key follows
    # `base_seed`. None means a run that began under state format 2, which seeds from the batch's
    # seed alone.
    keys: dict[str, int] | None
    # The values in shared memory that the trainer has changed. See shared_memory.py.
    shared: bytes = b""


class Batch(NamedTuple):
    seed: int
    indices: Any
    # With seeding="sample": each sample's place in the epoch's order over all ranks. `seed` is then
    # the same for the whole epoch.
    places: Sequence[int] | None = None
    # The pickled WorkerSeeds. A batch that belongs to no epoch, such as a profile's, has none.
    seeds: bytes = b""


class TrySample(NamedTuple):
    """Loads one sample of a batch that has failed, to see whether that was the cause."""

    batch: Batch


class BeginEpoch(NamedTuple):
    """Has a worker run `worker_init_fn` now, and not just before its first batch."""

    seeds: bytes


class FindGenerators(NamedTuple):
    """Asks a new worker, which starts as torch's worker 0, for a list of GeneratorState."""

    base_seed: int


class GetItem(NamedTuple):
    seed: int
    key: Any


class GetItems(NamedTuple):
    seed: int
    keys: list[Any]


class Length(NamedTuple):
    """Asks for the dataset's length."""


class GetAttribute(NamedTuple):
    """Asks whether an attribute is a method, and for its value if it is not."""

    name: str


class CallMethod(NamedTuple):
    """Asks for a method's result and the attributes that it has changed. It is also a step."""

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
    """Asks for a Fingerprint of a few samples."""

    # The samples' indices, by the names that messages give them.
    keys: dict[str, Any]
    # Whether the worker takes another id and loads another sample first, to see if that matters.
    warm_up: bool = False
    # Slow samples are compared in smaller numbers, so that they don't hold up the start.
    budget_s: float = 0.5
    # If given, the answer also describes the packages, these files, and the files that loading
    # opens.
    explain: tuple[str, ...] | None = None


class Seek(NamedTuple):
    """How to get back into a stream, and how to tell that it worked."""

    state: bytes | None = None
    skip: int = 0
    chain_before: int = 0
    chain_after: int = 0
    first_digest: int | None = None
    next_digest: int | None = None
    # How many of the skipped batches come before those that the checksums cover.
    unchecked: int = 0


@stable_name
class AbandonedPass(NamedTuple):
    """A pass that the training loop left early. The next one starts from where it has read to."""

    number: int
    reseed: int | None
    shared_seed: int
    # How many batches the pass was asked for, including those that were prefetched.
    reads: int
    # For a map-style dataset: the requests for those batches.
    batches: tuple[InlinePayload, ...] = ()
    # A shortcut for a new process: the dataset's own state, and how many reads lie before that.
    state: bytes | None = None
    reads_before_state: int = 0
    # From which of its reads on each set of shared values was in force.
    shared_changes: tuple[tuple[int, bytes], ...] = ()


class StreamPass(NamedTuple):
    """What one of torch's workers would read in one epoch."""

    stream: int
    # The number of streams. 0 means one stream, for which get_worker_info() is None.
    streams: int
    base_seed: int
    shared_seed: int = 0
    # The number of the loader's epoch.
    number: int = 0
    # A seed that replaces the generators' states, which otherwise run on from the last pass.
    reseed: int | None = None
    # Whether what this pass leaves in its process matters to the next one.
    continued: bool = False
    # What earlier passes have left in the process, and the passes that came after that was
    # recorded.
    persistent_state: bytes | None = None
    abandoned: tuple[AbandonedPass, ...] = ()
    # Whether a new process must refuse to go on if `persistent_state` is known to be incomplete.
    must_be_exact: bool = False
    # How many of the pass's batches have been delivered, and how to get past them.
    position: int = 0
    seek: Seek = Seek()
    # For a map-style dataset: the requests for the batches that `seek` skips.
    skipped_batches: tuple[InlinePayload, ...] = ()
    # From which of its reads on each set of shared values was in force.
    shared_changes: tuple[tuple[int, bytes], ...] = ()


class Read(NamedTuple):
    begin: StreamPass | None
    # For a map-style dataset: the request for the batch. None ends the pass.
    batch: InlinePayload | None = None
    # The values in shared memory that the trainer has changed.
    shared: bytes = b""


class FinishPasses(NamedTuple):
    """Asks a stream's worker for what its abandoned passes leave, before it is replaced."""

    abandoned: tuple[AbandonedPass, ...]


class Profiled(NamedTuple):
    """Asks for the answer to `request`, with a Trace in its timing."""

    request: Batch | Read
