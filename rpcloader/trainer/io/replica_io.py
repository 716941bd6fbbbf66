"""Turns the rollouts' actions into messages, and the nodes' reports into their events."""

import secrets
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from rpcloader.errors import RpcLoaderError
from rpcloader.net import messages
from rpcloader.net.messages import Description, Fingerprint, InlinePayload
from rpcloader.payload import exceptions
from rpcloader.system.event_loop import EventLoop, Timer
from rpcloader.system.text import without_build
from rpcloader.trainer.io.node_link import NodeLink
from rpcloader.trainer.io.warning_queue import WarningQueue
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, Phase, Problem
from rpcloader.trainer.scheduling.deployments import Deployments
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReceivedResult,
    Task,
    TaskQueue,
    next_number,
)
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.scheduling.rollout import Replica, ReplicaCommand, Rollout, Warn
from rpcloader.trainer.scheduling.scheduler import Scheduler
from rpcloader.usercode.loading.machine import library_versions

_PROBE_WAIT_S = 15.0
_WAIT_FOR_FIRST_S = 2.0
# Steps go to a node in parts, so that neither side has to hold all of a long history at once.
_MAX_STEPS_AT_ONCE = 12
_MAX_STEP_BYTES_AT_ONCE = 32 << 20
_OWN_LIBRARIES = library_versions()

ReplicaReport = (
    messages.Opened
    | messages.Resized
    | messages.NeedSteps
    | messages.OpenFailed
    | messages.ReplicaLost
)


class _Probes(NamedTuple):
    tasks: list[Task]
    timer: Timer


