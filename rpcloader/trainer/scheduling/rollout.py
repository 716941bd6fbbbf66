"""Takes one deployment's replicas from built to serving, once they are known to match.

    WAITING -> OPENING -> BUILT -> PROBING -> SERVING

A replica whose template dies goes back to WAITING. From any phase it may be LEFT_OUT, and goes back
to WAITING after a pause that doubles each time. The first two steps depend on other deployments
too, so deployments.py decides when to take them.
"""

import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from rpcloader.errors import DatasetMismatchError, RpcLoaderError, WorkerCrashError
from rpcloader.net.messages import Description
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.blame import MAX_CRASHES
from rpcloader.trainer.scheduling.deployment_spec import (
    DeploymentSpec,
    DeploymentStatus,
    Phase,
    Problem,
    ReplicaStatus,
)
from rpcloader.trainer.scheduling.health import FIRST_PAUSE_S, MAX_PAUSE_S
from rpcloader.trainer.scheduling.records import Loss, ReplicaLoad
from rpcloader.trainer.scheduling.replica_check import (
    Sampled,
    compare,
    differences,
    not_repeatable,
    other_package,
    reordered_list,
    unloadable,
)
from rpcloader.trainer.step_storage import Step

_SAME_DATA = (
    "Give every node the same files, and build lists in a fixed order: sort what glob, listdir "
    "or a set returns. If the difference is meant, pass WorkerPool(verify=False)."
)


class ConnectedNode(Protocol):
    name: str
    # New for each connection.
    number: int

    def __hash__(self) -> int: ...


_ARRIVING = (Phase.WAITING, Phase.OPENING, Phase.BUILT, Phase.PROBING)


@dataclass(eq=False)
class Replica:
    """One deployment on one node."""

    spec: DeploymentSpec
    node: ConnectedNode
    is_initial: bool
    phase: Phase = Phase.WAITING
    # The deployment whose template this one's is forked from.
    parent: DeploymentSpec | None = None
    # While it is opening: the steps that its node has yet to be sent.
    unsent_steps: tuple[Step, ...] = ()
    # Deaths of its template with no result in between.
    crashes: int = 0
    # The rest is known once it is built, and is dropped if its template dies.
    load: ReplicaLoad | None = None
    description: Description | None = None
    is_probing: bool = False
    sampled: Sampled | None = None
    # Why it was left out. That stays while it is tried again, until it serves.
    problem: Problem | None = None
    pause_s: float = 0.0


class ReplicaCommand(enum.Enum):
    OPEN = enum.auto()
    CLOSE = enum.auto()
    START_PROBES = enum.auto()
    STOP_PROBES = enum.auto()
    # Call `retry` after the replica's pause, and `stop_waiting_for_first` after a short while.
    RETRY_LATER = enum.auto()
    WAIT_FOR_FIRST = enum.auto()


class ReplicaOrder(NamedTuple):
    """Something to tell a replica's node."""

    command: ReplicaCommand
    replica: Replica


class Warn(NamedTuple):
    """Something to tell the user, once for each topic."""

    text: str
    topic: str | None = None
    # After the first, nodes that have the same trouble are only logged.
    node: str | None = None


ReplicaAction = ReplicaOrder | Warn


