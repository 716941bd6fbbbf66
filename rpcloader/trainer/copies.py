"""Gets one job onto every node, and lets a copy serve once it is known to match the others."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from rpcloader.errors import DatasetMismatchError, RpcLoaderError, WorkerCrashError
from rpcloader.trainer import seating
from rpcloader.trainer.comparison import Agreement, Sampled, compare, reordered_list
from rpcloader.trainer.job import Job, Problem
from rpcloader.trainer.link import Link
from rpcloader.trainer.notices import Notices
from rpcloader.trainer.scheduler import MAX_CRASHES, Scheduler
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import Flow, Lane, Loss, Seat, Task
from rpcloader.wire import failures, messages
from rpcloader.wire.libraries import library_versions
from rpcloader.wire.messages import Description, Fingerprint
from rpcloader.wire.reactor import Reactor, Timer

_PROBE_WAIT_S = 15.0
_OWN_LIBRARIES = library_versions()
_SAME_DATA = (
    "Give every node the same files, and build lists in a fixed order: sort what glob, listdir "
    "or a set returns."
)


class Phase(enum.Enum):
    WAITING = "waiting for an earlier version of the dataset"
    OPENING = "building the dataset"
    BUILT = "waiting for other nodes to build the dataset"
    PROBING = "comparing its samples with other nodes'"
    SERVING = "serving"
    LEFT_OUT = "left out"


@dataclass
class Services:
    reactor: Reactor
    scheduler: Scheduler
    notices: Notices
    on_change: Callable[[], None]


@dataclass(eq=False)
class Copy:
    link: Link
    founder: bool
    phase: Phase = Phase.WAITING
    parent: Job | None = None
    crashes: int = 0
    seat: Seat | None = None
    description: Description | None = None
    probes: list[Task] = field(default_factory=list)
    probe_timer: Timer | None = None
    sampled: Sampled | None = None
    problem: Problem | None = None


class Copies:
    def __init__(self, job: Job, services: Services) -> None:
        self.job = job
        self.closing = False
        self.by_link: dict[Link, Copy] = {}
        self._services = services
        self._length: tuple[str, int | None] | None = None
        if job.expected_length is not None:
            self._length = ("the trainer", job.expected_length)
        self._first_built: tuple[str, Description] | None = None
        self._reference: Sampled | None = None
        self._ever_served = False

    def add(self, link: Link) -> None:
        lineage = self.job.lineage
        if not lineage.started:
            lineage.founders.add(link.number)
        self.by_link[link] = Copy(link, founder=link.number in lineage.founders)
        self.settle()

    def remove(self, link: Link, reason: str) -> None:
        if copy := self.by_link.pop(link, None):
            self._unseat(copy, reason)
            self.settle()

    def open(self, copy: Copy) -> None:
        job, link = self.job, copy.link
        steps = job.steps[len(copy.parent.steps) :] if copy.parent else job.steps
        largest = max((step.size for step in steps), default=0)
        if largest > link.max_message_bytes:
            text = messages.too_large(f"An upload to {link}", largest, link.max_message_bytes)
            self._reject(copy, Problem(text, partial(RpcLoaderError, text)))
        else:
            copy.phase = Phase.OPENING
            parent = copy.parent.crew.number if copy.parent else 0
            stowed = [link.stow(step) for step in steps]
            link.send(
                messages.Open(job.crew.number, parent, stowed, job.share, job.eager, job.isolated)
            )
        self.settle()

    def opened(self, copy: Copy, report: messages.Opened) -> None:
        copy.phase, copy.description = Phase.BUILT, report.description
        copy.seat = Seat(self.job.crew, copy.link, report.workers)
        for name, theirs in (report.description.libraries if report.description else {}).items():
            ours = _OWN_LIBRARIES.get(name, theirs)
            # The part after + names the build, and CPU nodes may well have another.
            if ours.partition("+")[0] != theirs.partition("+")[0]:
                self._services.notices.warn(
                    f"a node has {name} {theirs} and the trainer {ours}, so batches may differ "
                    f"from local ones. First seen on {copy.link}; install the same version there.",
                    topic=f"{name} {theirs}",
                )
        self.settle()

    def failed(self, copy: Copy, failure: messages.Failure) -> None:
        link = copy.link
        make_error = partial(failures.restore, failure, link.name, link.executable, self.job.doing)
        self._reject(copy, Problem(f"{self.job.doing}: {failure.summary}", make_error))
        self.settle()

    def lost(self, copy: Copy, report: messages.JobLost) -> None:
        # A template that keeps dying before its first result would be rebuilt for ever.
        if copy.seat and copy.seat.has_served:
            copy.crashes = 0
        elif report.while_building or (copy.seat and copy.seat.computing):
            copy.crashes += 1
        self._unseat(copy, f"its template process ended with {report.reason}")
        if copy.phase is Phase.SERVING and not copy.crashes:
            copy.founder = False  # Training is under way, and it now joins like any other.
        if copy.crashes >= MAX_CRASHES:
            text = (
                f"{copy.link} crashed {copy.crashes} times {self.job.doing}, last with "
                f"{report.reason}. See the launcher's log, and try the dataset on that machine."
            )
            self._reject(copy, Problem(text, partial(WorkerCrashError, text)))
        elif copy.phase is not Phase.LEFT_OUT:
            copy.phase = Phase.WAITING
        self.settle()

    def settle(self) -> None:
        """Moves every copy on as far as it can go, and tells the user's side where things stand."""
        copies = sorted(self.by_link.values(), key=lambda copy: not copy.founder)
        for copy in copies if not self.closing else ():
            if copy.phase is Phase.BUILT and (
                copy.founder
                or self._ever_served
                or not any(other.founder and other.phase in _ARRIVING for other in copies)
            ):
                self._check_built(copy)
            if copy.phase is Phase.PROBING:
                self._check_probed(copy)
        job = self.job
        arriving = [copy for copy in copies if copy.phase in _ARRIVING]
        serving = sum(copy.phase is Phase.SERVING for copy in copies)
        if copies and not arriving and not self._ever_served:
            job.problem = job.problem or copies[0].problem
        job.states = {
            copy.link.name: f"left out: {copy.problem.summary}"
            if copy.problem
            else copy.phase.value
            for copy in copies
        }
        job.arriving, job.arriving_founders = len(arriving), sum(c.founder for c in arriving)
        job.probing = sum(bool(copy.probes) for copy in copies)
        job.serving = serving
        self._services.on_change()

    def _check_built(self, copy: Copy) -> None:
        if copy.description and not (
            self._length_matches(copy, copy.description.length)
            and self._order_will_do(copy, copy.description)
        ):
            return
        if self.job.probes:
            copy.phase = Phase.PROBING
            self._start_probes(copy)
        else:
            self._admit(copy)

    def _length_matches(self, copy: Copy, length: int | None) -> bool:
        self._length = self._length or (copy.link.name, length)
        source, expected = self._length
        if length != expected:
            self._mismatch(
                copy, f"the dataset has length {length} on {copy.link} but {expected} on {source}."
            )
        return length == expected

    def _order_will_do(self, copy: Copy, description: Description) -> bool:
        """A stream can't be probed: that may take minutes, or use up samples."""
        self._first_built = self._first_built or (copy.link.name, description)
        first, expected = self._first_built
        if path := reordered_list(expected, description):
            finding = f"{path} has its items in another order on {copy.link} than on {first}."
            if description.iterable:
                self._mismatch(copy, finding)
                return False
            self.job.doubt = f"{finding} Samples may be repeated and skipped. {_SAME_DATA}"
        return True

    def _check_probed(self, copy: Copy) -> None:
        """The first copy serves at once, and the others are held to its samples."""
        first_is_probing = self._reference is None and any(
            other.phase is Phase.SERVING and other.probes for other in self.by_link.values()
        )
        if first_is_probing or (copy.probes and self._ever_served):
            return
        if copy.sampled and self._reference:
            agreement = compare(self._reference, copy.sampled)
            between = f"{copy.link} and {self._reference.node}"
            if agreement is Agreement.LABELS_DIFFER:
                self._mismatch(
                    copy, f"the same indices give other labels, strings or shapes on {between}."
                )
                return
            if agreement is Agreement.CONTENTS_DIFFER:
                self._services.notices.warn(
                    f"the same indices give different samples on {between}. Other library versions "
                    f"or CPUs can round differently; another order would repeat and skip samples. "
                    f"{_SAME_DATA}"
                )
        self._reference = self._reference or copy.sampled
        self._admit(copy)

    def _admit(self, copy: Copy) -> None:
        assert copy.seat
        copy.phase, self._ever_served = Phase.SERVING, True
        self.job.description = self.job.description or copy.description
        seating.admit(copy.seat)

    def _start_probes(self, copy: Copy) -> None:
        deliver = partial(self._probe_answered, copy)
        for request in self.job.probes:
            flow = Flow(self.job.crew, deliver, retry=False)
            copy.probes.append(Task(flow, 0, request, Lane(seat=copy.seat), needs_slot=False))
            self._services.scheduler.submit(copy.probes[-1])
        copy.probe_timer = self._services.reactor.after(
            _PROBE_WAIT_S, partial(self._probes_timed_out, copy)
        )

    def _probe_answered(self, copy: Copy, _: Task) -> None:
        outcomes = [task.outcome for task in copy.probes]
        if not outcomes or None in outcomes:
            return
        self._end_probes(copy)
        # Whatever makes a probe fail will make a batch fail too, which says why.
        if all(isinstance(outcome, Arrival) and not outcome.failure for outcome in outcomes):
            first, second = (msgspec.msgpack.decode(o.head, type=Fingerprint) for o in outcomes)
            copy.sampled = Sampled(copy.link.name, first, second)
            if not copy.sampled.repeats:
                self._services.notices.warn(
                    "this run is not repeatable: the same index and seed give different samples. "
                    f"Seen on {copy.link}. Draw from the global generators of torch, NumPy or "
                    "random, not from one that the dataset holds.",
                    topic=f"not repeatable {id(self.job.lineage)}",
                )
            if self._length_matches(copy, first.length) and copy.phase is Phase.SERVING:
                self._reference = self._reference or copy.sampled
        self.settle()

    def _probes_timed_out(self, copy: Copy) -> None:
        self._end_probes(copy)
        if len(self.by_link) > 1:
            self._services.notices.warn(
                f"{copy.link} took over {_PROBE_WAIT_S:g} s to load a few samples, so they were "
                "not compared with other nodes'."
            )
        self.settle()

    def _end_probes(self, copy: Copy) -> None:
        if copy.probe_timer:
            copy.probe_timer.cancel()
        for task in copy.probes:
            assert task.lane
            self._services.scheduler.close(task.flow)
            copy.link.send(messages.CloseLane(self.job.crew.number, task.lane.number))
        copy.probes = []

    def _mismatch(self, copy: Copy, finding: str) -> None:
        text = f"{finding} {_SAME_DATA}"
        copy.link.send(messages.Close(self.job.crew.number))
        self._reject(copy, Problem(text, partial(DatasetMismatchError, text)))

    def _reject(self, copy: Copy, problem: Problem) -> None:
        self._unseat(copy, "it was left out")
        copy.phase, copy.problem = Phase.LEFT_OUT, problem
        if copy.founder:
            self.job.problem = self.job.problem or problem
        elif self._ever_served or len(self.by_link) > 1:
            self._services.notices.warn(
                f"{copy.link} is left out: {problem.summary}", topic=f"left out {copy.link.number}"
            )

    def _unseat(self, copy: Copy, reason: str) -> None:
        self._end_probes(copy)
        if copy.seat:
            seating.dismiss(copy.seat, Loss(copy.link.name, reason))
        copy.seat = copy.sampled = None


_ARRIVING = (Phase.WAITING, Phase.OPENING, Phase.BUILT, Phase.PROBING)
