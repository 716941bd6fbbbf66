"""One version of one trainer's dataset on this node: its template, and its workers' processes."""

import itertools
import logging
import os
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from rpcloader.net import messages
from rpcloader.net.messages import HeldResult, InlinePayload, Message
from rpcloader.node.shared import commands
from rpcloader.node.shared.posix import describe_exit
from rpcloader.node.supervisor.children import ChildProcess, ChildProcesses
from rpcloader.node.supervisor.counters import Counters
from rpcloader.node.supervisor.fair_share import FairShare, ReplicaQueue, Usage
from rpcloader.node.supervisor.records import NodeAttempt, WorkerState
from rpcloader.node.supervisor.shared_memory import SharedRegion, SpareRegions, Upload
from rpcloader.node.supervisor.worker_group import (
    Abandon,
    Pipeline,
    Start,
    StartWorker,
    StopWorker,
    WorkerGroup,
)
from rpcloader.system.event_loop import EventLoop, Timer

logger = logging.getLogger(__name__)

_NEVER_STARTED = "a failure to fork (a limit on memory, processes or open files?)"


@dataclass
class Resources:
    """What all replicas on a node share."""

    event_loop: EventLoop
    children: ChildProcesses
    fair_share: FairShare
    spare_regions: SpareRegions = field(default_factory=SpareRegions)
    counters: Counters = field(default_factory=Counters)
    # FairShare picks an attempt from a queue, and the queue's replica then starts it.
    replicas: "dict[ReplicaQueue, NodeReplica]" = field(default_factory=dict)


class Client(Protocol):
    """The trainer's session, as a replica sees it."""

    usage: Usage
    compress: bool
    max_message_bytes: int

    def send(self, message: Message) -> None: ...
    def finished(
        self, attempt: NodeAttempt, done: commands.Done, region: SharedRegion | None
    ) -> None: ...
    def abandoned(self, attempt: NodeAttempt, reply: Message) -> None: ...
    def lost(self, replica: "NodeReplica", report: Message) -> None: ...
    def discard(self, upload: InlinePayload | Upload) -> None: ...


@dataclass
class _WorkerProcess:
    process: ChildProcess
    # A spare region that it may fill with the running attempt's result.
    lent_region: SharedRegion | None = None


