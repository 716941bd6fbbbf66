"""One version of one trainer's dataset on this node: its template, and its workers' processes."""

import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from rpcloader.net import messages
from rpcloader.net.messages import HeldResult, InlinePayload, Message, Timing
from rpcloader.node.shared import commands
from rpcloader.node.shared.posix import anonymous_file, describe_exit
from rpcloader.node.supervisor import descriptors
from rpcloader.node.supervisor.children import ChildProcess, ChildProcesses
from rpcloader.node.supervisor.scheduling.fair_share import FairShare, ReplicaQueue, Usage
from rpcloader.node.supervisor.scheduling.records import NodeAttempt, WorkerState
from rpcloader.node.supervisor.scheduling.slot_tuner import Memory, SlotTuner
from rpcloader.node.supervisor.scheduling.worker_group import (
    Abandon,
    EndDivision,
    Pipeline,
    Start,
    StartWorker,
    StopWorker,
    WorkerGroup,
)
from rpcloader.node.supervisor.shared_memory import SharedRegion, SpareRegions, Upload
from rpcloader.node.supervisor.template import Template, for_child
from rpcloader.system import limits
from rpcloader.system.event_loop import EventLoop, Timer
from rpcloader.system.processes import is_present, open_files

logger = logging.getLogger(__name__)

# A SampleBoard's offset counts its claimed samples, so moving it here stops the helpers.
_ALL_CLAIMED = 1 << 40
# A process that is stuck in the kernel, on a mount that hangs, may never exit.
_EXIT_WAIT_S = 0.5
_EXIT_POLL_S = 0.001
# At the lowest priority, 19, a worker on a busy node would hold its memory for many seconds more.
_EXIT_NICENESS = 10
_RATE_WINDOW_S = 5.0
_NEVER_STARTED = "a failure to fork (a limit on memory, processes or open files?)"


