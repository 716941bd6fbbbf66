"""`workers="inline"`: stands in for a pool's I/O thread, with no thread and no node.

A task is carried out only when its consumer waits for it, and on that consumer's thread. So a
breakpoint in the dataset stops inside the `next()` that asked for the batch.
"""

import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import INLINE
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.forks import ForkedCall
from rpcloader.trainer.client.inline_worker import GeneratorRestorers, InlineWorker
from rpcloader.trainer.io.interface import NodeStatus, PoolStatus
from rpcloader.trainer.io.local_node import LocalNode
from rpcloader.trainer.io.output_queue import OutputQueue
from rpcloader.trainer.io.warning_queue import WarningQueue
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.deployment_spec import (
    DeploymentSpec,
    DeploymentStatus,
    Phase,
    ReplicaStatus,
)
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReceivedResult,
    Task,
    TaskQueue,
)
from rpcloader.trainer.scheduling.replica_check import Sampled

# A wait for a fork is cut into slices this long, between which the caller checks its timeout.
_FORK_WAIT_S = 0.1
_NODE = NodeStatus(INLINE, listed=True, connected=True, tried=True, state="connected")


@dataclass
class _Replica:
    spec: DeploymentSpec
    # The shared worker is listed under None.
    workers: dict[DedicatedWorker | None, InlineWorker] = field(default_factory=dict)
    # The generators' states as the first worker's build left them.
    states_as_built: GeneratorRestorers | None = None


class InlineLoop:
    """Takes IOLoop's place, and runs each task on the thread that waits for it."""

    def __init__(self, options: PoolOptions) -> None:
        self.pid = os.getpid()
        self.local: LocalNode | None = None
        self.warning_queue, self.output_queue = WarningQueue(), OutputQueue()
        self.stopping = threading.Event()
        self.listeners: set[Callable[[], None]] = set()
        self.status = PoolStatus((_NODE,), folders_read=True)
        self._options = options
        self._replicas: dict[int, _Replica] = {}
        # The open tasks, each with any fork that is answering it. Dropping a fork ends it.
        self._waiting: dict[TaskQueue, dict[Task, ForkedCall | None]] = {}
        self._lock = threading.RLock()

    def open_deployment(self, spec: DeploymentSpec) -> None:
        """Builds the dataset at once, and lets any exception of the build through."""
        replica = _Replica(spec)
        with self._lock:
            description = self._worker(replica, None).description
        self._replicas[spec.number] = replica
        replicas = {INLINE: ReplicaStatus(Phase.SERVING)}
        status = DeploymentStatus(description=description, serving=1, replicas=replicas)
        self.status = replace(
            self.status, deployments={**self.status.deployments, spec.number: status}
        )

    def close_deployment(self, spec: DeploymentSpec) -> None:
        if replica := self._replicas.get(spec.number):
            for worker in filter(None, list(replica.workers)):
                self.close_dedicated(worker)
        self._replicas.pop(spec.number, None)
        others = {n: s for n, s in self.status.deployments.items() if n != spec.number}
        self.status = replace(self.status, deployments=others)

    def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._waiting.setdefault(task.queue, {})[task] = None
            if task.may_start and task.may_start():
                self._carry_out(task)  # Otherwise the futures thread would run the call.

    def submit_soon(self, tasks: list[Task], can_wait: bool) -> None:
        self.submit(tasks)

    def take(self, task: Task, can_wait: bool) -> None:
        self._waiting.get(task.queue, {}).pop(task, None)

    def close_queue(self, task_queue: TaskQueue) -> None:
        self._waiting.pop(task_queue, None)

    def close_dedicated(self, worker: DedicatedWorker) -> None:
        for replica in list(self._replicas.values()):
            if closed := replica.workers.pop(worker, None):
                with self._lock:
                    closed.close()

    def attend_to(self, task_queue: TaskQueue) -> None:
        tasks = [task for task in list(self._waiting.get(task_queue, ())) if not task.may_start]
        if tasks:
            self._carry_out(min(tasks, key=lambda task: task.position))

    def _carry_out(self, task: Task) -> None:
        replica, dedicated = self._replicas.get(task.queue.replica_set.number), task.worker
        if replica is None:
            return  # The deployment has been closed, which the task's consumer will notice.
        if dedicated and dedicated.lost:
            outcome: ReceivedResult | Loss | None = dedicated.lost
        elif dedicated and dedicated.is_disposable:
            outcome = self._answer_in_fork(replica, task)
        else:
            # Ctrl-C would leave a stream at no known place, so its worker is lost until it answers.
            if dedicated:
                dedicated.lost = Loss(INLINE, "it was interrupted")
            with self._lock:
                outcome = self._worker(replica, dedicated).answer(task.request)
            if dedicated:
                dedicated.lost = None
        if outcome is not None:
            task.deliver(outcome)
            self.take(task, can_wait=False)

    def _answer_in_fork(self, replica: _Replica, task: Task) -> ReceivedResult | Loss | None:
        """Returns None while the fork is still at work.

        A fork answers rpcloader's own questions, so that a debugger stops only for the batches that
        the program has asked for.
        """

        def answer() -> bytes:
            unused = replica.workers.get(None)
            worker = unused if unused and not unused.is_used else self._worker(replica, task.worker)
            return pickle.dumps(replace(worker.answer(task.request), error=None))

        waiting = self._waiting.get(task.queue, {})
        with self._lock:
            fork = waiting[task] = waiting.get(task) or ForkedCall(answer)
        if not fork.has_answered(_FORK_WAIT_S):
            return None
        waiting[task] = None  # If Ctrl-C breaks off the read, a new fork must answer.
        pickled = fork.result()
        return pickle.loads(pickled) if pickled else Loss(INLINE, "an unknown cause", crashes=1)

    def renew_workers(self, spec: DeploymentSpec, on_ended: Callable[[], None]) -> None:
        replica = self._replicas.get(spec.number)
        if replica and None in replica.workers and replica.workers[None].is_used:
            with self._lock:
                replica.workers.pop(None).close()
        on_ended()

    def _worker(self, replica: _Replica, dedicated: DedicatedWorker | None) -> InlineWorker:
        worker = replica.workers.get(dedicated)
        if worker is None:
            worker = InlineWorker(replica.spec.steps, self._options.env, replica.states_as_built)
            replica.workers[dedicated], replica.states_as_built = worker, worker.states_as_built
        return worker

    def check_alive(self) -> None:
        if self.stopping.is_set():
            raise RpcLoaderError("the pool has been closed")

    def close(self) -> None:
        self.stopping.set()
        for replica in list(self._replicas.values()):
            self.close_deployment(replica.spec)
        self._waiting.clear()

    # With one node that can't fail, there is nothing to place, blame or look for.

    def complete_initial_nodes(self, spec: DeploymentSpec) -> None: ...

    def set_standard(self, spec: DeploymentSpec, sampled: Sampled) -> None: ...

    def blame_node(self, spec: DeploymentSpec, node: str, evidence: Evidence) -> None: ...

    def set_prefetch_factor(self, spec: DeploymentSpec, prefetch_factor: int | None) -> None: ...

    def locate(self, task: Task) -> list[str]:
        return []

    def find_stack(self, spec: DeploymentSpec) -> None: ...
