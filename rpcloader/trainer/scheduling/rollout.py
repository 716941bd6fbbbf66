"""Takes one deployment's replicas from built to serving, once they are known to match.

    WAITING -> OPENING -> BUILT -> PROBING -> SERVING

A replica whose template dies goes back to WAITING. From any phase it may be LEFT_OUT. The first
two steps depend on other deployments too, so deployments.py decides when to take them.
"""

import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from rpcloader.errors import DatasetMismatchError, WorkerCrashError
from rpcloader.net.messages import Description
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, DeploymentStatus, Problem
from rpcloader.trainer.scheduling.records import Loss, ReplicaLoad
from rpcloader.trainer.scheduling.replica_check import Difference, Sampled, compare, reordered_list
from rpcloader.trainer.scheduling.scheduler import MAX_CRASHES

_SAME_DATA = (
    "Give every node the same files, and build lists in a fixed order: sort what glob, listdir "
    "or a set returns. If the difference is meant, pass WorkerPool(verify=False)."
)


class ConnectedNode(Protocol):
    name: str
    # New for each connection.
    number: int

    def __hash__(self) -> int: ...


class Phase(enum.Enum):
    WAITING = "waiting for an earlier version of the dataset"
    OPENING = "building the dataset"
    BUILT = "waiting for other nodes to build the dataset"
    PROBING = "comparing its samples with other nodes'"
    SERVING = "serving"
    LEFT_OUT = "left out"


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
    # Deaths of its template with no result in between.
    crashes: int = 0
    # The rest is known once it is built, and is dropped if its template dies.
    load: ReplicaLoad | None = None
    description: Description | None = None
    is_probing: bool = False
    sampled: Sampled | None = None
    problem: Problem | None = None


class Command(enum.Enum):
    OPEN = enum.auto()
    CLOSE = enum.auto()
    START_PROBES = enum.auto()
    STOP_PROBES = enum.auto()


class ReplicaOrder(NamedTuple):
    """Something to tell a replica's node."""

    command: Command
    replica: Replica


