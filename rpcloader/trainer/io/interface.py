"""What the caller's thread sees of a pool's loop: the calls to make, and the status to read."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import Stack
from rpcloader.trainer.io.local_node import LocalNode
from rpcloader.trainer.io.output_queue import OutputQueue
from rpcloader.trainer.io.warning_queue import WarningQueue
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, DeploymentStatus
from rpcloader.trainer.scheduling.records import DedicatedWorker, Task, TaskQueue
from rpcloader.trainer.scheduling.replica_check import Sampled


@dataclass(frozen=True)
class NodeStatus:
    """The state of a node's connection. DeploymentStatus has the state of its replicas."""

    name: str
    # Whether the user named the node. The other nodes were found in a folder or by DNS.
    listed: bool
    connected: bool = False
    # Whether a first try to connect has ended.
    tried: bool = False
    state: str = "connecting"
    # Why the node won't serve this trainer although it answers: another key or version.
    refusal: RpcLoaderError | None = None


@dataclass(frozen=True)
class PoolStatus:
    """A snapshot of a pool. The loop replaces it, and never changes it."""

    # The nodes, in the order in which they were named or found.
    nodes: tuple[NodeStatus, ...]
    # Whether each announce folder has been read once.
    folders_read: bool
    # The open deployments, by their numbers.
    deployments: Mapping[int, DeploymentStatus] = field(default_factory=dict)


class Loop(Protocol):
    """Runs a pool's tasks: an IOLoop on nodes, or an InlineLoop in this process."""

    # The process that made the loop. A fork of that process can't use it.
    pid: int
    status: PoolStatus
    # Each listener is called when there is a new status, to wake whoever waits for one.
    listeners: set[Callable[[], None]]
    stopping: threading.Event
    warning_queue: WarningQueue
    output_queue: OutputQueue
    local: LocalNode | None

    def check_alive(self) -> None:
        """Raises if the loop can't be used any more."""

    def close(self) -> None: ...

    # Deployments

    def open_deployment(self, spec: DeploymentSpec) -> None: ...
    def close_deployment(self, spec: DeploymentSpec) -> None: ...
    def complete_initial_nodes(self, spec: DeploymentSpec) -> None: ...
    def set_standard(self, spec: DeploymentSpec, sampled: Sampled) -> None: ...
    def set_prefetch_factor(self, spec: DeploymentSpec, prefetch_factor: int | None) -> None: ...
    def blame_node(self, spec: DeploymentSpec, node: str, evidence: Evidence) -> None: ...
    def renew_workers(self, spec: DeploymentSpec, on_ended: Callable[[], None]) -> None: ...
    def close_dedicated(self, worker: DedicatedWorker) -> None: ...
    def find_stack(self, spec: DeploymentSpec) -> tuple[str, Stack] | None: ...

    # Tasks. A call that `can_wait` may be put off until the consumer calls `attend_to`.

    def submit(self, tasks: list[Task]) -> None: ...
    def submit_soon(self, tasks: list[Task], can_wait: bool) -> None: ...
    def take(self, task: Task, can_wait: bool) -> None: ...
    def attend_to(self, task_queue: TaskQueue) -> None: ...
    def close_queue(self, task_queue: TaskQueue) -> None: ...
    def locate(self, task: Task) -> list[str]: ...