class ReplicaIO:
    """Carries out what `Deployments` decides. It keeps only what awaits a node's answer."""

    def __init__(
        self,
        deployments: Deployments,
        scheduler: Scheduler,
        links: Mapping[ConnectedNode, NodeLink],
        event_loop: EventLoop,
        warning_queue: WarningQueue,
    ) -> None:
        self._deployments, self._scheduler, self._links = deployments, scheduler, links
        self._event_loop, self._warning_queue = event_loop, warning_queue
        self._probes: dict[Replica, _Probes] = {}
        # For each renewal's number, the nodes that have yet to answer and what to call after that.
        self._renewals: dict[int, tuple[set[NodeLink], Callable[[], None]]] = {}

    def renew_workers(self, spec: DeploymentSpec, on_ended: Callable[[], None]) -> None:
        rollout, number = self._deployments.rollouts.get(spec.number), next_number()
        replicas = rollout.replicas.values() if rollout else ()
        links = {self._links[replica.node] for replica in replicas if replica.load}
        for link in links:
            link.send(messages.RenewWorkers(spec.number, number))
        self._renewals[number] = links, on_ended
        self.workers_ended(None, number)

    def workers_ended(self, link: NodeLink | None, number: int | None = None) -> None:
        """Records a node's answer to one renewal. Without `number`, the node has been lost."""
        for each, (waiting, on_ended) in list(self._renewals.items()):
            if number in (None, each):
                waiting.discard(link)
                if not waiting:
                    del self._renewals[each]
                    on_ended()

    def act(self) -> None:
        actions = self._deployments.actions
        while actions:
            action = actions.popleft()
            if isinstance(action, Warn):
                self._warning_queue.warn(*action)
                continue
            command, replica = action
            if command is ReplicaCommand.STOP_PROBES:
                self._stop_probes(replica)
            elif command is ReplicaCommand.CLOSE:
                self._send(replica, messages.CloseReplica(replica.spec.number))
            elif not (rollout := self._rollout_of(replica)):
                continue  # The replica was closed, or its node lost, after the order was made.
            elif command is ReplicaCommand.OPEN:
                self._open(rollout, replica)
            elif command is ReplicaCommand.RETRY_LATER:
                self._later(replica.pause_s, replica, Rollout.retry)
            elif command is ReplicaCommand.WAIT_FOR_FIRST:
                self._later(_WAIT_FOR_FIRST_S, replica, lambda r, _: r.stop_waiting_for_first())
            elif replica.phase.is_probing:
                self._start_probes(replica)

    def handle(self, link: NodeLink, report: ReplicaReport) -> None:
        rollout = self._deployments.rollouts.get(report.replica)
        if rollout is None or (replica := rollout.replicas.get(link.node)) is None:
            return  # The report crossed our CloseReplica.
        if isinstance(report, messages.ReplicaLost):
            rollout.lost(replica, report.reason, report.while_building)
        elif isinstance(report, messages.Resized):
            rollout.resized(replica, report.workers)
        elif replica.phase is not Phase.OPENING:
            raise messages.ProtocolError(f"replica {report.replica} was not being opened")
        elif isinstance(report, messages.NeedSteps):
            steps = _take_steps(replica, link)
            link.send(messages.AddSteps(report.replica, steps, bool(replica.unsent_steps)))
        elif isinstance(report, messages.Opened):
            self._compare_libraries(link, report.description)
            rollout.opened(replica, report.workers, report.description)
        else:
            activity, failure = replica.spec.activity, report.failure
            make_error = partial(exceptions.restore, failure, link.name, link.executable, activity)
            rollout.failed(replica, Problem(f"{activity}: {failure.summary}", make_error))
        self._deployments.advance(link.node)
        self.act()

    def _send(self, replica: Replica, message: messages.Message) -> None:
        if link := self._links.get(replica.node):
            link.send(message)

    def _rollout_of(self, replica: Replica) -> Rollout | None:
        rollout = self._deployments.rollouts.get(replica.spec.number)
        return rollout if rollout and replica.node in rollout.replicas else None

    def _later(
        self, delay_s: float, replica: Replica, event: Callable[[Rollout, Replica], None]
    ) -> None:
        # A strong reference would keep a closed deployment's steps in memory until the timer fires.
        reference = weakref.ref(replica)

        def deliver() -> None:
            if (replica := reference()) and (rollout := self._rollout_of(replica)):
                event(rollout, replica)
                self._deployments.advance(replica.node)

        self._event_loop.after(delay_s, deliver)

    def _open(self, rollout: Rollout, replica: Replica) -> None:
        spec, link, parent = replica.spec, self._links[replica.node], replica.parent
        largest = max((step.size for step in replica.unsent_steps), default=0)
        if largest > link.max_message_bytes:
            text = messages.too_large(f"An upload to {link}", largest, link.max_message_bytes)
            rollout.failed(replica, Problem(text, partial(RpcLoaderError, text)))
            self._deployments.advance(link.node)
            return
        sharing = None if spec.isolated else spec.sharing
        link.send(
            messages.OpenReplica(
                spec.number,
                parent.number if parent else 0,
                [] if sharing else _take_steps(replica, link),  # A shared build needs none.
                spec.max_workers,
                spec.eager,
                spec.isolated,
                secrets.randbits(63),
                has_more=bool(replica.unsent_steps),
                build_key=sharing.build_key if sharing else "",
                rank_step=sharing.rank_step.inline() if sharing else None,
                log_levels=spec.log_levels,
                fast_paths=spec.fast_paths,
            )
        )

    def _compare_libraries(self, link: NodeLink, description: Description | None) -> None:
        for name, theirs in (description.libraries if description else {}).items():
            ours = _OWN_LIBRARIES.get(name, theirs)
            if without_build(ours) != without_build(theirs):
                self._warning_queue.warn(
                    f"a node has {name} {theirs} and the trainer {ours}, so batches may differ "
                    f"from local ones. First seen on {link}; install the same version there.",
                    topic=f"{name} {theirs}",
                )

    def _start_probes(self, replica: Replica) -> None:
        tasks = []
        for request in replica.spec.probes:
            deliver = partial(self._probe_answered, replica)
            queue = TaskQueue(replica.spec.replica_set, deliver, retry=False)
            worker = DedicatedWorker(load=replica.load)
            tasks.append(Task(queue, 0, request, worker, needs_slot=False))
            self._scheduler.submit(tasks[-1])
        timer = self._event_loop.after(_PROBE_WAIT_S, partial(self._probes_timed_out, replica))
        self._probes[replica] = _Probes(tasks, timer)

    def _stop_probes(self, replica: Replica) -> None:
        if probes := self._probes.pop(replica, None):
            probes.timer.cancel()
            for task in probes.tasks:
                assert task.worker
                self._scheduler.close(task.queue)
                close = messages.CloseDedicatedWorker(replica.spec.number, task.worker.number)
                self._send(replica, close)

    def _probe_answered(self, replica: Replica, _: Task) -> None:
        rollout, probes = self._rollout_of(replica), self._probes.get(replica)
        outcomes = [task.outcome for task in probes.tasks] if probes else [None]
        if rollout is None or None in outcomes:
            return
        first, second = map(_fingerprint_in, outcomes)
        rollout.probed(replica, Sampled(replica.node.name, first, second))
        self.act()

    def _probes_timed_out(self, replica: Replica) -> None:
        if rollout := self._rollout_of(replica):
            if len(rollout.replicas) > 1:
                self._warning_queue.warn(
                    f"{replica.node.name} took over {_PROBE_WAIT_S:g} s to load a few samples, so "
                    "they were not compared with other nodes'.",
                    topic=f"slow probe {replica.spec.records.number}",
                )
            rollout.probed(replica, None)
            self.act()


def _take_steps(replica: Replica, link: NodeLink) -> list[InlinePayload | int]:
    """Takes the replica's next few unsent steps, and at least one however large it is."""
    count, size = 0, 0
    for step in replica.unsent_steps[:_MAX_STEPS_AT_ONCE]:
        size += step.size
        if count and size > _MAX_STEP_BYTES_AT_ONCE:
            break
        count += 1
    taken, replica.unsent_steps = replica.unsent_steps[:count], replica.unsent_steps[count:]
    return [link.inline_or_upload(step.load()) for step in taken]


def _fingerprint_in(outcome: object) -> Fingerprint:
    if isinstance(outcome, ReceivedResult) and outcome.failure is None:
        return msgspec.msgpack.decode(outcome.head, type=Fingerprint)
    if isinstance(outcome, ReceivedResult) and outcome.failure:
        outcome = outcome.failure.summary
    return Fingerprint(None, {"all": outcome.reason if isinstance(outcome, Loss) else str(outcome)})