class Warn(NamedTuple):
    """Something to tell the user, once for each topic."""

    text: str
    topic: str | None = None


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
        # How often it has been built on each node, by the node's name.
        self.builds: Counter[str] = Counter()
        self._act = act
        self._problem: Problem | None = None
        self._order_warning = ""
        self._description: Description | None = None
        # What later replicas are compared with, each with the name of its source.
        self._length: tuple[str, int | None] | None = None
        if spec.expected_length is not None:
            self._length = ("the trainer", spec.expected_length)
        self._first_built: tuple[str, Description] | None = None
        self._reference: Sampled | None = None
        self._ever_served = False
        # Replicas that wait for another one, and the answers of `_gates` when they last looked.
        self._held: dict[Replica, None] = {}
        self._gates_seen = (False, False)
        self._counts: Counter[str] = Counter()
        self._states: dict[str, str] = {}
        self._status: DeploymentStatus | None = None

    def status(self) -> DeploymentStatus:
        """The same object until something changes."""
        if self._status is None:
            counts = self._counts
            self._status = DeploymentStatus(
                self._problem,
                self._order_warning,
                self._description,
                counts["serving"],
                counts["arriving"],
                counts["arriving_initial"],
                counts["probing"],
                self._states.copy(),
            )
        return self._status

    # Events

    def add(self, node: ConnectedNode) -> None:
        initial = self.spec.history.initial_nodes
        if not initial.complete:
            initial.numbers.add(node.number)
        replica = self.replicas[node] = Replica(self.spec, node, node.number in initial.numbers)
        self._count(replica, 1)

    def remove(self, node: ConnectedNode, reason: str) -> None:
        if replica := self.replicas.pop(node, None):
            self._stop_serving(replica, reason)
            self._count(replica, -1)
            del self._states[node.name]
            self._release_held()

    def open(self, replica: Replica) -> None:
        self.builds[replica.node.name] += 1
        self._update(replica, phase=Phase.OPENING)
        self._act(ReplicaOrder(Command.OPEN, replica))

    def opened(self, replica: Replica, workers: int, description: Description | None) -> None:
        replica.load = ReplicaLoad(self.spec.replica_set, replica.node, workers)
        self._update(replica, phase=Phase.BUILT, description=description)
        self._advance(replica)
        self._release_held()

    def failed(self, replica: Replica, problem: Problem) -> None:
        self._leave_out(replica, problem)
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
            self._leave_out(replica, Problem(text, partial(WorkerCrashError, text)))
        elif replica.phase is not Phase.LEFT_OUT:
            self._update(replica, phase=Phase.WAITING)
        self._release_held()

    def probed(self, replica: Replica, sampled: Sampled | None) -> None:
        """Its probes have ended. `sampled` is None if they gave no answer."""
        self._stop_probes(replica)
        replica.sampled = sampled
        if sampled:
            if difference := sampled.unrepeatable:
                self._warn_once("not repeatable", _not_repeatable(sampled, difference))
            matches = self._length_matches(replica, sampled.first.length)
            if matches and replica.phase is Phase.SERVING:
                self._reference = self._reference or sampled
        self._advance(replica)
        self._release_held()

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
        if self.replicas and not self._counts["arriving"] and not self._ever_served:
            self._problem = self._problem or next(iter(self.replicas.values())).problem

    def _check_built(self, replica: Replica) -> None:
        description = replica.description
        if (
            description
            and self.spec.verify
            and not (
                self._length_matches(replica, description.length)
                and self._order_will_do(replica, description)
            )
        ):
            return
        if self.spec.probes:
            self._update(replica, phase=Phase.PROBING, is_probing=True)
            self._act(ReplicaOrder(Command.START_PROBES, replica))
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
        if reference and sampled and (found := compare(reference, sampled)):
            if found.is_certain:
                finding = f"the same indices give other labels, strings or shapes: {found.text}."
                self._mismatch(replica, finding)
                return
            self._warn_once(
                "different samples",
                f"the same indices give different samples: {found.text}. Other library versions or "
                f"CPUs can round differently; another order would repeat and skip samples. "
                f"{_SAME_DATA}",
            )
        self._reference = reference or sampled
        self._admit(replica)

    # Outcomes

    def _admit(self, replica: Replica) -> None:
        assert replica.load
        self._ever_served = True
        self._description = self._description or replica.description
        self._update(replica, phase=Phase.SERVING)
        placement.admit(replica.load)

    def _mismatch(self, replica: Replica, finding: str) -> None:
        text = f"{finding} {_SAME_DATA}"
        self._act(ReplicaOrder(Command.CLOSE, replica))
        self._leave_out(replica, Problem(text, partial(DatasetMismatchError, text)))

    def _leave_out(self, replica: Replica, problem: Problem) -> None:
        self._stop_serving(replica, "it was left out")
        self._update(replica, phase=Phase.LEFT_OUT, problem=problem)
        node = replica.node
        if replica.is_initial:
            self._problem = self._problem or problem
        elif self._ever_served or len(self.replicas) > 1:
            self._act(Warn(f"{node.name} is left out: {problem.summary}", f"out {node.number}"))

    def _stop_serving(self, replica: Replica, reason: str) -> None:
        self._stop_probes(replica)
        self._held.pop(replica, None)
        if replica.load:
            placement.dismiss(replica.load, Loss(replica.node.name, reason))
        replica.load = replica.sampled = None

    def _stop_probes(self, replica: Replica) -> None:
        if replica.is_probing:
            self._update(replica, is_probing=False)
            self._act(ReplicaOrder(Command.STOP_PROBES, replica))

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
        counts, phase, problem = self._counts, replica.phase, replica.problem
        counts["serving"] += change * (phase is Phase.SERVING)
        counts["arriving"] += change * (phase in _ARRIVING)
        counts["arriving_initial"] += change * (phase in _ARRIVING and replica.is_initial)
        counts["probing"] += change * replica.is_probing
        counts["serving_unprobed"] += change * (phase is Phase.SERVING and replica.is_probing)
        self._states[replica.node.name] = f"left out: {problem.summary}" if problem else phase.value
        self._status = None


def _not_repeatable(sampled: Sampled, difference: Difference) -> str:
    finding = (
        "this run is not repeatable: the same index and seed give different samples. On "
        f"{sampled.node}, {difference.describe('in one worker', 'in another')}."
    )
    if changed := list(dict.fromkeys(sampled.first.changed + sampled.second.changed))[:3]:
        return (
            f"{finding} Loading changes {', '.join(changed)}, so samples may depend on earlier "
            "calls, and each worker has a copy of its own. If that matters, make each sample from "
            "its index alone, or use an IterableDataset. For a queue around another loader, make "
            "that inner loader the remote one."
        )
    return (
        f"{finding} Make its generators in the constructor or in worker_init_fn, where they are "
        "found and reseeded, or pass WorkerPool(verify=False) to accept this."
    )
