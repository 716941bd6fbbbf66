"""What the scheduler keeps track of, and the actions that it asks for.

The caller's thread makes TaskQueues, Tasks and DedicatedWorkers and hands them to the I/O thread,
which owns them from then on. The caller reads only the fields that it set, and `Task.outcome`.
"""

import enum
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpcloader.net.messages import Failure, Ready, StreamReport, Timing
from rpcloader.payload.buffers.tensors import Storage
from rpcloader.trainer.scheduling.health import ConnectedNode, Health, NodeRecords

_numbers = itertools.count(1)


def next_number() -> int:
    return next(_numbers)


class Loss(NamedTuple):
    """Why a task has no result."""

    node: str
    reason: str
    # How many workers died while running the task. 0 means that the task is not suspected.
    crashes: int = 0


@dataclass(slots=True)
class ReceivedResult:
    """A result as it came from a node, not yet unpickled. The caller owns it once delivered."""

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
    # How long the result's bytes kept the link busy. That time excludes the link's round trip.
    transfer_s: float = 0.0
    round_trip_s: float = 0.0
    # How often the task was sent again: after a fault, and beside an attempt that was late.
    retries: int = 0
    duplicates: int = 0


@dataclass
class Turnaround:
    """The time from sending an attempt to having its result, less waits for the byte budget."""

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
    # The replicas that have an idle worker, and the replicas that can take an attempt at all.
    idle: "OrderedDict[ReplicaLoad, None]" = field(default_factory=OrderedDict)
    with_capacity: "OrderedDict[ReplicaLoad, None]" = field(default_factory=OrderedDict)
    # Sums over `serving`.
    workers: int = 0
    depth: int = 0
    per_round_trip: int = 0
    # How far a queue's window has grown, to keep fast nodes busy behind a slow one.
    extra_window: int = 0
    turnaround: Turnaround = field(default_factory=Turnaround)
    # The replicas in `serving` that are resting, and when the first of them may be tried again.
    resting: dict["ReplicaLoad", None] = field(default_factory=dict)
    next_trial_at: float = math.inf
    # How many more replicas are being built or probed.
    arriving: int = 0
    # The nodes that have lately stopped serving, and since when. None until the scheduler, which
    # has the time, first looks.
    missing: dict[str, float | None] = field(default_factory=dict)
    # Counts the changes among the nodes that may alter what follows a failure.
    changes: int = 0
    # The nodes' health, which all versions of the dataset share.
    nodes: NodeRecords = field(default_factory=NodeRecords)


@dataclass(eq=False)
class ReplicaLoad:
    """The work on one replica. A replica that is built again gets a new ReplicaLoad."""

    replica_set: ReplicaSet
    node: ConnectedNode
    workers: int
    health: Health = field(init=False)
    lost: Loss | None = None
    # The most attempts that the replica may be computing, those in the node's queue included.
    depth: int = 0
    # A running mean of a worker's time for one attempt.
    task_s: float | None = None
    # A running mean of the link's time for one result, and how many attempts the link can carry.
    transfer_s: float = 0.0
    link_depth: float = math.inf
    # The link's round trip, and how many results the replica can deliver in that time.
    round_trip_s: float = 0.0
    per_round_trip: int = 0
    turnaround: Turnaround = field(default_factory=Turnaround)
    # Transfers that were made again elsewhere, and still block this replica's link.
    overtaken_transfers: int = 0
    computing: int = 0
    transferring: int = 0
    dedicated_workers: int = 0
    has_served: bool = False

    def __post_init__(self) -> None:
        self.health = self.replica_set.nodes.health_of(self.node.name)


@dataclass(eq=False)
class DedicatedWorker:
    """A worker with state of its own, such as a stream's. Its tasks run there in order, or fail."""

    # The name of the node that the worker must run on. None picks the least loaded node.
    node: str | None = None
    # The names of nodes to use only if there is no other.
    avoid: frozenset[str] = frozenset()
    # The worker answers one question of rpcloader's, and must leave no trace in the user's program.
    is_disposable: bool = False
    number: int = field(default_factory=next_number)
    load: ReplicaLoad | None = None
    lost: Loss | None = None
    is_closed: bool = False