@dataclass
class Counters:
    """Totals since the launcher started, with enough of their history to give recent rates."""

    batches: int = 0
    samples: int = 0
    sent_bytes: int = 0
    crashes: int = 0
    busy_s: float = 0.0
    _history: deque[tuple[float, int, int]] = field(default_factory=deque)

    def note_time(self, now: float) -> None:
        self._history.append((now, self.samples, self.sent_bytes))
        while now - self._history[0][0] > _RATE_WINDOW_S:
            self._history.popleft()

    def rates(self, now: float) -> tuple[float, float]:
        """Returns the samples and the bytes a second over the last few seconds."""
        then, samples, sent_bytes = self._history[0]
        elapsed_s = max(now - then, 1e-3)
        return (self.samples - samples) / elapsed_s, (self.sent_bytes - sent_bytes) / elapsed_s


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
    # Whether the number of workers was left to the node.
    adapts: bool = False

    def __post_init__(self) -> None:
        cpus = self.fair_share.slots
        self.tuner = SlotTuner(cpus, descriptors.max_workers() // 2 if self.adapts else cpus)

    def tick(self, now: float) -> None:
        self.counters.note_time(now)
        if not self.adapts:
            return
        tuner, before = self.tuner, self.tuner.slots
        if self.replicas:
            limit_bytes = limits.memory_limit()
            tuner.decide(now, Memory(limit_bytes - limits.memory_free(), limit_bytes))
        else:
            tuner.reset(now)
        if tuner.slots != before:
            logger.info("running %d workers in place of %d", tuner.slots, before)
            for replica in list(self.replicas.values()):
                replica.resize(tuner.slots)
            sizes = (replica.queue.workers for replica in self.replicas.values())
            self.fair_share.slots = max([tuner.slots, *sizes])


class Client(Protocol):
    """The trainer's session, as a replica sees it."""

    number: int
    usage: Usage
    compress: bool
    max_message_bytes: int

    def send(self, message: Message) -> None: ...

    def relay(self, message: Message) -> None: ...

    def stack_file(self) -> int: ...
    def finished(
        self, attempt: NodeAttempt, done: commands.Done, region: SharedRegion | None
    ) -> None: ...
    def abandoned(self, attempt: NodeAttempt, reply: Message) -> None: ...
    def lost(self, replica: "NodeReplica", report: Message) -> None: ...
    def discard(self, upload: InlinePayload | Upload) -> None: ...


@dataclass
class _WorkerProcess:
    process: ChildProcess
    # A spare region that the worker may fill with the running attempt's result.
    lent_region: SharedRegion | None = None


class NodeReplica:
    """Builds a replica's template, and carries out what its WorkerGroup decides.

    The replica is `ready` once the template has applied all steps. If the template fails or dies,
    the client is told that the replica is lost, and closes it.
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
        self.template = Template(self, request, steps)
        self._node, self._client, self._request = resources, client, request
        self._group = WorkerGroup(resources.fair_share, self.queue, may_pipeline=request.eager)
        self._workers: dict[WorkerState, _WorkerProcess] = {}
        self._timer: tuple[float, Timer] | None = None
        self._serials = itertools.count()
        # The pids of workers that have been killed, and may still hold their files.
        self._exiting: list[int] = []
        # The SampleBoard of each divided attempt, and the helpers' work that is yet to be reported.
        self._boards: dict[NodeAttempt, int] = {}
        self._help: Timing | None = None
        resources.replicas[self.queue] = self

    @property
    def ready(self) -> bool:
        return self.template.built_at is not None

    def busiest_process(self) -> tuple[str, int | None]:
        """Describes the process that has been busy longest, and returns its pid too.

        That is the template while it builds, and afterwards the worker with the oldest request.
        """
        if not self.ready:
            process = self.template.process
            return "the process that builds the dataset", process.pid if process else None
        started = {w: w.running.started_at or 0.0 for w in self._workers if w.running}
        if not started:
            return "", None
        worker = min(started, key=started.__getitem__)
        busy_s, pid = time.monotonic() - started[worker], self._workers[worker].process.pid
        return f"worker {pid}, {busy_s:.0f} s into its request", pid

    # Calls from the template

    def fork(
        self,
        parent: ChildProcess | None,
        on_report: Callable[[commands.Report], None],
        on_exit: Callable[[int | None], None],
    ) -> ChildProcess:
        """Forks a process from outside this replica, and gives it this trainer's settings."""
        request = self._request
        process = self._node.children.fork(parent, self._client.number, on_report, on_exit)
        try:
            is_shared, has_fast_paths = bool(request.build_key), request.fast_paths != "off"
            attach = commands.Attach(request.log_levels, is_shared, has_fast_paths)
            process.send(attach, [self._client.stack_file()])
        except OSError as error:
            process.give_up(error)
        return process

    def siblings(self) -> Iterator[Template]:
        return (replica.template for replica in self._node.replicas.values())

    def tell_trainer(self, message: Message) -> None:
        self._client.relay(message)

    def discard(self, step: InlinePayload | Upload) -> None:
        self._client.discard(step)

    def template_failed(self, report: Message) -> None:
        self._client.lost(self, report)

    def template_built(self, description: messages.Description | None) -> None:
        self._group.may_divide = bool(description and description.divides_batches)
        self._client.send(messages.Opened(self.number, self.queue.workers, description))
        self._start_workers_if_eager()

    def template_exited(self, code: int | None) -> None:
        process = self.template.process
        started = process and process.pid and not process.lacked_descriptors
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

    def renew_workers(self, on_ended: Callable[[], None]) -> None:
        """Replaces the used workers, and calls `on_ended` once none of them holds a file."""
        self._group.retire_used_workers(time.monotonic())
        self._act()
        self._await_exits(on_ended, time.monotonic() + _EXIT_WAIT_S)

    def _await_exits(self, on_ended: Callable[[], None], until: float) -> None:
        self._exiting = list(filter(is_present, self._exiting))
        if self._exiting and time.monotonic() < until:
            self._node.event_loop.after(_EXIT_POLL_S, partial(self._await_exits, on_ended, until))
            return
        self._exiting.clear()
        on_ended()
        # Forking waits until now, since a template that is forking reaps no child. It waits a
        # moment longer, so that the answer to the trainer leaves first.
        self._node.event_loop.after(_EXIT_POLL_S, self._start_workers_if_eager)

    def _start_workers_if_eager(self) -> None:
        if self._request.eager and self.ready and self.queue in self._node.replicas:
            self._group.start_all_workers()
            self._act()

    def resize(self, workers: int) -> None:
        """Changes the number of workers, unless the trainer has asked for a certain number."""
        if not self._request.max_workers:
            self._group.resize(workers, time.monotonic())
            self._act()
            if self.ready:
                self._client.send(messages.Resized(self.number, workers))

    def close(self) -> None:
        self._group.close(time.monotonic())
        self._act()
        del self._node.replicas[self.queue]
        self.template.close()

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
        elif isinstance(report, messages.Warned | messages.Output):
            self._client.relay(report)

    def _done(self, worker: WorkerState, attempt: NodeAttempt, done: commands.Done) -> None:
        child, now = self._workers[worker], time.monotonic()
        region, child.lent_region = child.lent_region, None
        if done.region_is_new:
            if region:
                # The user's code kept this region, so the worker has made a new one.
                os.close(region.fd)
            descriptor = child.process.take_descriptor()
            region = SharedRegion(child.process, done.region, descriptor)
        if region:
            region.size = done.region_bytes
            if attempt.is_cancelled or not isinstance(done.ready.result, HeldResult):
                self._node.spare_regions.put(region, now)
                region = None
        self._account(attempt, done)
        self._group.finished(worker, done.ready.timing.total_s, region.size if region else 0, now)
        if attempt.is_awaited and not attempt.is_cancelled:
            self._client.finished(attempt, done, region)
        self._act()

    def _account(self, attempt: NodeAttempt, done: commands.Done) -> None:
        """Counts a worker's time. A helper may report late, so its time joins the next batch."""
        timing, queue = done.ready.timing, self.queue
        self._node.counters.busy_s += timing.total_s
        if attempt.helps:
            self._help = self._help or Timing()
            self._help.add_work(timing)
            return
        if self._group.may_divide:
            self._group.note_samples(timing.samples, done.loaded, timing.fetch_s)
        if self._help:
            timing.add_work(self._help)
            self._help = None
        if self._node.adapts and not self._request.max_workers:
            is_crowded = bool(queue.shared or queue.dedicated)
            self._node.tuner.note(attempt.started_at or 0.0, timing, is_crowded)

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
        # The replica makes do with one worker fewer, rather than try to fork for ever.
        if self.queue.workers > 1:
            self.queue.workers -= 1
            self._client.send(messages.Resized(self.number, self.queue.workers))
        else:
            self._client.lost(self, messages.ReplicaLost(self.number, reason, True))

    # The WorkerGroup's actions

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
            elif type(action) is EndDivision and action.attempt in self._boards:
                board = self._boards.pop(action.attempt)
                os.lseek(board, _ALL_CLAIMED, os.SEEK_SET)
                os.close(board)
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
        run, files = _run_command(attempt, self._client.compress, number)
        if attempt.is_divided:
            run.helps, board = attempt.helps is not None, self._board_of(attempt)
            run.is_divided, files = board is not None, [] if board is None else [board]
        child.process.send(run, files)

    def _board_of(self, attempt: NodeAttempt) -> int | None:
        """Returns a divided batch's SampleBoard, or None if its owner must load it all alone."""
        if attempt.helps is None:
            try:
                self._boards[attempt] = anonymous_file()
            except OSError as error:
                logger.warning("can't divide a batch: %s", error)
        return self._boards.get(attempt.helps or attempt)

    def _start_worker(self, worker: WorkerState) -> None:
        template = self.template.process
        listeners = partial(self._worker_reported, worker), partial(self._worker_exited, worker)
        if template:
            process = self._node.children.fork(template, self._client.number, *listeners)
        else:
            process = self.fork(None, *listeners)
            self.template.send_steps(process)
        self._workers[worker] = _WorkerProcess(process)
        limit, seed = self._client.max_message_bytes, (self._request.seed, next(self._serials))
        role = worker.index, self.queue.workers, limit, seed, self._request.fast_paths
        process.send(commands.BecomeWorker(*role))

    def _stop_worker(self, worker: WorkerState, reason: str, is_busy: bool) -> None:
        child = self._workers.pop(worker)
        logger.debug("stopping worker %s after %s", child.process.pid, reason)
        pid = child.process.pid
        is_awaited = is_busy or bool(pid and _may_hold_files(pid))
        if pid and not is_awaited:
            # Each exit takes milliseconds of CPU. Nobody waits for this one, and many of them at
            # once would keep the supervisor from answering the trainer.
            with suppress(ProcessLookupError, PermissionError):
                os.setpriority(os.PRIO_PROCESS, pid, _EXIT_NICENESS)
        child.process.kill()
        # A worker that has only just started may not have had a known pid until now.
        if is_awaited and child.process.pid:
            self._exiting = [*filter(is_present, self._exiting), child.process.pid]
        self._node.spare_regions.forget(child.process)
        if child.lent_region:
            child.lent_region.close()


def _may_hold_files(pid: int) -> bool:
    """Returns whether the process may have a file open, other than the launcher's own files."""
    files = open_files(pid)
    return files is None or bool(files and files - (open_files(os.getpid()) or set()))


def _run_command(
    attempt: NodeAttempt, compress: bool, region: int
) -> tuple[commands.RunAttempt, list[int]]:
    message, (request, files) = attempt.message, for_child(attempt.request)
    run = commands.RunAttempt(message.attempt, request, message.may_inline, compress, region)
    return run, files
