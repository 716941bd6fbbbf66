"""What the scheduler keeps track of, and the actions that it asks for."""

import enum
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_numbers = itertools.count(1)


def next_number() -> int:
    return next(_numbers)


class Loss(NamedTuple):
    """Why a task has no result."""

    node: str
    reason: str
    # How many workers died of it. 0: its node or process was lost for another reason.
    crashes: int = 0


@dataclass(eq=False)
class Crew:
    """The nodes that serve one job."""

    number: int = field(default_factory=next_number)
    # Tasks in flight per worker. None lets the scheduler choose.
    prefetch_factor: int | None = None
    seats: dict["Seat", None] = field(default_factory=dict)
    # Seats with a worker that has nothing to do, and seats that can take a task at all.
    idle: "OrderedDict[Seat, None]" = field(default_factory=OrderedDict)
    roomy: "OrderedDict[Seat, None]" = field(default_factory=OrderedDict)
    workers: int = 0
    depth: int = 0
    extra_window: int = 0
    turnaround_s: float | None = None
    turnaround_spread_s: float = 0.0


@dataclass(eq=False)
class Seat:
    """One node's place in a crew."""

    crew: Crew
    node: Hashable
    workers: int
    lost: Loss | None = None
    depth: int = 0
    task_s: float | None = None
    computing: int = 0
    transferring: int = 0
    lanes: int = 0
    has_served: bool = False


@dataclass(eq=False)
class Lane:
    """A process with state of its own. Its tasks run there in order, or fail."""

    number: int = field(default_factory=next_number)
    seat: Seat | None = None
    lost: Loss | None = None


@dataclass(eq=False)
class Flow:
    """Tasks with one consumer, such as an epoch's batches. The lowest position is due next."""

    crew: Crew
    deliver: Callable[["Task"], None]
    ordered: bool = True
    # Whether a task may run again: after a fault, and beside an attempt that is late.
    retry: bool = True
    hedge: bool = False
    # Where its tensors land. The scheduler doesn't look at it.
    allocator: Any = None
    # Heaps of (position, number, item). Entries that no longer apply are skipped, not removed.
    untaken: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unsent: list[tuple[int, int, "Task"]] = field(default_factory=list)
    unpulled: list[tuple[int, int, "Attempt"]] = field(default_factory=list)
    unsent_in_lanes: deque["Task"] = field(default_factory=deque)
    # Tasks sent at least once and not yet taken.
    active: int = 0
    retries: int = 0
    duplicates: int = 0


@dataclass(eq=False, slots=True)
class Task:
    flow: Flow
    position: int
    request: Any
    lane: Lane | None = None
    needs_slot: bool = True
    # Asked before it is first sent. False cancels it.
    may_start: Callable[[], bool] | None = None
    number: int = field(default_factory=next_number)
    attempts: list["Attempt"] = field(default_factory=list)
    started: bool = False
    done: bool = False
    taken: bool = False
    crashes: int = 0
    held_bytes: int = 0
    # Set by the I/O thread for the consumer: an Arrival, a Loss or an exception.
    outcome: Any = None


class Stage(enum.Enum):
    COMPUTING = enum.auto()
    READY = enum.auto()
    TRANSFERRING = enum.auto()


@dataclass(eq=False, slots=True)
class Attempt:
    task: Task
    seat: Seat
    sent_at: float
    urgent: bool
    number: int = field(default_factory=next_number)
    stage: Stage = Stage.COMPUTING
    may_inline: bool = False
    dropped: bool = False
    size: int = 0
    held_bytes: int = 0
    # The node's report, kept for the I/O thread until the result is pulled.
    report: Any = None


class Verb(enum.Enum):
    SEND = enum.auto()
    URGE = enum.auto()
    PULL = enum.auto()
    RELEASE = enum.auto()


class Order(NamedTuple):
    """Something to tell an attempt's node."""

    verb: Verb
    attempt: Attempt


class GiveUp(NamedTuple):
    """Something to tell a task's consumer."""

    task: Task
    loss: Loss


Action = Order | GiveUp
