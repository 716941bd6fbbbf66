"""What the scheduler keeps track of, and the actions that it asks for.

The caller's thread makes TaskQueues, Tasks and DedicatedWorkers and hands them to the I/O thread,
which owns them from then on. The caller reads only what it gave them, and `Task.outcome`.
"""

import enum
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpcloader.net.messages import Failure, StreamReport, Timing
from rpcloader.payload.buffers.tensors import Storage
from rpcloader.trainer.scheduling.health import Health

_numbers = itertools.count(1)


def next_number() -> int:
    return next(_numbers)


class Loss(NamedTuple):
    """Why a task has no result."""

    node: str
    reason: str
    # How many workers died of it. 0: its node or process was lost for another reason.
    crashes: int = 0


@dataclass(slots=True)
class ReceivedResult:
    """A result as it came from a node, not yet unpickled. The caller owns it once it is set."""

    node: str
    executable: str
    workers: int
    timing: Timing
    stream_report: StreamReport | None
    failure: Failure | None = None
    head: bytes | bytearray = b""
    buffers: list[Storage] = field(default_factory=list)
    wire_bytes: int = 0
    decoded_bytes: int = 0
    # For how long its bytes kept the link busy, and that link's round trip, which is no part of it.
    transfer_s: float = 0.0
    round_trip_s: float = 0.0
    # How often its task was sent again: after a fault, and beside an attempt that was late.
    retries: int = 0
    duplicates: int = 0


@dataclass
class Turnaround:
    """From sending an attempt to having its result, apart from waits for our own budget."""

    # A running mean, and its deviation.
    mean_s: float | None = None
    spread_s: float = 0.0


@dataclass(eq=False)
class ReplicaSet:
    """The replicas that serve one deployment, and how quick they have been."""

    number: int = field(default_factory=next_number)
    # Attempts in flight per worker. None lets the scheduler choose.
    prefetch_factor: int | None = None
    serving: dict["ReplicaLoad", None] = field(default_factory=dict)
    # Those with a worker that has nothing to do, and those that can take an attempt at all.
    idle: "OrderedDict[ReplicaLoad, None]" = field(default_factory=OrderedDict)
    with_capacity: "OrderedDict[ReplicaLoad, None]" = field(default_factory=OrderedDict)
    # Sums over `serving`.
    workers: int = 0
    depth: int = 0
    per_round_trip: int = 0
    # How far a queue's window has grown, to keep fast nodes busy behind a slow one.
    extra_window: int = 0
    turnaround: Turnaround = field(default_factory=Turnaround)
    # Those in `serving` that are resting, and when the first of them may be tried again.
    resting: dict["ReplicaLoad", None] = field(default_factory=dict)
    next_trial_at: float = math.inf
    # How many more replicas are being built or probed.
    arriving: int = 0
    # The nodes that have lately stopped serving, and since when if that is noted yet.
    missing: dict[str, float | None] = field(default_factory=dict)
    # The topic under which the user is warned, once, of nodes that are rested.
    topic: str = ""


@dataclass(eq=False)
class ReplicaLoad:
    """The work on one replica. A replica that is built again gets a new one."""

    replica_set: ReplicaSet
    node: Hashable
    workers: int
    health: Health = field(default_factory=Health)
    lost: Loss | None = None
    # The most attempts that it may be computing, those in the node's queue included.
    depth: int = 0
    # A running mean of a worker's time for one attempt.
    task_s: float | None = None
    # The same of the link's time for one result, and how many attempts that link can keep up with.
    transfer_s: float = 0.0
    link_depth: float = math.inf
    # Its link's round trip, and how many results it can deliver in that time.
    round_trip_s: float = 0.0
    per_round_trip: int = 0
    turnaround: Turnaround = field(default_factory=Turnaround)
    # Transfers that were made again elsewhere, and still block this one's link.
    overtaken_transfers: int = 0
    computing: int = 0
    transferring: int = 0
    dedicated_workers: int = 0
    has_served: bool = False


@dataclass(eq=False)
class DedicatedWorker:
    """A worker with state of its own, such as a stream's. Its tasks run there in order, or fail."""

    # The name of the node that it must run on. None: the least loaded.
    node: str | None = None
    # The names of nodes to use only if there is no other.
    avoid: frozenset[str] = frozenset()
    # It answers one question of ours, which must leave no trace in the user's program.
    is_disposable: bool = False
    number: int = field(default_factory=next_number)
    replica: ReplicaLoad | None = None
    lost: Loss | None = None
    is_closed: bool = False


