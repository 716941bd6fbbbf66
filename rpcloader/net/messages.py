"""Control messages. A frame is a MessagePack list of them, checked against these types.

Nothing here is a pickle, though fields named `head` carry one for a process that runs user code.
docs/protocol.md shows how the messages fit together.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from rpcloader.stored_names import stable_name

MAX_FRAME_BYTES = 64 << 20
# libzmq accepts frames of this size even from peers that have yet to prove the key, so a node's
# limit is small.
MAX_NODE_FRAME_BYTES = 1 << 20
# A result or request up to this size travels inside its control message.
INLINE_BYTES = 64 << 10

Size = Annotated[int, msgspec.Meta(ge=0)]
# Decoding a frame can raise these. Text fields can hold bad UTF-8, and JSON can nest without end.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class ProtocolError(Exception):
    """The peer sent something that no rpcloader of this protocol version sends."""


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Message(Record, tag=True):
    pass


@stable_name
class InlinePayload(Record, tag=True):
    """A pickle, and the bytes of the tensors that it refers to."""

    head: bytes
    buffers: list[bytearray]


class Part(Record):
    """One tensor of a result that waits on the node: its size on the wire, and its palette."""

    size: Size
    palette: tuple[Size, ...] | None = None
    # Whether these are a NumPy array's bytes, which must never land in pinned memory.
    is_array: bool = False


class HeldResult(Record, tag=True):
    """A result that waits on the node. `head` is None if it, too, has to be pulled."""

    head: bytes | None
    head_size: Size
    parts: list[Part]


class Failure(Record, tag=True):
    summary: str
    traceback: str
    pickled: bytes
    missing_module: str = ""
    # An OSError may be a passing fault of the storage, so the request gets a second try.
    is_os_error: bool = False
    # The index of the sample that raised the error, as text, if a sample did.
    index: str = ""


Stage = Literal["reading", "transform", "collating", "coding", "transfer", "other"]


class PartCost(Record):
    """The time spent in one part of a pipeline, not counting the parts that it calls."""

    stage: Stage
    name: str
    calls: Size = 0
    running_s: float = 0.0
    waiting_s: float = 0.0


Cost = PartCost  # Profiles that users have pickled refer to the class by this name.


class Span(Record):
    """One call of a part of a pipeline."""

    stage: Stage
    name: str
    started_at: float
    ended_at: float


class Trace(Record):
    """A worker's account of a request that was profiled. Its times are by the node's clock."""

    pid: int
    started_at: float = 0.0
    ended_at: float = 0.0
    costs: list[PartCost] = []
    spans: list[Span] = []


class Timing(Record):
    """How a worker spent its time on one attempt."""

    samples: Size = 0
    fetch_s: float = 0.0
    collate_s: float = 0.0
    pack_s: float = 0.0
    # How much of those three times was spent neither on a CPU nor waiting for one.
    blocked_s: float = 0.0
    # For a Call, the time in the function, without unpickling its arguments or pickling its result.
    call_s: float = 0.0
    # How long other trainers held the node's workers while this one waited, since its last result.
    rivals_s: float = 0.0
    # Calls of `cached` functions that the node's cache answered, and those that it could not.
    cache_hits: Size = 0
    cache_misses: Size = 0
    # The bytes that the node's cache held afterwards, if the attempt used the cache at all.
    cache_bytes: Size = 0
    # Images and clips that the node's cache had decoded already, and those that it had not.
    decode_hits: Size = 0
    decode_misses: Size = 0
    trace: Trace | None = None

    def add_work(self, helper: "Timing") -> None:
        """Adds the work that another worker did towards the same batch."""
        self.fetch_s += helper.total_s
        self.blocked_s += helper.blocked_s
        self.cache_hits += helper.cache_hits
        self.cache_misses += helper.cache_misses

    @property
    def total_s(self) -> float:
        return self.fetch_s + self.collate_s + self.pack_s


class StreamReport(Record):
    """Where a stream stands after a read."""

    digest: int = 0
    ended: bool = False
    diverged: bool = False
    # The text of an exception that made the stream diverge, which may be this node's fault.
    raised: str = ""
    state: bytes | None = None
    persistent_at_start: bytes | None = None
    persistent_at_end: bytes | None = None
    # The dataset's attributes that are in the persistent state.
    persistent_names: tuple[str, ...] = ()


@stable_name
class GeneratorState(Record):
    """A random generator, as torch's worker 0 would have it before its first batch."""

    # The name stands for the place where the generator was found, which is alike in every worker.
    name: str
    digest: int
    # What gave the generator its state: the dataset as it came, a later change to a RemoteDataset,
    # or `worker_init_fn`.
    origin: Literal["dataset", "change", "worker_init_fn"]


