"""The I/O thread of a pool whose nodes something else supplies, and what that supply may see."""

import os
from collections import Counter, deque
from typing import NamedTuple, Protocol

from rpcloader.net.addresses import WorkerList
from rpcloader.net.pool_options import PoolOptions
from rpcloader.trainer.io.loop import IOLoop
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, Phase
from rpcloader.trainer.scheduling.records import Task


class Supply(Protocol):
    """Brings nodes into one of the pool's announce folders, for as long as the I/O thread runs."""

    def start(self, io_loop: "SuppliedLoop") -> None: ...
    def check(self, io_loop: "SuppliedLoop") -> None:
        """Raises if waiting for nodes is in vain. Every wait calls it, so it must be quick."""

    def stop(self) -> None: ...


class NodeConditions(NamedTuple):
    # Those that have built every dataset that they can.
    ready: list[str]
    # Why each of those that can't be reached, or can't serve, is so.
    troubles: dict[str, str]
    # Why some node refuses this process, if one does.
    refusal: str | None


class SuppliedLoop(IOLoop):
    """An IOLoop whose nodes come from a Supply, which starts and stops with it.

    Its local node only stands in for the others, and so yields its CPUs to the trainer.
    """

    def __init__(self, workers: WorkerList, options: PoolOptions, supply: Supply) -> None:
        self._supply = supply
        # The dataset of each open deployment. All ranks number them alike, by first use.
        self._datasets: dict[int, int] = {}
        self._numbers: dict[tuple[int, int | None], int] = {}
        # The deployment of each result, on its way from the caller's thread to the supply's.
        self._taken: deque[int] = deque()
        self._busiest = 0
        super().__init__(workers, options)
        try:
            supply.start(self)
        except BaseException:
            self.close()
            raise

    def _run(self) -> None:
        if self.local:
            self.local.yields = True
        super()._run()

    def open_deployment(self, spec: DeploymentSpec) -> None:
        # The splits of one RemoteDataset share a history, but hardly a length.
        dataset = spec.history.number, spec.expected_length
        self._datasets[spec.number] = self._numbers.setdefault(dataset, len(self._numbers))
        super().open_deployment(spec)

    def close_deployment(self, spec: DeploymentSpec) -> None:
        self._datasets.pop(spec.number, None)
        super().close_deployment(spec)

    def take(self, task: Task, can_wait: bool) -> None:
        self._taken.append(task.queue.replica_set.number)
        super().take(task, can_wait)

    def check_alive(self) -> None:
        super().check_alive()
        self._supply.check(self)

    def close(self) -> None:
        super().close()
        if self.pid == os.getpid():
            self._supply.stop()

    def busiest_dataset(self) -> int:
        """The one of which most results were taken since the last call, or else as then."""
        taken = [self._taken.popleft() for _ in range(len(self._taken))]
        for deployment, _ in Counter(taken).most_common(1):
            self._busiest = self._datasets.get(deployment, self._busiest)
        return self._busiest

    def node_conditions(self) -> NodeConditions:
        status = self.status
        served = [d.replicas for d in status.deployments.values() if d.serving or d.arriving]
        ready, troubles, refusal = [], {}, None
        for node in status.nodes:
            replicas = [each[node.name] for each in served if node.name in each]
            left_out = [replica for replica in replicas if replica.phase is Phase.LEFT_OUT]
            serving = sum(replica.phase is Phase.SERVING for replica in replicas)
            refusal = str(node.refusal) if node.refusal and not node.listed else refusal
            if not node.connected:
                troubles[node.name] = f"{node.name} can't be reached: {node.state}"
            elif left_out and len(left_out) == len(served):
                troubles[node.name] = f"{node.name} is {left_out[0]}"
            elif serving + len(left_out) == len(served):
                ready.append(node.name)
        return NodeConditions(ready, troubles, refusal)