@dataclass(eq=False)
class TaskQueue:
    """Tasks with one consumer, such as an epoch's batches. The lowest position is due next."""

    replica_set: ReplicaSet
    deliver: Callable[["Task"], None]
    ordered: bool = True
    # Whether a task may run again: after a fault, and beside an attempt that is late.
    retry: bool = True
    hedge: bool = False
    # Whether an exception from the user's code may be the node's fault, and is tried elsewhere.
    retry_errors: bool = False
    # Where its tensors land, if in pinned memory. The scheduler doesn't call it.
    allocator: Any = None
    # With an allocator: how many results may be here or on their way, and how many are.
    pull_ahead: int = 3
    pulled: int = 0
    widened_for: int = -1
    # Heaps of (position, number, item). Entries that no longer apply are skipped, not removed.
    untaken: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unsent: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unpulled: list[tuple[int, int, "Attempt"]] = field(default_factory=list)
    unsent_dedicated: deque["Task"] = field(default_factory=deque)
    # Tasks that have failed on every replica so far, and wait for one that is arriving or missing.
    parked: list["Task"] = field(default_factory=list)
    parked_among: tuple[int, int] = (0, 0)
    # Tasks sent at least once and not yet taken.
    active: int = 0


class FailedAttempt(NamedTuple):
    """One that raised or crashed, which may be the fault of its task or of its node."""

    replica: ReplicaLoad
    outcome: ReceivedResult | Loss
    sent_at: float
    ended_at: float
    was_due: bool


@dataclass(eq=False, slots=True)
class Task:
    """A request whose result is wanted once, however many attempts that takes."""

    queue: TaskQueue
    position: int
    request: Any
    worker: DedicatedWorker | None = None
    # False lets it run although all of the node's workers are busy.
    needs_slot: bool = True
    # Asked before it is first sent. False cancels it.
    may_start: Callable[[], bool] | None = None
    number: int = field(default_factory=next_number)
    attempts: list["Attempt"] = field(default_factory=list)
    # It has been sent; it has an outcome or needs none; the consumer is finished with it.
    started: bool = False
    done: bool = False
    taken: bool = False
    failures: tuple[FailedAttempt, ...] = ()
    # It has failed on every node, and gets one more round of them once it is due.
    is_deferred: bool = False
    is_in_last_round: bool = False
    # It has waited for a node that was arriving or missing.
    was_parked: bool = False
    retries: int = 0
    duplicates: int = 0
    held_bytes: int = 0
    was_pulled: bool = False
    # For the consumer: a ReceivedResult, a Loss or an exception. The I/O thread sets it once, and
    # clears it when the task is taken.
    outcome: Any = None


class AttemptStage(enum.Enum):
    COMPUTING = enum.auto()
    READY = enum.auto()
    TRANSFERRING = enum.auto()


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at a task, on one replica."""

    task: Task
    replica: ReplicaLoad
    sent_at: float
    # The consumer is waiting for it, so it may exceed the node's memory budget.
    urgent: bool
    number: int = field(default_factory=next_number)
    stage: AttemptStage = AttemptStage.COMPUTING
    may_inline: bool = False
    # Its result is no longer wanted, but its node has yet to answer.
    dropped: bool = False
    # Another attempt was started because this one was late.
    is_late: bool = False
    # When it last changed its stage.
    moved_at: float = 0.0
    size: int = 0
    held_bytes: int = 0
    # The node's report, kept for the I/O thread until the result is pulled.
    report: Any = None


class Verb(enum.Enum):
    SEND = enum.auto()
    PRIORITIZE = enum.auto()
    PULL = enum.auto()
    RELEASE = enum.auto()


class AttemptOrder(NamedTuple):
    """Something to tell an attempt's node."""

    verb: Verb
    attempt: Attempt


class GiveUp(NamedTuple):
    """Something to tell a task's consumer."""

    task: Task
    outcome: ReceivedResult | Loss


class Rested(NamedTuple):
    """Something to tell the user."""

    replica: ReplicaLoad
    reason: str


Action = AttemptOrder | GiveUp | Rested
