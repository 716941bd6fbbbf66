"""What the caller's thread asks for when it deploys a dataset, and what it is told in return."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.net.messages import Description, FastPaths
from rpcloader.payload.pickling import Payload
from rpcloader.payload.requests import Probe
from rpcloader.trainer.scheduling.health import NodeRecords
from rpcloader.trainer.scheduling.records import ReplicaSet, next_number
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.step_storage import Step


class Problem(NamedTuple):
    """Why a replica, or a whole deployment, can't serve."""

    summary: str
    # Only the caller's thread calls this, since it may unpickle the user's exception.
    make_error: Callable[[], BaseException]


class Sharing(NamedTuple):
    """Lets the ranks of one job share a build on a node. See messages.OpenReplica."""

    build_key: str
    rank_step: Payload


@dataclass(eq=False)
class DatasetRecords:
    """What has been learnt from all deployments of one dataset. The caller's thread owns it."""

    number: int = field(default_factory=next_number)
    started: bool = False
    has_ended_an_epoch: bool = False
    has_told_of_dependence: bool = False
    # A fork of the trainer has hung on this dataset, so another fork would hang too.
    fork_hangs: bool = False
    # Whether the streams have been seen to give the same batches when read again, and the
    # checksums of their last whole pass.
    streams_repeat: bool = False
    last_pass: list[int] | None = None
    # The I/O thread owns this field. Other threads only pass it along.
    nodes: NodeRecords = field(default_factory=NodeRecords)


@dataclass(frozen=True, eq=False)
class DeploymentSpec:
    """One version of a dataset, to be built on every node."""

    steps: tuple[Step, ...]
    # What a node is doing while it applies the steps, for messages: "while building the dataset".
    activity: str
    records: DatasetRecords = field(default_factory=DatasetRecords)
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
    # The trainer's versions of the packages that an iterable dataset's pickle names.
    packages: dict[str, str] = field(default_factory=dict)
    # Whether replicas are compared with each other.
    verify: bool = True
    # The number of a deployment that can be forked for this one, and the steps to apply then.
    # This is needed only if that deployment's steps are not simply a prefix of `steps`.
    shortcut: tuple[int, tuple[Step, ...]] | None = None
    sharing: Sharing | None = None
    # The levels of the trainer's loggers. With None, the nodes keep what the user's code prints.
    log_levels: dict[str, int] | None = None
    fast_paths: FastPaths = "off"
    # The scheduler's record of this deployment. Other threads read only `workers` and `missing`.
    replica_set: ReplicaSet = field(default_factory=ReplicaSet)

    def __post_init__(self) -> None:
        self.replica_set.nodes = self.records.nodes

    @property
    def number(self) -> int:
        return self.replica_set.number


class Phase(enum.Enum):
    """Where a replica stands. rollout.py has the transitions."""

    # The text for the user, whether the replica gets tasks, and whether its probes are running.
    WAITING = "waiting for an earlier version of the dataset", False, False
    OPENING = "building the dataset", False, False
    BUILT = "waiting for other nodes to build the dataset", False, False
    PROBING = "comparing its samples with other nodes'", False, True
    PROBED = "waiting for another node's samples, to compare them", False, False
    SERVING_UNCHECKED = "serving", True, True
    SERVING = "serving", True, False
    LEFT_OUT = "left out", False, False

    def __init__(self, text: str, serves: bool, is_probing: bool) -> None:
        self.text, self.serves, self.is_probing = text, serves, is_probing


class ReplicaStatus(NamedTuple):
    """A replica that has failed counts as left out until it serves, even while it is retried."""

    phase: Phase
    reason: str = ""

    def __str__(self) -> str:
        is_left_out = self.phase is Phase.LEFT_OUT
        return f"{self.phase.text}: {self.reason}" if is_left_out else self.phase.text


@dataclass(frozen=True, eq=False)
class DeploymentStatus:
    """Where a deployment stood when the I/O thread last published it."""

    # Why the deployment can't serve however long the user waits, as when its replicas differ.
    problem: Problem | None = None
    # Why some node could not build the dataset. That matters only if too few others can.
    failure: Problem | None = None
    # Why the replicas may differ, for a caller that has no probes to find out whether they do.
    order_warning: str = ""
    description: Description | None = None
    # How many replicas serve, are on their way to serving, and are being probed.
    serving: int = 0
    arriving: int = 0
    probing: int = 0
    # Whether one of the initial nodes is among those on their way.
    awaits_initial: bool = False
    # Each replica's status, by its node's name.
    replicas: Mapping[str, ReplicaStatus] = field(default_factory=dict)
    # Why each node that is resting or on trial was rested.
    rested: Mapping[str, str] = field(default_factory=dict)
    # The samples that replicas are compared with.
    sampled: Sampled | None = None

    @property
    def unwell(self) -> Mapping[str, str]:
        """The reason for each node that is rested or left out."""
        left_out = {n: r.reason for n, r in self.replicas.items() if r.phase is Phase.LEFT_OUT}
        return {**self.rested, **left_out}