@dataclass(eq=False)
class TaskQueue:
    """Tasks with one consumer, such as an epoch's batches. The lowest position is due next."""

    replica_set: ReplicaSet
    on_delivery: Callable[["Task"], None]
    ordered: bool = True
    # Whether a task may run again: after a fault, and beside an attempt that is late.
    retry: bool = True
    hedge: bool = False
    # Whether an exception from the user's code may be the node's fault, and is tried elsewhere.
    retry_errors: bool = False
    # Allocates pinned memory for the results' tensors, if they need it. Only TaskIO calls it.
    allocator: Any = None
    # With an allocator, at most `pull_ahead` results may be here or on their way. `pulled` has the
    # tasks of those results, and `widened_for` the position for which the limit last grew.
    pull_ahead: int = 3
    pulled: set["Task"] = field(default_factory=set)
    widened_for: int = -1
    # Heaps of (position, number, item). Entries that no longer apply are skipped, not removed.
    untaken: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unsent: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unpulled: list[tuple[int, int, "Attempt"]] = field(default_factory=list)
    unsent_dedicated: deque["Task"] = field(default_factory=deque)
    # The tasks that have been sent at least once and are not yet taken.
    active: set["Task"] = field(default_factory=set)
    # The open tasks that have failed somewhere. `blame.next_step` decides what becomes of them.
    failing: dict["Task", None] = field(default_factory=dict)
    # The ReplicaSet's `changes`, and the due task's number, when `failing` was last reviewed.
    changes_seen: int = 0
    due_seen: int = 0


class FailedAttempt(NamedTuple):
    """An attempt that raised or crashed, which may be the fault of its task or of its node."""

    node: str
    outcome: ReceivedResult | Loss
    started_at: float
    ended_at: float
    # Whether the consumer was waiting for the attempt.
    was_due: bool = True


@dataclass(frozen=True)
class Failures:
    """The failed attempts at one piece of work, in the current round of the nodes."""

    attempts: tuple[FailedAttempt, ...] = ()
    is_last_round: bool = False

    def plus(self, attempt: FailedAttempt) -> "Failures":
        return Failures((*self.attempts, attempt), self.is_last_round)


class TaskState(enum.Enum):
    # The task still needs an outcome.
    OPEN = enum.auto()
    # The task has an outcome, or the pool is closing.
    DONE = enum.auto()
    # The consumer has the outcome, or no longer wants it.
    TAKEN = enum.auto()


@dataclass(eq=False, slots=True)
class Task:
    """A request whose result is wanted once, however many attempts that takes."""

    queue: TaskQueue
    position: int
    request: Any
    worker: DedicatedWorker | None = None
    # False lets the task run although all of the node's workers are busy.
    needs_slot: bool = True
    # Called before the task is first sent. If it returns False, the task is cancelled.
    may_start: Callable[[], bool] | None = None
    number: int = field(default_factory=next_number)
    state: TaskState = TaskState.OPEN
    attempts: list["Attempt"] = field(default_factory=list)
    failures: Failures = Failures()
    # When the scheduler next asks what should follow the failures.
    deadline: float = math.inf
    retries: int = 0
    duplicates: int = 0
    held_bytes: int = 0
    # What the consumer gets: a ReceivedResult, a Loss or an exception. It is set once, and cleared
    # when the task is taken.
    outcome: Any = None

    def deliver(self, outcome: ReceivedResult | Loss | Exception) -> None:
        """Hands the outcome to the consumer, unless the consumer no longer wants it."""
        if self.state is not TaskState.TAKEN:
            if isinstance(outcome, ReceivedResult):
                outcome.retries, outcome.duplicates = self.retries, self.duplicates
            self.outcome = outcome
            self.queue.on_delivery(self)


class AttemptStage(enum.Enum):
    COMPUTING = enum.auto()
    READY = enum.auto()
    TRANSFERRING = enum.auto()


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at a task, on one replica."""

    task: Task
    load: ReplicaLoad
    # When the attempt was sent, plus any time that its result has waited for the byte budget.
    timed_from: float
    # The consumer is waiting for the attempt, so it may exceed the node's memory budget.
    urgent: bool
    number: int = field(default_factory=next_number)
    stage: AttemptStage = AttemptStage.COMPUTING
    may_inline: bool = False
    # The result is no longer wanted, but the node has yet to answer.
    dropped: bool = False
    # Another attempt was started because this one was late.
    is_late: bool = False
    # When the attempt last changed its stage.
    moved_at: float = 0.0
    size: int = 0
    held_bytes: int = 0
    # The node's report of a result that it holds, which says what room the pull needs.
    report: Ready | None = None


class Verb(enum.Enum):
    SEND = enum.auto()
    PRIORITIZE = enum.auto()
    PULL = enum.auto()
    RELEASE = enum.auto()


class AttemptOrder(NamedTuple):
    """Asks for a message about the attempt to be sent to its node."""

    verb: Verb
    attempt: Attempt


class GiveUp(NamedTuple):
    """Asks for a failure to be delivered to the task's consumer."""

    task: Task
    outcome: ReceivedResult | Loss


class Rested(NamedTuple):
    """Asks for the user to be warned that a node gets no work for now."""

    health: Health
    reason: str


Action = AttemptOrder | GiveUp | Rested
