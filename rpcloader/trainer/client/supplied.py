"""What a supplier of nodes, such as an elastic pool's Member, may see of a pool's I/O thread."""

from typing import NamedTuple

from rpcloader.trainer.io.loop import IOLoop
from rpcloader.trainer.scheduling.deployment_spec import Phase


class NodeConditions(NamedTuple):
    # The nodes that have built every dataset that they can.
    ready: list[str]
    # The reason for each node that can't be reached or can't serve.
    troubles: dict[str, str]
    # Why some node refuses this process, if one does.
    refusal: str | None


class PoolView:
    """The state of one I/O thread's nodes. Any thread may use it."""

    def __init__(self, io_loop: IOLoop) -> None:
        self._io_loop = io_loop

    def is_closed(self) -> bool:
        return self._io_loop.stopping.is_set()

    def node_names(self) -> set[str]:
        return {node.name for node in self._io_loop.status.nodes}

    def has_connected_node(self) -> bool:
        return any(node.connected for node in self._io_loop.status.nodes)

    def warn(self, text: str) -> None:
        self._io_loop.warning_queue.warn(text)

    def node_conditions(self) -> NodeConditions:
        status = self._io_loop.status
        served = [d.replicas for d in status.deployments.values() if d.serving or d.arriving]
        ready, troubles, refusal = [], {}, None
        for node in status.nodes:
            replicas = [each[node.name] for each in served if node.name in each]
            left_out = [replica for replica in replicas if replica.phase is Phase.LEFT_OUT]
            serving = sum(replica.phase.serves for replica in replicas)
            refusal = str(node.refusal) if node.refusal and not node.listed else refusal
            if not node.connected:
                troubles[node.name] = f"{node.name} can't be reached: {node.state}"
            elif left_out and len(left_out) == len(served):
                troubles[node.name] = f"{node.name} is {left_out[0]}"
            elif serving + len(left_out) == len(served):
                ready.append(node.name)
        return NodeConditions(ready, troubles, refusal)