@stable_name
class Description(Record):
    """What a template knows about its dataset without loading a sample."""

    length: int | None = None
    iterable: bool = False
    has_getitems: bool = False
    type_name: str = ""
    libraries: dict[str, str] = {}
    # Two hashes for each list that a constructor left in the dataset. The first ignores the order
    # of the items, and the second depends on it.
    orders: dict[str, tuple[int, int]] = {}
    # The names of the threads that the build left running. Forked workers don't have these threads.
    threads: tuple[str, ...] = ()
    # Whether the last build step was an assignment that ran none of the dataset's code.
    assigned_plainly: bool = False
    # Whether samples are loaded one by one, and whether several workers may share a batch.
    loads_singly: bool = False
    divides_batches: bool = False
    # If the last step was a constructor, a pickle of the states of the global generators it used.
    states_after_constructor: bytes = b""
    # Whether any constructor drew other numbers than it would have from generators seeded with 0.
    follows_trainers_seed: bool = False
    # The generators of a map-style dataset's loader, or None if `worker_init_fn` must run first.
    generators: list[GeneratorState] | None = None


class Excerpt(Record):
    """Some of an array's values, as little-endian doubles. See payload/comparison/closeness.py."""

    kind: Literal["floats", "image", "mask"]
    values: bytes
    epsilon: float


class SampleField(Record):
    """One value in a probed sample."""

    path: str
    # The value as messages show it. It is shortened, unless it is a file's path.
    shown: str
    # `label` is a digest of what must be exactly equal on all machines, such as labels, text and
    # shapes. `contents` is a digest of the whole value.
    label: int
    contents: int
    is_file_path: bool = False
    # Some of the numbers that another machine may round differently.
    excerpt: Excerpt | None = None


class Fingerprint(Record):
    """A few samples of a dataset, in a form that can be compared with another process's."""

    length: int | None
    # The keys are the indices, as text. A sample that raised has the text of its exception.
    samples: dict[str, list[SampleField] | str]
    # What the user's own `collate_fn`, if there is one, made of each sample.
    collated: dict[str, list[SampleField] | str] = {}
    # These are filled in only if the probe asks for an explanation. Each file has a digest, or None
    # if it is missing, and each package has its version.
    files: dict[str, int | None] = {}
    packages: dict[str, str] = {}

    def has_loaded(self, name: str) -> bool:
        return isinstance(self.samples.get(name), list)

    @property
    def has_loaded_any(self) -> bool:
        return any(map(self.has_loaded, self.samples))


# Both directions


class Chunk(Message):
    data: bytes


class Ack(Message):
    pass


class Goodbye(Message):
    reason: str = ""


# Trainer to node


class Configure(Message):
    """Ends the handshake by saying whether tensor bytes use the data connection."""

    data_connection: bool


class Compress(Message):
    on: bool


class Put(Message):
    """Announces an upload, which one later OpenReplica, AddSteps or SubmitAttempt names."""

    upload: int
    head_size: Size
    sizes: list[Size]


# "uncoded" is for a pool with compression off: the fast paths run, but images are sent as floats.
FastPaths = Literal["off", "uncoded", "on"]


class OpenReplica(Message):
    """Makes a replica by forking the template of `parent` and applying `steps`.

    If `parent` is 0, the fork server is forked.
    """

    replica: int
    parent: int
    steps: list[InlinePayload | int]
    # The most workers to use. 0 leaves it to the node.
    max_workers: Size
    # Whether to start all workers at once, as for a loader, and not one by one on demand.
    eager: bool
    # Whether the replica has no template, so that every worker applies the steps itself.
    isolated: bool
    # This seeds the replica's workers until a request gives them other seeds.
    seed: int
    # Whether more steps follow. The trainer answers each NeedSteps with an AddSteps.
    has_more: bool = False
    # The ranks of one job have equal keys if they build the same dataset. A node may then fork one
    # rank's template for another, and apply `rank_step` in place of all steps. With an empty key,
    # the build is not shared.
    build_key: str = ""
    rank_step: InlinePayload | None = None
    # The levels of the trainer's loggers, or None if the trainer wants no prints and logs sent.
    log_levels: dict[str, int] | None = None
    fast_paths: FastPaths = "off"


class AddSteps(Message):
    replica: int
    steps: list[InlinePayload | int]
    has_more: bool


class CloseReplica(Message):
    replica: int


class SubmitAttempt(Message):
    """The node answers with exactly one of Ready, Crashed and Returned, even after a Release."""

    attempt: int
    replica: int
    # Attempts with the same number run in order, in a process of their own. 0 means any worker.
    dedicated_worker: int
    request: InlinePayload | int
    may_inline: bool
    urgent: bool
    needs_slot: bool


class Prioritize(Message):
    """The trainer can't go on without this attempt, so it may exceed the node's memory budget."""

    attempt: int


class Pull(Message):
    attempt: int


class Release(Message):
    """The trainer has the result, or no longer wants it."""

    attempt: int


class CloseDedicatedWorker(Message):
    replica: int
    dedicated_worker: int


class RenewWorkers(Message):
    """Replaces the replica's shared workers that have done any work. The answer is WorkersEnded."""

    replica: int
    number: int


class AskStack(Message):
    """Asks for the stack of the replica's process that has been busy longest. Stack answers it."""

    replica: int


class AskStatus(Message):
    pass


class Echo(Message):
    """Asks for `size` bytes over the route that tensors take, to measure it or to keep it open."""

    size: Size


# Node to trainer


