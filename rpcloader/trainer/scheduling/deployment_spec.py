"""What the caller's thread asks for when it deploys a dataset, and what it is told in return."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.net.messages import Description
from rpcloader.payload.pickling import Payload
from rpcloader.payload.requests import Probe
from rpcloader.trainer.scheduling.health import NodeRecords
from rpcloader.trainer.scheduling.records import ReplicaSet, next_number
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.step_storage import Step


class Problem(NamedTuple):
    """Why a replica, or a whole deployment, can't serve."""

    summary: str
    # Called on the caller's thread, since it may unpickle.
    make_error: Callable[[], BaseException]


class Sharing(NamedTuple):
    """Explained in messages.OpenReplica."""

    build_key: str
    rank_step: Payload


@dataclass(eq=False)
class DatasetHistory:
    """What all deployments of one dataset have in common. The caller's thread owns it."""

    number: int = field(default_factory=next_number)
    started: bool = False
    has_ended_an_epoch: bool = False
    has_told_of_dependence: bool = False
    # A fork of the trainer has hung on it, and the next would too.
    fork_hangs: bool = False
    # Whether its streams have been seen to give the same batches when read again, and the
    # checksums of their last whole pass.
    streams_repeat: bool = False
    last_pass: list[int] | None = None
    # The I/O thread's. Other threads only pass it along.
    nodes: NodeRecords = field(default_factory=NodeRecords)


@dataclass(frozen=True, eq=False)
class DeploymentSpec:
    """One version of a dataset, to be built on every node."""

    steps: tuple[Step, ...]
    # What a node is doing while it applies the steps, for messages: "while building the dataset".
    activity: str
    history: DatasetHistory = field(default_factory=DatasetHistory)
    # These three are explained in messages.OpenReplica.
    max_workers: int = 0
    eager: bool = False
    isolated: bool = False
    # The samples that tell whether replicas agree, and the two requests for them.
    probe: Probe | None = None
    probes: tuple[Payload, ...] = ()
    # Whether to warn if a node's two probes differ. If not, the caller looks into that itself.
    warns_if_unrepeatable: bool = False
    expected_length: int | None = None
    # For a stream: the trainer's versions of the packages that its pickle names.
    packages: dict[str, str] = field(default_factory=dict)
    # False: replicas are not compared at all.
    verify: bool = True
    # The number of a deployment that can be forked for this one, and the steps to apply then. It is
    # needed only if that one's steps are not simply the first of these.
    shortcut: tuple[int, tuple[Step, ...]] | None = None
    sharing: Sharing | None = None
    # The levels of the trainer's loggers. None: the nodes keep what the user's code prints.
    log_levels: dict[str, int] | None = None
    # The scheduler's record of this deployment. Other threads read only its count of workers.
    replica_set: ReplicaSet = field(default_factory=ReplicaSet)

    @property
    def number(self) -> int:
        return self.replica_set.number


class Phase(enum.Enum):
    WAITING = "waiting for an earlier version of the dataset"
    OPENING = "building the dataset"
    BUILT = "waiting for other nodes to build the dataset"
    PROBING = "comparing its samples with other nodes'"
    SERVING = "serving"
    LEFT_OUT = "left out"


class ReplicaStatus(NamedTuple):
    """One that has failed counts as left out until it serves again, also while it is tried."""

    phase: Phase
    reason: str = ""

    def __str__(self) -> str:
        is_left_out = self.phase is Phase.LEFT_OUT
        return f"{self.phase.value}: {self.reason}" if is_left_out else self.phase.value


@dataclass(frozen=True, eq=False)
class DeploymentStatus:
    """Where a deployment stood when the I/O thread last published it."""

    # The replicas differ, which no waiting will mend.
    problem: Problem | None = None
    # Why some node could not build it. That matters only if too few others can.
    failure: Problem | None = None
    has_served: bool = False
    # Why its replicas may differ, for a user of it that has no probes to tell.
    order_warning: str = ""
    description: Description | None = None
    # Counts of replicas: that serve, that are on their way to it, and that are being probed.
    serving: int = 0
    arriving: int = 0
    arriving_initial: int = 0
    probing: int = 0
    # By the node's name.
    replicas: Mapping[str, ReplicaStatus] = field(default_factory=dict)
    # Why each node that is resting or left out is so.
    unwell: Mapping[str, str] = field(default_factory=dict)
    # The samples that replicas are compared with.
    sampled: Sampled | None = None