class Rollout:
    """One deployment's replicas. Events in, actions out.

    The first replica to be built serves at once. Any other serves only after its length, the order
    of its lists and its probed samples have been compared with the first's. An event costs the same
    whatever the number of nodes, apart from the few that release all the replicas which wait.
    """

    def __init__(self, spec: DeploymentSpec, act: Callable[[ReplicaAction], None]) -> None:
        self.spec = spec
        self.closing = False
        self.replicas: dict[ConnectedNode, Replica] = {}
        self._act = act
        self._problem: Problem | None = None
        self._failure: Problem | None = None
        # Those left out before any other served. If none ever does, the user gets an error instead.
        self._unreported: list[Warn] = []
        self._left_out: dict[str, str] = {}
        self._unwell_seen = spec.history.nodes.unwell
        # Those admitted although none of their probed samples could be loaded.
        self._unverified: dict[Replica, None] = {}
        self._order_warning = ""
        spec.replica_set.topic = f"rested {spec.history.number}"
        self._description: Description | None = None
        # What later replicas are compared with, each with the name of its source.
        self._length: tuple[str, int | None] | None = None
        if spec.expected_length is not None:
            self._length = ("the trainer", spec.expected_length)
        self._first_built: tuple[str, Description] | None = None
        self._reference: Sampled | None = None
        self._ever_served = self._has_results = False
        # Replicas that wait for another one, and the answers of `_gates` when they last looked.
        self._held: dict[Replica, None] = {}
        self._gates_seen = (False, False)
        self._counts: Counter[str] = Counter()
        self._statuses: dict[str, ReplicaStatus] = {}
        self._status: DeploymentStatus | None = None

    def status(self) -> DeploymentStatus:
        """The same object until something changes."""
        unwell, counts = self.spec.history.nodes.unwell, self._counts
        if self._status is None or unwell is not self._unwell_seen:
            self._unwell_seen = unwell
            self._status = DeploymentStatus(
                self._problem,
                self._failure,
                self._ever_served,
                self._order_warning,
                self._description,
                counts["serving"],
                counts["arriving"],
                counts["arriving_initial"],
                counts["probing"],
                self._statuses.copy(),
                {**unwell, **self._left_out},
                self._reference,
            )
        return self._status

    # Events

    def add(self, node: ConnectedNode) -> None:
        records = self.spec.history.nodes
        if not records.initial_is_complete:
            records.initial.add(node.number)
        replica = self.replicas[node] = Replica(self.spec, node, node.number in records.initial)
        self._count(replica, 1)

    def remove(self, node: ConnectedNode, reason: str) -> None:
        if replica := self.replicas.pop(node, None):
            self._stop_serving(replica, reason)
            self._count(replica, -1)
            del self._statuses[node.name]
            self._left_out.pop(node.name, None)
            self._release_held()

    def open(self, replica: Replica) -> None:
        self._update(replica, phase=Phase.OPENING)
        self._act(ReplicaOrder(ReplicaCommand.OPEN, replica))

    def opened(self, replica: Replica, workers: int, description: Description | None) -> None:
        replica.load = self._new_load(replica, workers)
        self._update(replica, phase=Phase.BUILT, description=description)
        self._advance(replica)
        self._release_held()

    def resized(self, replica: Replica, workers: int) -> None:
        if replica.load:
            placement.resize(replica.load, workers)

    def failed(self, replica: Replica, problem: Problem) -> None:
        self._leave_out(replica, problem)
        self._release_held()

    def retry(self, replica: Replica) -> None:
        """Its pause is over. With no other replica to serve, the user has had its error instead."""
        if self._ever_served:
            self._update(replica, phase=Phase.WAITING, crashes=0)
        else:
            self._act(ReplicaOrder(ReplicaCommand.RETRY_LATER, replica))

    def stop_waiting_for_first(self) -> None:
        """The first replica may be stuck in its probes. It is now held to another's samples."""
        if self._gates()[1] or not any(replica.sampled for replica in self._held):
            return
        for replica in self.replicas.values():
            if replica.phase is Phase.SERVING and replica.is_probing and replica.load:
                placement.dismiss(replica.load, Loss(replica.node.name, "its probes are slow"))
                replica.load = self._new_load(replica, replica.load.workers)
                self._update(replica, phase=Phase.PROBING)
        self._release_held()

    def lost(self, replica: Replica, reason: str, while_building: bool) -> None:
        """Its template has died."""
        # A template that keeps dying before its first result would be rebuilt for ever.
        load = replica.load
        if load and load.has_served:
            replica.crashes = 0
        elif while_building or (load and load.computing):
            replica.crashes += 1
        self._stop_serving(replica, f"its template process ended with {reason}")
        if replica.phase is Phase.SERVING and not replica.crashes:
            self._update(replica, is_initial=False)  # Training is under way, so it joins late.
        if replica.crashes >= MAX_CRASHES:
            text = (
                f"{replica.node.name} crashed {replica.crashes} times {self.spec.activity}, last "
                f"with {reason}. See the launcher's log, and try the dataset on that machine."
            )
            problem = Problem(text, partial(WorkerCrashError, text))
            remaining = [r for r in self.replicas.values() if r.phase is not Phase.LEFT_OUT]
            if not self._has_results and remaining == [replica]:
                self._problem = self._problem or problem  # It was the last, and none has worked.
            self._leave_out(replica, problem)
        elif replica.phase is not Phase.LEFT_OUT:
            self._update(replica, phase=Phase.WAITING)
        self._release_held()

    def probed(self, replica: Replica, sampled: Sampled | None) -> None:
        """Its probes have ended. `sampled` is None if they took too long to be compared."""
        self._stop_probes(replica)
        replica.sampled = sampled
        if sampled:
            if self.spec.warns_if_unrepeatable and (
                found := differences(sampled.first, sampled.second)
            ):
                self._warn_once("not repeatable", not_repeatable(sampled.node, found[0]))
            length = sampled.first.length
            matches = length is None or self._length_matches(replica, length)
            if matches and replica.phase is Phase.SERVING:
                self._note_samples(replica)
        self._advance(replica)
        if replica in self._held:
            self._act(ReplicaOrder(ReplicaCommand.WAIT_FOR_FIRST, replica))
        self._release_held()

    def set_standard(self, sampled: Sampled) -> None:
        """The samples that replicas are compared with from now on."""
        self._reference, self._status = sampled, None

    # Checks

    def _gates(self) -> tuple[bool, bool]:
        """Whether a late node may be checked yet, and whether probed samples can be compared yet.

        The first is closed so that an initial node sets the standard.
        """
        return (
            self._ever_served or not self._counts["arriving_initial"],
            self._reference is not None or not self._counts["serving_unprobed"],
        )

    def _advance(self, replica: Replica) -> None:
        """Moves it on as far as it can go."""
        self._held.pop(replica, None)
        if self.closing:
            return
        if replica.phase is Phase.BUILT and (replica.is_initial or self._gates()[0]):
            self._check_built(replica)
        is_first = not self._ever_served
        if replica.phase is Phase.PROBING and (
            is_first or (self._gates()[1] and not replica.is_probing)
        ):
            self._check_probed(replica)
        if replica.phase in (Phase.BUILT, Phase.PROBING):
            self._held[replica] = None

    def _release_held(self) -> None:
        while self._gates() != self._gates_seen:
            self._gates_seen = self._gates()
            for replica in sorted(self._held, key=lambda replica: not replica.is_initial):
                self._advance(replica)

    def _check_built(self, replica: Replica) -> None:
        description = replica.description
        if (
            description
            and self.spec.verify
            and not (
                self._length_matches(replica, description.length)
                and self._order_will_do(replica, description)
                and self._packages_match(replica, description)
            )
        ):
            return
        if self.spec.probes:
            self._update(replica, phase=Phase.PROBING, is_probing=True)
            self._act(ReplicaOrder(ReplicaCommand.START_PROBES, replica))
        else:
            self._admit(replica)

    def _length_matches(self, replica: Replica, length: int | None) -> bool:
        name = replica.node.name
        source, expected = self._length = self._length or (name, length)
        if length != expected:
            self._mismatch(
                replica, f"the dataset has length {length} on {name} but {expected} on {source}."
            )
        return length == expected

    def _packages_match(self, replica: Replica, description: Description) -> bool:
        if name := other_package(self.spec.packages, description):
            finding = (
                f"the trainer has {name} {self.spec.packages[name]}, and {replica.node.name} has "
                f"{name} {description.libraries[name]}. A stream can't be compared without using "
                "up its samples, so nothing shows that the two read it alike."
            )
            remedy = "Install the same version there, or pass WorkerPool(verify=False)."
            self._mismatch(replica, finding, remedy)
        return name is None

    def _order_will_do(self, replica: Replica, description: Description) -> bool:
        """A stream can't be probed: that may take minutes, or use up samples."""
        name = replica.node.name
        first, expected = self._first_built = self._first_built or (name, description)
        if path := reordered_list(expected, description):
            finding = f"{path} has its items in another order on {name} than on {first}."
            if description.iterable:
                self._mismatch(replica, finding)
                return False
            self._order_warning = f"{finding} Samples may be repeated and skipped. {_SAME_DATA}"
        return True

    def _check_probed(self, replica: Replica) -> None:
        reference, sampled = self._reference, replica.sampled
        if reference and sampled and (error := unloadable(reference, sampled)):
            self._leave_out_unverified(replica, error, reference)
            return
        if reference and sampled and (found := compare(reference, sampled)):
            self._mismatch(replica, f"the same indices give different samples: {found}.")
            return
        self._admit(replica)
        self._note_samples(replica)

    def _note_samples(self, replica: Replica) -> None:
        """Of one that serves. The first that has loaded any sets the standard."""
        sampled = replica.sampled
        if sampled is None or self._reference:
            return
        if not sampled.has_loaded_any:
            self._unverified[replica] = None  # If it is the dataset's fault, a batch will say why.
            return
        self.set_standard(sampled)
        for other in list(self._unverified):
            assert other.sampled
            self._leave_out_unverified(other, unloadable(sampled, other.sampled) or "", sampled)

    def _leave_out_unverified(self, replica: Replica, error: str, reference: Sampled) -> None:
        who = "it once could" if reference.node == replica.node.name else f"{reference.node} can"
        text = f"it can't load samples that {who}, and failed with {error}"
        self._act(ReplicaOrder(ReplicaCommand.CLOSE, replica))
        whole = f"{replica.node.name} is left out, and too few nodes remain: {text}"
        self._leave_out(replica, Problem(text, partial(RpcLoaderError, whole)))

    # Outcomes

    def _admit(self, replica: Replica) -> None:
        assert replica.load
        self._ever_served = True
        self.spec.replica_set.missing.pop(replica.node.name, None)
        self._description = self._description or replica.description
        self._update(replica, phase=Phase.SERVING, problem=None)
        placement.admit(replica.load)
        while self._unreported:
            self._act(self._unreported.pop(0))

    def _new_load(self, replica: Replica, workers: int) -> ReplicaLoad:
        health = self.spec.history.nodes.health_of(replica.node.name)
        return ReplicaLoad(self.spec.replica_set, replica.node, workers, health)

    def _mismatch(self, replica: Replica, finding: str, remedy: str = _SAME_DATA) -> None:
        text = f"{finding} {remedy}"
        problem = Problem(text, partial(DatasetMismatchError, text))
        self._act(ReplicaOrder(ReplicaCommand.CLOSE, replica))
        if replica.is_initial:  # Nothing tells which of the two is right, so the user must.
            self._problem = self._problem or problem
        self._leave_out(replica, problem)

    def _leave_out(self, replica: Replica, problem: Problem) -> None:
        self._stop_serving(replica, "it was left out")
        pause_s = min(MAX_PAUSE_S, max(FIRST_PAUSE_S, 2 * replica.pause_s))
        self._update(
            replica, phase=Phase.LEFT_OUT, problem=problem, pause_s=pause_s, is_initial=False
        )
        self._failure = problem if self._ever_served else self._failure or problem
        if self._problem:
            return
        self._act(ReplicaOrder(ReplicaCommand.RETRY_LATER, replica))
        name = replica.node.name
        text = f"{name} is left out, and will be tried again: {problem.summary}"
        report = self._act if self._ever_served else self._unreported.append
        report(Warn(text, f"left out {self.spec.history.number}", name))

    def _stop_serving(self, replica: Replica, reason: str) -> None:
        if replica.phase is Phase.SERVING:
            self.spec.replica_set.missing[replica.node.name] = None
        self._stop_probes(replica)
        self._held.pop(replica, None)
        self._unverified.pop(replica, None)
        if replica.load:
            self._has_results |= replica.load.has_served
            placement.dismiss(replica.load, Loss(replica.node.name, reason))
        replica.load = replica.sampled = None

    def _stop_probes(self, replica: Replica) -> None:
        if replica.is_probing:
            self._update(replica, is_probing=False)
            self._act(ReplicaOrder(ReplicaCommand.STOP_PROBES, replica))

    def _warn_once(self, topic: str, text: str) -> None:
        """Once for all nodes and all versions of the dataset."""
        self._act(Warn(text, f"{topic} {self.spec.history.number}"))

    # Bookkeeping

    def _update(self, replica: Replica, **changes: object) -> None:
        """The only way to change a field that `_count` reads."""
        self._count(replica, -1)
        vars(replica).update(changes)
        self._count(replica, 1)

    def _count(self, replica: Replica, change: int) -> None:
        counts, phase, name = self._counts, replica.phase, replica.node.name
        # Nobody waits for one that has failed before.
        is_arriving = phase in _ARRIVING and replica.problem is None
        counts["serving"] += change * (phase is Phase.SERVING)
        counts["arriving"] += change * is_arriving
        counts["arriving_initial"] += change * (is_arriving and replica.is_initial)
        counts["probing"] += change * replica.is_probing
        counts["serving_unprobed"] += change * (phase is Phase.SERVING and replica.is_probing)
        self.spec.replica_set.arriving, self._status = counts["arriving"], None
        if replica.problem:
            self._left_out[name] = replica.problem.summary
            self._statuses[name] = ReplicaStatus(Phase.LEFT_OUT, replica.problem.summary)
        else:
            self._left_out.pop(name, None)
            self._statuses[name] = ReplicaStatus(phase)