class Opened(Message):
    replica: int
    workers: Annotated[int, msgspec.Meta(ge=1)]
    description: Description | None


class Resized(Message):
    """The replica now has this many workers."""

    replica: int
    workers: Annotated[int, msgspec.Meta(ge=1)]


class WorkersEnded(Message):
    """The workers that were renewed or closed so far hold no file or lock any more."""

    # The number of the RenewWorkers that this answers.
    number: int


class NeedSteps(Message):
    """The replica has applied the steps that it has been sent so far."""

    replica: int


class OpenFailed(Message):
    replica: int
    failure: Failure


class ReplicaLost(Message):
    replica: int
    reason: str
    # Whether the replica was lost before it could run any attempt.
    while_building: bool


class Ready(Message):
    attempt: int
    result: InlinePayload | HeldResult | Failure
    timing: Timing
    stream_report: StreamReport | None = None


class Crashed(Message):
    attempt: int
    reason: str
    # False if the process was lost for a reason that can't have been this attempt.
    suspect: bool


class Returned(Message):
    """The attempt did not run, or ran after it had been released."""

    attempt: int


class Warned(Message):
    category_module: str
    category_name: str
    text: str
    filename: str
    line: int
    module: str | None


class Printed(Message):
    """A line from the user's code."""

    is_stderr: bool
    text: str


class Logged(Message):
    """A log record from the user's code, with its arguments and its exception in `text`."""

    logger: str
    level: int
    text: str
    filename: str
    line: int
    function: str
    # The attributes that `extra=` gave the record.
    extra: dict[str, str | bool | int | float | None] = {}
    # For a record of loguru's: the name of its level.
    loguru_level: str = ""


# Stands for loguru among the names of the trainer's loggers and their levels.
LOGURU = "<loguru>"


class Dropped(Message):
    """How many lines and records were cut from a flood."""

    count: Size


Output = Printed | Logged | Dropped


class Stack(Message):
    replica: int
    # A description of the process, and its stack from faulthandler, which is empty if none came.
    process: str
    dump: str


class Draining(Message):
    pass


class TrainerStatus(Record):
    name: str
    replicas: int
    running: int
    samples: int


class CacheStatus(Record):
    """The counters and the size of a node's cache."""

    hits: int = 0
    misses: int = 0
    entries: int = 0
    memory_bytes: int = 0
    max_memory_bytes: int = 0
    disk_bytes: int = 0


class Status(Message):
    """Counters run from the launcher's start; rates cover its last few seconds."""

    hostname: str
    libraries: dict[str, str]
    uptime_s: float
    draining: bool
    workers: int
    busy_workers: int
    processes: int
    load_average: float
    memory_used_bytes: int
    memory_limit_bytes: int
    buffer_bytes: int
    max_buffer_bytes: int
    batches: int
    samples: int
    sent_bytes: int
    crashes: int
    busy_s: float
    samples_per_s: float
    bytes_per_s: float
    trainers: list[TrainerStatus]
    cache: CacheStatus = msgspec.field(default_factory=CacheStatus)


ToNode = (
    Chunk
    | Ack
    | Goodbye
    | Configure
    | Compress
    | Put
    | OpenReplica
    | AddSteps
    | CloseReplica
    | SubmitAttempt
    | Prioritize
    | Pull
    | Release
    | CloseDedicatedWorker
    | RenewWorkers
    | AskStack
    | AskStatus
    | Echo
)
ToTrainer = (
    Chunk
    | Ack
    | Goodbye
    | Opened
    | Resized
    | WorkersEnded
    | NeedSteps
    | OpenFailed
    | ReplicaLost
    | Ready
    | Crashed
    | Returned
    | Warned
    | Output
    | Stack
    | Draining
    | Status
)

_encode = msgspec.msgpack.Encoder().encode
_to_node = msgspec.msgpack.Decoder(list[ToNode])
_to_trainer = msgspec.msgpack.Decoder(list[ToTrainer])


def encode_frames(
    messages: Sequence[Message], limit_bytes: int = MAX_FRAME_BYTES // 16
) -> list[bytes]:
    """Encodes the messages in frames that each stay within `limit_bytes`, if their messages do."""
    frame = _encode(messages)
    if len(frame) <= limit_bytes or len(messages) == 1:
        return [frame]
    half = len(messages) // 2
    return encode_frames(messages[:half], limit_bytes) + encode_frames(messages[half:], limit_bytes)


def decode_for_node(frame: bytes) -> list[ToNode]:
    try:
        return _to_node.decode(frame)
    except MALFORMED as error:
        raise ProtocolError(f"malformed message: {error}") from error


def decode_for_trainer(frame: bytes) -> list[ToTrainer]:
    try:
        return _to_trainer.decode(frame)
    except MALFORMED as error:
        raise ProtocolError(f"malformed message: {error}") from error


def too_large(what: str, size: int, limit: int) -> str:
    return (
        f"{what} of {size:,} bytes is above max_message_bytes ({limit:,}). Make it smaller, or "
        "raise both WorkerPool(max_message_bytes=...) and the launcher's --max-message-bytes. "
        "A launcher's `ulimit -f` caps it too."
    )
