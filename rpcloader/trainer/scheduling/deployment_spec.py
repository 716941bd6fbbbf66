"""What the caller's thread asks for when it deploys a dataset, and what it is told in return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.net.messages import Description
from rpcloader.payload.pickling import Payload
from rpcloader.trainer.scheduling.records import ReplicaSet, next_number


class Problem(NamedTuple):
    """Why a replica, or a whole deployment, can't serve."""

    summary: str
    # Called on the caller's thread, since it may unpickle.
    make_error: Callable[[], BaseException]


@dataclass
class InitialNodes:
    """The nodes that connected before a dataset's first use. The I/O thread owns it.

    Trouble on one of them is an error, as the user is there to see it. A node that joins later is
    only left out.
    """

    numbers: set[int] = field(default_factory=set)
    complete: bool = False


@dataclass(eq=False)
class DatasetHistory:
    """What all deployments of one dataset have in common. The caller's thread owns it."""

    number: int = field(default_factory=next_number)
    started: bool = False
    initial_nodes: InitialNodes = field(default_factory=InitialNodes)


@dataclass(frozen=True, eq=False)
class DeploymentSpec:
    """One version of a dataset, to be built on every node."""

    steps: tuple[Payload, ...]
    # What a node is doing while it applies the steps, for messages: "while building the dataset".
    activity: str
    history: DatasetHistory = field(default_factory=DatasetHistory)
    # These three are explained in messages.OpenReplica.
    max_workers: int = 0
    eager: bool = False
    isolated: bool = False
    # Two requests whose answers tell whether replicas agree.
    probes: tuple[Payload, ...] = ()
    expected_length: int | None = None
    # False: replicas are not compared at all.
    verify: bool = True
    # Workers' seeds follow from it. None: they are random.
    seed: int | None = None
    # The scheduler's record of this deployment. Other threads only pass it along.
    replica_set: ReplicaSet = field(default_factory=ReplicaSet)

    @property
    def number(self) -> int:
        return self.replica_set.number


@dataclass(frozen=True, eq=False)
class DeploymentStatus:
    """Where a deployment stood when the I/O thread last published it."""

    problem: Problem | None = None
    # Why its replicas may differ, for a user of it that has no probes to tell.
    order_warning: str = ""
    description: Description | None = None
    # Counts of replicas: that serve, that are on their way to it, and that are being probed.
    serving: int = 0
    arriving: int = 0
    arriving_initial: int = 0
    probing: int = 0
    # Each node's phase, in words, by the node's name.
    states: Mapping[str, str] = field(default_factory=dict)
