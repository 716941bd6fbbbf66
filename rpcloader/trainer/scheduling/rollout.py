"""Takes one deployment's replicas from built to serving, once they are known to match.

    WAITING -> OPENING -> BUILT -> PROBING -> PROBED -> SERVING
                            '----> SERVING_UNCHECKED ----^          (the first replica only)

Without probes, a replica goes from BUILT to SERVING. A replica whose template dies goes back to
WAITING. From any phase a replica may be LEFT_OUT, and it then goes back to WAITING after a pause
that doubles each time. The step to OPENING depends on other deployments too, so deployments.py
decides when to take it. The table in deployment_spec.Phase says what a replica does in each phase.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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
from rpcloader.trainer.scheduling.health import ConnectedNode, next_pause_s
from rpcloader.trainer.scheduling.records import Loss, ReplicaLoad
from rpcloader.trainer.scheduling.replica_check import (
    Sampled,
    Standard,
    differences,
    not_repeatable,
    unloadable,
)
from rpcloader.trainer.step_storage import Step

_SERVING = [phase for phase in Phase if phase.serves]
_PROBING = [phase for phase in Phase if phase.is_probing]
_ARRIVING = [phase for phase in Phase if not phase.serves and phase is not Phase.LEFT_OUT]


@dataclass(eq=False)
class Replica:
    """One deployment on one node."""

    spec: DeploymentSpec
    node: ConnectedNode
    # Whether the replica is part of the dataset's start, so that a mismatch is the user's to mend.
    is_initial: bool
    phase: Phase = Phase.WAITING
    # The deployment whose template this replica's template is forked from.
    parent: DeploymentSpec | None = None
    # The steps that the node has yet to be sent, while the replica is opening.
    unsent_steps: tuple[Step, ...] = ()
    # How often the template has died with no result in between.
    crashes: int = 0
    # How long the replica waits to be tried again, if it has been left out.
    pause_s: float = 0.0
    # These are known once the replica is built.
    load: ReplicaLoad | None = None
    description: Description | None = None
    sampled: Sampled | None = None


class ReplicaCommand(enum.Enum):
    OPEN = enum.auto()
    CLOSE = enum.auto()
    START_PROBES = enum.auto()
    STOP_PROBES = enum.auto()
    # Call `Rollout.retry` after the replica's pause.
    RETRY_LATER = enum.auto()
    # Call `Rollout.stop_waiting_for_first` after a short while.
    WAIT_FOR_FIRST = enum.auto()


class ReplicaOrder(NamedTuple):
    """Asks the I/O thread to do something about a replica."""

    command: ReplicaCommand
    replica: Replica


class Warn(NamedTuple):
    """Asks for the user to be warned, once for each topic."""

    text: str
    topic: str | None = None
    # After the first node, others that have the same trouble are only logged.
    node: str | None = None


ReplicaAction = ReplicaOrder | Warn


class Rollout:
    """Decides which of one deployment's replicas serve. Events go in, and actions come out.

    The first replica to be built serves at once. Any other serves only after its length, the order
    of its lists and its probed samples have been compared with the first's. Replicas are indexed by
    phase, so that an event in a large pool needn't go over all of them.
    """

    def __init__(self, spec: DeploymentSpec, act: Callable[[ReplicaAction], None]) -> None:
        self.spec = spec
        self.closing = False
        self.replicas: dict[ConnectedNode, Replica] = {}
        self._act = act
        self._standard = Standard(spec.expected_length, spec.packages)
        self._in_phase: dict[Phase, dict[Replica, None]] = {phase: {} for phase in Phase}
        # Why each node was left out. The reason stays while it is tried again, until it serves.
        self._left_out: dict[str, str] = {}
        self._has_served = self._has_results = False
        # DeploymentStatus explains these.
        self._problem: Problem | None = None
        self._failure: Problem | None = None
        self._description: Description | None = None
        self._statuses: dict[str, ReplicaStatus] = {}
        self._status: DeploymentStatus | None = None

    def status(self) -> DeploymentStatus:
        """Returns the same object until something changes."""
        rested = self.spec.records.nodes.unwell
        if self._status is None or self._status.rested is not rested:
            self._status = DeploymentStatus(
                problem=self._problem,
                failure=self._failure,
                order_warning=self._standard.order_warning,
                description=self._description,
                serving=self._count(_SERVING),
                arriving=self._count_arriving(),
                probing=self._count(_PROBING),
                awaits_initial=self._awaits_initial(),
                replicas=self._statuses.copy(),
                rested=rested,
                sampled=self._standard.sampled,
            )
        return self._status

    # Events

    def add(self, node: ConnectedNode) -> None:
        replica = Replica(self.spec, node, self.spec.records.nodes.note_connected(node))
        self.replicas[node] = replica
        self._move(replica, Phase.WAITING)

    def remove(self, node: ConnectedNode, reason: str) -> None:
        if replica := self.replicas.get(node):
            self._dismiss(replica, reason)
            self._move(replica, Phase.LEFT_OUT)
            del self.replicas[node], self._in_phase[Phase.LEFT_OUT][replica]
            del self._statuses[node.name]
            self._left_out.pop(node.name, None)
            placement.expect(self.spec.replica_set, self._count_arriving())
            self._check_waiting()

    def open(self, replica: Replica) -> None:
        self._move(replica, Phase.OPENING)
        self._act(ReplicaOrder(ReplicaCommand.OPEN, replica))

    def opened(self, replica: Replica, workers: int, description: Description | None) -> None:
        replica.load = ReplicaLoad(self.spec.replica_set, replica.node, workers)
        replica.description = description
        self._move(replica, Phase.BUILT)
        if replica.is_initial and not self.closing:
            self._check_built(replica)
        self._check_waiting()

    def resized(self, replica: Replica, workers: int) -> None:
        if replica.load:
            placement.resize(replica.load, workers)

    def failed(self, replica: Replica, problem: Problem) -> None:
        self._leave_out(replica, problem)
        self._check_waiting()

    def retry(self, replica: Replica) -> None:
        """Tries a left-out replica again. If none has ever served, the user gets an error."""
        if self._has_served:
            replica.crashes = 0
            self._move(replica, Phase.WAITING)
        else:
            self._act(ReplicaOrder(ReplicaCommand.RETRY_LATER, replica))

    def stop_waiting_for_first(self) -> None:
        """Lets another replica's samples set the standard, as the first one's probes may hang."""
        if self._may_compare_samples() or not any(r.sampled for r in self._in_phase[Phase.PROBED]):
            return
        [first] = self._in_phase[Phase.SERVING_UNCHECKED]
        assert first.load
        workers = first.load.workers
        self._dismiss(first, "its probes are slow")
        first.load = ReplicaLoad(self.spec.replica_set, first.node, workers)
        self._move(first, Phase.PROBING)
        self._check_waiting()

    def lost(self, replica: Replica, reason: str, while_building: bool) -> None:
        """Builds a replica again after its template has died, unless that keeps happening."""
        work = self._dismiss(replica, f"its template process ended with {reason}")
        if work.has_served:
            replica.crashes = 0
        elif while_building or work.was_computing:
            replica.crashes += 1
        if replica.phase.serves and not replica.crashes:
            replica.is_initial = False  # Training is under way, so the rebuilt replica joins late.
        if replica.crashes >= MAX_CRASHES:
            text = (
                f"{replica.node.name} crashed {replica.crashes} times {self.spec.activity}, last "
                f"with {reason}. See the launcher's log, and try the dataset on that machine."
            )
            problem = Problem(text, partial(WorkerCrashError, text))
            remaining = [r for r in self.replicas.values() if r.phase is not Phase.LEFT_OUT]
            if not self._has_results and remaining == [replica]:
                self._problem = self._problem or problem  # No node is left, and none has worked.
            self._leave_out(replica, problem)
        elif replica.phase is not Phase.LEFT_OUT:
            self._move(replica, Phase.WAITING)
        self._check_waiting()

    def probed(self, replica: Replica, sampled: Sampled | None) -> None:
        """Records the answers to a replica's probes. `sampled` is None if they took too long."""
        if not replica.phase.is_probing:
            return  # The answers crossed the order to stop the probes.
        replica.sampled = sampled
        self._move(replica, Phase.SERVING if replica.phase.serves else Phase.PROBED)
        if sampled:
            self._warn_if_unrepeatable(sampled)
            length = sampled.first.length
            if length is not None and (text := self._standard.check_length(sampled.node, length)):
                self._mismatch(replica, text)
            elif replica.phase.serves:
                self._offer_as_standard(sampled)
        self._check_waiting()
        if replica.phase is Phase.PROBED:
            self._act(ReplicaOrder(ReplicaCommand.WAIT_FOR_FIRST, replica))

    def set_standard(self, sampled: Sampled) -> None:
        """Compares replicas with these samples from now on."""
        self._standard.sampled, self._status = sampled, None
        self._check_waiting()

    # Checks

    def _check_waiting(self) -> None:
        """Checks the replicas that were waiting for another one, if their turn has come."""
        if self.closing:
            return
        # Late nodes wait, so that an initial node sets the standard.
        if self._has_served or not self._awaits_initial():
            for replica in list(self._in_phase[Phase.BUILT]):
                self._check_built(replica)
        if self._may_compare_samples():
            for replica in sorted(self._in_phase[Phase.PROBED], key=lambda r: not r.is_initial):
                self._check_probed(replica)

    def _awaits_initial(self) -> bool:
        return any(replica.is_initial for phase in _ARRIVING for replica in self._in_phase[phase])

    def _may_compare_samples(self) -> bool:
        """Whether the first replica has had its chance to set the standard."""
        return self._standard.sampled is not None or not self._in_phase[Phase.SERVING_UNCHECKED]

    def _check_built(self, replica: Replica) -> None:
        description = replica.description if self.spec.verify else None
        if description and (text := self._standard.check_built(replica.node.name, description)):
            self._mismatch(replica, text)
        elif not self.spec.probes:
            self._admit(replica, Phase.SERVING)
        elif self._has_served:
            self._move(replica, Phase.PROBING)
        else:
            self._admit(replica, Phase.SERVING_UNCHECKED)

    def _check_probed(self, replica: Replica) -> None:
        standard, sampled = self._standard.sampled, replica.sampled
        if standard and sampled and (error := unloadable(standard, sampled)):
            self._leave_out_unable(replica, error, standard)
        elif sampled and (text := self._standard.check_samples(sampled)):
            self._mismatch(replica, text)
        else:
            self._admit(replica, Phase.SERVING)
            if sampled:
                self._offer_as_standard(sampled)

    def _offer_as_standard(self, sampled: Sampled) -> None:
        """The first serving replica that has loaded any sample sets the standard.

        Until then, replicas that could load none serve too: if the dataset is at fault, their first
        batch tells the user why.
        """
        if self._standard.sampled or not sampled.has_loaded_any:
            return
        self._standard.sampled, self._status = sampled, None
        for other in list(self._in_phase[Phase.SERVING]):
            if other.sampled and not other.sampled.has_loaded_any:
                self._leave_out_unable(other, unloadable(sampled, other.sampled) or "", sampled)

    def _warn_if_unrepeatable(self, sampled: Sampled) -> None:
        if self.spec.warns_if_unrepeatable and (
            found := differences(sampled.first, sampled.second)
        ):
            topic = f"not repeatable {self.spec.records.number}"
            self._act(Warn(not_repeatable(sampled.node, found[0]), topic))

    # Outcomes

    def _admit(self, replica: Replica, phase: Phase) -> None:
        assert replica.load
        self._description = self._description or replica.description
        self._left_out.pop(replica.node.name, None)
        self._move(replica, phase)
        placement.admit(replica.load)
        if not self._has_served:
            self._has_served = True
            for node in self._left_out:
                self._warn_of_left_out(node)

    def _mismatch(self, replica: Replica, text: str) -> None:
        problem = Problem(text, partial(DatasetMismatchError, text))
        self._act(ReplicaOrder(ReplicaCommand.CLOSE, replica))
        if replica.is_initial:  # Nothing tells which of the two nodes is right, so the user must.
            self._problem = self._problem or problem
        self._leave_out(replica, problem)

    def _leave_out_unable(self, replica: Replica, error: str, standard: Sampled) -> None:
        who = "it once could" if standard.node == replica.node.name else f"{standard.node} can"
        text = f"it can't load samples that {who}, and failed with {error}"
        self._act(ReplicaOrder(ReplicaCommand.CLOSE, replica))
        whole = f"{replica.node.name} is left out, and too few nodes remain: {text}"
        self._leave_out(replica, Problem(text, partial(RpcLoaderError, whole)))

    def _leave_out(self, replica: Replica, problem: Problem) -> None:
        self._dismiss(replica, "it was left out")
        replica.is_initial, replica.pause_s = False, next_pause_s(replica.pause_s)
        self._left_out[replica.node.name] = problem.summary
        self._failure = problem if self._has_served else self._failure or problem
        self._move(replica, Phase.LEFT_OUT)
        if not self._problem:
            self._act(ReplicaOrder(ReplicaCommand.RETRY_LATER, replica))
            self._warn_of_left_out(replica.node.name)

    def _warn_of_left_out(self, node: str) -> None:
        # A deployment that never serves, or that has a problem, raises an error instead.
        if self._has_served and not self._problem:
            text = f"{node} is left out, and will be tried again: {self._left_out[node]}"
            self._act(Warn(text, f"left out {self.spec.records.number}", node))

    # Bookkeeping

    def _dismiss(self, replica: Replica, reason: str) -> placement.WorkSoFar:
        load, replica.load, replica.sampled = replica.load, None, None
        if load is None:
            return placement.WorkSoFar()
        work = placement.dismiss(load, Loss(replica.node.name, reason))
        self._has_results |= work.has_served
        return work

    def _move(self, replica: Replica, phase: Phase) -> None:
        """Changes a replica's phase, and everything that follows from it. Nothing else may."""
        if phase.is_probing != replica.phase.is_probing:
            start, stop = ReplicaCommand.START_PROBES, ReplicaCommand.STOP_PROBES
            self._act(ReplicaOrder(start if phase.is_probing else stop, replica))
        self._in_phase[replica.phase].pop(replica, None)
        self._in_phase[phase][replica] = None
        replica.phase, name = phase, replica.node.name
        if name in self._left_out:
            self._statuses[name] = ReplicaStatus(Phase.LEFT_OUT, self._left_out[name])
        else:
            self._statuses[name] = ReplicaStatus(phase)
        self._status = None
        placement.expect(self.spec.replica_set, self._count_arriving())

    def _count(self, phases: list[Phase]) -> int:
        return sum(len(self._in_phase[phase]) for phase in phases)

    def _count_arriving(self) -> int:
        """Nobody waits for a replica that has been left out before, so those don't count."""
        return len(self.replicas) - self._count(_SERVING) - len(self._left_out)
