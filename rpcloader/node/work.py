"""What a node keeps track of: tasks, the workers that run them, and what they all share."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from rpcloader.node import commands
from rpcloader.node.memory import Region, SpareRegions, Upload
from rpcloader.node.processes import Family, Process
from rpcloader.node.slots import Claim, Share, Slots
from rpcloader.node.tally import Tally
from rpcloader.wire import messages
from rpcloader.wire.messages import Message, Parcel
from rpcloader.wire.reactor import Reactor, Timer


@dataclass
class Resources:
    """What all jobs on a node share."""

    reactor: Reactor
    family: Family
    slots: Slots
    spare_regions: SpareRegions = field(default_factory=SpareRegions)
    tally: Tally = field(default_factory=Tally)


class Employer(Protocol):
    """A job, as its session and the supervisor see it."""

    number: int

    def start(self, work: "Work") -> None: ...
    def cancel(self, work: "Work") -> None: ...
    def form_convoys(self) -> float: ...
    def close(self) -> None: ...


class Client(Protocol):
    """The trainer's session, as a job sees it."""

    share: Share
    coding: bool
    max_message_bytes: int

    def send(self, message: Message) -> None: ...
    def finished(self, work: "Work", done: commands.Done, region: Region | None) -> None: ...
    def abandoned(self, work: "Work", reply: Message) -> None: ...
    def lost(self, job: "Employer", report: Message) -> None: ...
    def discard(self, upload: Upload) -> None: ...


@dataclass(eq=False, kw_only=True)
class Work(Claim):
    job: "Employer"
    task: messages.Task
    request: Parcel | Upload
    worker: "Worker | None" = None
    unwanted: bool = False
    # Holds the place in a convoy of a task that has been taken back. Nobody hears of its end.
    is_ghost: bool = False
    stuck_timer: Timer | None = None


@dataclass(eq=False)
class Worker:
    # Its place among the job's workers, or None if it serves a lane.
    index: int | None
    process: Process = field(init=False)
    work: Work | None = None
    lent_region: Region | None = None
    # A lane's tasks that wait here, and a convoy's that the process has been sent already.
    backlog: deque[Work] = field(default_factory=deque)
    convoy: deque[Work] = field(default_factory=deque)
    # Why a lane's process is gone. Its state went with it, so it is never replaced.
    death: str = ""
