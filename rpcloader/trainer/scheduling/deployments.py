"""Decides which template each deployment is forked from, and when a deployment may be closed."""

from collections import deque

from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, Phase
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.scheduling.rollout import (
    Replica,
    ReplicaAction,
    ReplicaCommand,
    ReplicaOrder,
    Rollout,
)
from rpcloader.trainer.step_storage import Step

_NOT_YET_BUILT = (Phase.WAITING, Phase.OPENING)


class Deployments:
    """Gives every connected node a replica of every open deployment. Orders go to `actions`.

    A deployment whose steps begin with all those of another is forked from that parent's template.
    So the child waits until the parent is built, and the parent stays open until it is forked.
    """

    def __init__(self) -> None:
        self.actions: deque[ReplicaAction] = deque()
        # The rollouts by their deployment's number, oldest first.
        self.rollouts: dict[int, Rollout] = {}
        self._nodes: dict[ConnectedNode, None] = {}

    def open(self, spec: DeploymentSpec) -> None:
        rollout = self.rollouts[spec.number] = Rollout(spec, self.actions.append)
        for node in self._nodes:
            rollout.add(node)
        self._advance_all()

    def close(self, spec: DeploymentSpec) -> None:
        if rollout := self.rollouts.get(spec.number):
            rollout.closing = True
            self._advance_all()

    def set_standard(self, spec: DeploymentSpec, sampled: Sampled) -> None:
        if rollout := self.rollouts.get(spec.number):
            rollout.set_standard(sampled)

    def node_joined(self, node: ConnectedNode) -> None:
        self._nodes[node] = None
        for rollout in self.rollouts.values():
            if not rollout.closing:
                rollout.add(node)
        self.advance(node)

    def node_left(self, node: ConnectedNode, reason: str) -> None:
        self._nodes.pop(node, None)
        for rollout in self.rollouts.values():
            rollout.remove(node, reason)
        self._forget_closed()

    def advance(self, node: ConnectedNode) -> None:
        """Opens and closes the node's replicas where possible. Call it after one has changed."""
        here = [(r, r.replicas[node]) for r in self.rollouts.values() if node in r.replicas]
        for index, (rollout, replica) in enumerate(here):
            if replica.phase is Phase.WAITING and not rollout.closing:
                parent = _nearest_ancestor(rollout.spec, here[:index])
                replica.parent = parent.spec if parent else None
                replica.unsent_steps = _steps_after(rollout.spec, replica.parent)
                if parent is None or parent.phase not in _NOT_YET_BUILT:
                    rollout.open(replica)
        needed = {
            replica.parent
            for rollout, replica in here
            if replica.phase in _NOT_YET_BUILT and not rollout.closing
        }
        for rollout, replica in here:
            if rollout.closing and rollout.spec not in needed:
                rollout.remove(node, "it was closed")
                self.actions.append(ReplicaOrder(ReplicaCommand.CLOSE, replica))
        self._forget_closed()

    def awaited_build(self, spec: DeploymentSpec) -> Replica | None:
        """Finds a replica that is being built, of this deployment or of a parent that it awaits."""
        rollout = self.rollouts.get(spec.number)
        for replica in rollout.replicas.values() if rollout else ():
            if replica.phase is Phase.OPENING:
                return replica
            if replica.phase is Phase.WAITING and replica.parent:
                return self.awaited_build(replica.parent)
        return None

    def _advance_all(self) -> None:
        for node in self._nodes:
            self.advance(node)
        self._forget_closed()

    def _forget_closed(self) -> None:
        for number, rollout in list(self.rollouts.items()):
            if rollout.closing and not rollout.replicas:
                del self.rollouts[number]


def _nearest_ancestor(
    spec: DeploymentSpec, earlier: list[tuple[Rollout, Replica]]
) -> Replica | None:
    """Finds the replica whose template has most of this deployment's steps applied already."""
    ancestors = [
        replica
        for rollout, replica in earlier
        if replica.phase is not Phase.LEFT_OUT
        and not (rollout.closing and replica.phase is Phase.WAITING)
        and not (spec.isolated or replica.spec.isolated)
        and _descends_from(spec, replica.spec)
    ]
    return min(ancestors, key=lambda replica: len(_steps_after(spec, replica.spec)), default=None)


def _descends_from(spec: DeploymentSpec, other: DeploymentSpec) -> bool:
    is_shortcut = spec.shortcut is not None and spec.shortcut[0] == other.number
    return is_shortcut or spec.steps[: len(other.steps)] == other.steps


def _steps_after(spec: DeploymentSpec, parent: DeploymentSpec | None) -> tuple[Step, ...]:
    if parent and spec.shortcut and spec.shortcut[0] == parent.number:
        return spec.shortcut[1]
    return spec.steps[len(parent.steps) :] if parent else spec.steps
