"""Turns the scheduler's actions into messages, and the nodes' reports into its events."""

import time
from collections.abc import Mapping
from functools import partial

from rpcloader.errors import RpcLoaderError
from rpcloader.net import messages
from rpcloader.net.messages import Failure, HeldResult, InlinePayload, too_large
from rpcloader.payload.buffers.allocators import Recycler
from rpcloader.trainer.io.data_connection import Download, sizes_of
from rpcloader.trainer.io.node_link import NodeLink
from rpcloader.trainer.io.warning_queue import WarningQueue
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import (
    Attempt,
    AttemptStage,
    DedicatedWorker,
    GiveUp,
    Loss,
    ReceivedResult,
    ReplicaSet,
    Rested,
    Task,
    Verb,
)
from rpcloader.trainer.scheduling.scheduler import Scheduler


class TaskIO:
    """Carries out the scheduler's plan, and delivers each task's outcome. It decides nothing."""

    def __init__(
        self,
        scheduler: Scheduler,
        links: Mapping[ConnectedNode, NodeLink],
        warning_queue: WarningQueue,
    ) -> None:
        self.recycler = Recycler(scheduler.budget_bytes)
        self._scheduler, self._links, self._warning_queue = scheduler, links, warning_queue
        self._replan = False

    def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._scheduler.submit(task)

    def close_dedicated(self, worker: DedicatedWorker) -> None:
        if (load := placement.unplace(worker)) and (link := self._links.get(load.node)):
            link.send(messages.CloseDedicatedWorker(load.replica_set.number, worker.number))

    def blame_node(self, replica_set: ReplicaSet, node: str, evidence: Evidence) -> None:
        now = time.monotonic()
        self._scheduler.blame_node(replica_set, node, evidence, now, now)

    def act(self, now: float) -> bool:
        """Carries out one plan. Returns whether the scheduler must plan again at once."""
        self._replan = False
        for action in self._scheduler.plan(now):
            if isinstance(action, GiveUp):
                action.task.deliver(action.outcome)
                self._replan = True
                continue
            if isinstance(action, Rested):
                self._warn_of_rest(action)
                self._replan = True
                continue
            verb, attempt = action
            link = self._links.get(attempt.load.node)
            if link is None:
                continue
            if verb is Verb.SEND:
                self._send(link, attempt)
            elif verb is Verb.PRIORITIZE:
                link.send(messages.Prioritize(attempt.number))
            elif verb is Verb.PULL:
                self._pull(link, attempt)
            else:
                link.send(messages.Release(attempt.number))
        return self._replan

    def _warn_of_rest(self, rested: Rested) -> None:
        node = rested.health.node
        text = (
            f"{node} is rested: {rested.reason} that other nodes could do. It gets no work for "
            "now, and is tried again with growing pauses. Check its files, memory and network."
        )
        self._warning_queue.warn(text, f"rested {rested.health.records.number}", node)

    def _send(self, link: NodeLink, attempt: Attempt) -> None:
        task = attempt.task
        if task.request.size > link.max_message_bytes:
            text = too_large(f"An upload to {link}", task.request.size, link.max_message_bytes)
            self._reject(attempt, RpcLoaderError(text))
            return
        link.send(
            messages.SubmitAttempt(
                attempt.number,
                task.queue.replica_set.number,
                task.worker.number if task.worker else 0,
                link.inline_or_upload(task.request),
                attempt.may_inline,
                attempt.urgent,
                task.needs_slot,
            )
        )

    def _pull(self, link: NodeLink, attempt: Attempt) -> None:
        scheduler, report = self._scheduler, attempt.report
        assert report and isinstance(report.result, HeldResult)
        self.recycler.limit(scheduler.budget_bytes - scheduler.held_bytes + attempt.size)
        allocators = attempt.task.queue.allocator or self.recycler, self.recycler
        try:
            download = Download(_received(link, attempt, report), report.result, *allocators)
        except Exception as error:
            self._reject(attempt, error)
        else:
            link.pull(attempt.number, download, partial(self._arrived, attempt))

    def _arrived(self, attempt: Attempt, received: ReceivedResult) -> None:
        if self._scheduler.arrived(attempt, received.transfer_s, time.monotonic()):
            attempt.task.deliver(received)

    def handle(
        self, link: NodeLink, report: messages.Ready | messages.Crashed | messages.Returned
    ) -> None:
        attempt = self._scheduler.find(link.node, report.attempt, AttemptStage.COMPUTING)
        if attempt is None:
            return  # The node has answered this attempt before.
        if isinstance(report, messages.Ready):
            self._ready(link, attempt, report)
        elif isinstance(report, messages.Crashed):
            loss = Loss(link.name, report.reason)
            self._scheduler.crashed(attempt, loss, report.suspect, time.monotonic())
        else:
            self._scheduler.returned(attempt, Loss(link.name, "it handed the work back"))

    def _ready(self, link: NodeLink, attempt: Attempt, report: messages.Ready) -> None:
        result, times = report.result, (report.timing.total_s, link.round_trip_s)
        if isinstance(result, HeldResult):
            size, extra = sizes_of(result, is_pinned=attempt.task.queue.allocator is not None)
            self._scheduler.ready(attempt, size + extra, *times, report, time.monotonic())
            if size > link.max_message_bytes and not attempt.dropped:
                text = too_large(f"A result from {link}", size, link.max_message_bytes)
                self._reject(attempt, RpcLoaderError(text))
            return
        received = _received(link, attempt, report)
        if isinstance(result, InlinePayload):
            received.head, received.buffers = result.head, [*result.buffers]
            size = len(result.head) + sum(map(len, result.buffers))
            received.wire_bytes = received.decoded_bytes = size
        elif isinstance(result, Failure):
            received.failure = result
            self._scheduler.raised(attempt, received, time.monotonic())
            return
        if self._scheduler.ready(attempt, received.decoded_bytes, *times, None, time.monotonic()):
            attempt.task.deliver(received)

    def _reject(self, attempt: Attempt, error: Exception) -> None:
        self._scheduler.rejected(attempt)
        attempt.task.deliver(error)
        self._replan = True


def _received(link: NodeLink, attempt: Attempt, report: messages.Ready) -> ReceivedResult:
    return ReceivedResult(
        link.name,
        link.executable,
        attempt.load.workers,
        report.timing,
        report.stream_report,
        round_trip_s=link.round_trip_s,
    )