class NodeReplica:
    """Builds the template, and carries out what its WorkerGroup decides.

    It is `ready` once the template has applied all steps. If the template fails or dies, the client
    is told that the replica is lost, and closes it.
    """

    def __init__(
        self,
        resources: Resources,
        client: Client,
        request: messages.OpenReplica,
        steps: list[InlinePayload | Upload],
        workers: int,
    ) -> None:
        self.number = request.replica
        self.queue = ReplicaQueue(client.usage, workers)
        self.template: ChildProcess | None = None
        self.ready = False
        self._node, self._client, self._request, self._steps = resources, client, request, steps
        self._group = WorkerGroup(resources.fair_share, self.queue, may_pipeline=request.eager)
        self._workers: dict[WorkerState, _WorkerProcess] = {}
        self._timer: tuple[float, Timer] | None = None
        self._serials = itertools.count()
        # Whether the trainer has more steps to send, and whether it has been asked for them.
        self._has_more, self.needs_steps = request.has_more, False
        self._closed = False
        resources.replicas[self.queue] = self

    # The template

    def build(self, parent: ChildProcess | None) -> None:
        if not self._request.isolated:
            self.template = self._node.children.fork(
                parent, self._template_reported, self._template_exited
            )
        self._await_uploads()

    def add_steps(self, steps: list[InlinePayload | Upload], has_more: bool) -> None:
        self._steps += steps
        self._has_more, self.needs_steps = has_more, False
        self._await_uploads()

    def _ask_for_steps(self) -> None:
        self.needs_steps = True
        self._client.send(messages.NeedSteps(self.number))

    def _await_uploads(self) -> None:
        if self._closed:
            return
        for step in self._steps:
            if isinstance(step, Upload) and not step.complete:
                step.when_complete(self._await_uploads)
                return
        if self.template:
            self._send_steps(self.template)
            self.template.send(commands.Describe(is_complete=not self._has_more))
        elif self._has_more:
            self._ask_for_steps()
        else:
            self._opened(None)

    def _send_steps(self, process: ChildProcess) -> None:
        for step in self._steps:
            payload, descriptors = _for_child(step)
            process.send(commands.ApplyStep(payload), descriptors)

    def _drop_steps(self) -> None:
        for step in self._steps:
            self._client.discard(step)
        self._steps = []

    def _template_reported(self, report: commands.Report) -> None:
        if isinstance(report, messages.Warned):
            self._client.send(report)
        elif isinstance(report, commands.StepsApplied):
            self._drop_steps()
            if report.failure:
                self._client.lost(self, messages.OpenFailed(self.number, report.failure))
            elif self._has_more:
                self._ask_for_steps()
            else:
                self._opened(report.outcome)

    def _opened(self, description: messages.Description | None) -> None:
        self.ready = True
        self._client.send(messages.Opened(self.number, self.queue.workers, description))
        if self._request.eager:
            self._group.start_all_workers()
            self._act()

    def _template_exited(self, code: int | None) -> None:
        started = self.template and self.template.pid and not self.template.lacked_descriptors
        reason = describe_exit(code) if started else _NEVER_STARTED
        logger.warning("a dataset's template process ended with %s", reason)
        self._node.counters.crashes += 1
        self._client.lost(self, messages.ReplicaLost(self.number, reason, not self.ready))

    # Events for the WorkerGroup

    def accept(self, attempt: NodeAttempt) -> None:
        self._group.accept(attempt, time.monotonic())
        if isinstance(attempt.request, Upload) and not attempt.request.complete:
            attempt.request.when_complete(lambda: self._group.enqueue(attempt, time.monotonic()))
        self._act()

    def start(self, attempt: NodeAttempt) -> None:
        self._group.start(attempt)
        self._act()

    def fill_pipelines(self, now: float) -> float:
        supplied_s = self._group.fill_pipelines(now)
        self._act()
        return supplied_s

    def cancel(self, attempt: NodeAttempt) -> None:
        self._group.cancel(attempt, time.monotonic())
        self._act()

    def hand_back_waiting(self) -> None:
        self._group.hand_back_waiting(time.monotonic())
        self._act()

    def close_dedicated(self, number: int) -> None:
        self._group.close_dedicated(number, time.monotonic())
        self._act()

    def close(self) -> None:
        self._closed = True
        self._group.close(time.monotonic())
        self._act()
        if self.template:
            self.template.kill()
        self._drop_steps()
        del self._node.replicas[self.queue]

    def _check_time(self) -> None:
        self._timer = None
        self._group.check_time(time.monotonic())
        self._act()

    def _retire(self, worker: WorkerState, reason: str, suspect: bool) -> None:
        self._group.retire(worker, reason, suspect, time.monotonic())
        self._act()

    def _worker_reported(self, worker: WorkerState, report: commands.Report) -> None:
        if isinstance(report, commands.Done):
            process = self._workers[worker].process
            if worker.running is None or worker.running.message.attempt != report.ready.attempt:
                self._retire(worker, "a reply out of turn (does the dataset fork?)", suspect=True)
            elif report.region_is_new and not process.has_descriptor:
                self._retire(worker, "too many open files (raise `ulimit -n`)", suspect=True)
            else:
                self._done(worker, worker.running, report)
        elif isinstance(report, messages.Warned):
            self._client.send(report)

    def _done(self, worker: WorkerState, attempt: NodeAttempt, done: commands.Done) -> None:
        child, now = self._workers[worker], time.monotonic()
        region, child.lent_region = child.lent_region, None
        if done.region_is_new:
            if region:
                os.close(region.fd)  # The user's code kept it, and the worker has let go of it.
            descriptor = child.process.take_descriptor()
            region = SharedRegion(child.process, done.region, descriptor)
        if region:
            region.size = done.region_bytes
            if attempt.is_cancelled or not isinstance(done.ready.result, HeldResult):
                self._node.spare_regions.put(region, now)
                region = None
        took_s = done.ready.timing.total_s
        self._node.counters.busy_s += took_s
        self._group.finished(worker, took_s, region.size if region else 0, now)
        if not attempt.is_cancelled:
            self._client.finished(attempt, done, region)
        self._act()

    def _worker_exited(self, worker: WorkerState, code: int | None) -> None:
        process = self._workers[worker].process
        pid = None if process.lacked_descriptors else process.pid
        reason = _NEVER_STARTED if pid is None else describe_exit(code)
        logger.warning("worker %s ended with %s", pid, reason)
        self._node.counters.crashes += 1
        could_not_fork = pid is None and worker.index is not None
        self._retire(worker, reason, suspect=not could_not_fork)
        if not could_not_fork:
            return
        # Rather than try for ever, make do with fewer.
        if self.queue.workers > 1:
            self.queue.workers -= 1
        else:
            self._client.lost(self, messages.ReplicaLost(self.number, reason, True))

    # Its actions

    def _act(self) -> None:
        actions = self._group.actions
        while actions:
            action = actions.popleft()
            if type(action) is Start:
                self._run(action.worker, action.attempt)
            elif type(action) is Pipeline:
                runs = [_run_command(each, False, 0)[0] for each in action.attempts]
                self._workers[action.worker].process.send_all(runs)
            elif type(action) is Abandon:
                self._client.abandoned(*action)
            elif type(action) is StartWorker:
                self._start_worker(action.worker)
            elif type(action) is StopWorker:
                self._stop_worker(*action)
        deadline = self._group.deadline
        if deadline is not None and (self._timer is None or deadline < self._timer[0]):
            if self._timer:
                self._timer[1].cancel()
            delay_s = deadline - time.monotonic()
            self._timer = deadline, self._node.event_loop.after(delay_s, self._check_time)

    def _run(self, worker: WorkerState, attempt: NodeAttempt) -> None:
        child = self._workers[worker]
        region = child.lent_region = self._node.spare_regions.take(child.process)
        number = region.number if region else 0
        child.process.send(*_run_command(attempt, self._client.compress, number))

    def _start_worker(self, worker: WorkerState) -> None:
        process = self._node.children.fork(
            self.template,
            partial(self._worker_reported, worker),
            partial(self._worker_exited, worker),
        )
        self._workers[worker] = _WorkerProcess(process)
        self._send_steps(process)
        limit, seed = self._client.max_message_bytes, (self._request.seed, next(self._serials))
        process.send(commands.BecomeWorker(worker.index, self.queue.workers, limit, seed))

    def _stop_worker(self, worker: WorkerState, reason: str) -> None:
        child = self._workers.pop(worker)
        logger.debug("stopping worker %s after %s", child.process.pid, reason)
        child.process.kill()
        self._node.spare_regions.forget(child.process)
        if child.lent_region:
            child.lent_region.close()


def _for_child(
    payload: InlinePayload | Upload,
) -> tuple[InlinePayload | commands.UploadedPayload, list[int]]:
    """What to put in a command, and the descriptors that go with it."""
    if isinstance(payload, Upload):
        return payload.stored, [payload.file.fd]
    return payload, []


def _run_command(
    attempt: NodeAttempt, compress: bool, region: int
) -> tuple[commands.RunAttempt, list[int]]:
    message, (request, descriptors) = attempt.message, _for_child(attempt.request)
    run = commands.RunAttempt(message.attempt, request, message.may_inline, compress, region)
    return run, descriptors
