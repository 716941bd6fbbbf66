"""One version of one trainer's dataset on this node: its template, its workers and their tasks."""

import logging
import os
import time
from dataclasses import replace
from functools import partial

from rpcloader.node import commands
from rpcloader.node.memory import Region, Upload
from rpcloader.node.processes import Process
from rpcloader.node.slots import Queue
from rpcloader.node.system import describe_exit
from rpcloader.node.work import Client, Resources, Work, Worker
from rpcloader.wire import messages
from rpcloader.wire.messages import Manifest, Message, Parcel
from rpcloader.wire.reactor import Timer

logger = logging.getLogger(__name__)

# A task that nobody wants any more gets this long, or a few usual tasks' time, to end by itself.
_STUCK_AFTER_S = 2.0
_STUCK_AFTER_TASKS = 4
_NEVER_STARTED = "a failure to fork (a limit on memory, processes or open files?)"
# Batches this quick cost less than waking two processes for each, so they are sent in convoys.
_QUICK_TASK_S = 0.001
_MAX_CONVOY = 24
_CONVOY_STALLED_S = 0.25


class Job:
    def __init__(
        self,
        resources: Resources,
        client: Client,
        request: messages.Open,
        steps: list[Parcel | Upload],
        workers: int,
    ) -> None:
        self.number = request.job
        self.queue = Queue(client.share, workers)
        self.template: Process | None = None
        self.ready = False
        self._node, self._client, self._request, self._steps = resources, client, request, steps
        self._pool: dict[int, Worker] = {}
        self._idle: list[Worker] = []
        self._lanes: dict[int, Worker] = {}
        self._unfinished: dict[Work, None] = {}
        self._usual_task_s = _QUICK_TASK_S
        self._convoy_timer: Timer | None = None
        self._closed = False

    def build(self, parent: Process | None) -> None:
        if not self._request.isolated:
            self.template = self._node.family.fork(
                parent, self._template_reported, self._template_exited
            )
        self._await_uploads()

    def _await_uploads(self) -> None:
        if self._closed:
            return
        for step in self._steps:
            if isinstance(step, Upload) and not step.complete:
                step.when_complete(self._await_uploads)
                return
        if self.template:
            self._send_steps(self.template)
            self.template.send(commands.Describe())
        else:
            self._opened(None)

    def _send_steps(self, process: Process) -> None:
        for step in self._steps:
            if isinstance(step, Upload):
                process.send(commands.Step(step.stored), [os.dup(step.file.fd)])
            else:
                process.send(commands.Step(step))

    def _drop_steps(self) -> None:
        for step in self._steps:
            if isinstance(step, Upload):
                self._client.discard(step)
        self._steps = []

    def _template_reported(self, report: commands.Report) -> None:
        if isinstance(report, messages.Warned):
            self._client.send(report)
        elif isinstance(report, commands.Built):
            self._drop_steps()
            if report.failure:
                self._client.lost(self, messages.OpenFailed(self.number, report.failure))
            else:
                self._opened(report.outcome)

    def _opened(self, description: messages.Description | None) -> None:
        self.ready = True
        self._client.send(messages.Opened(self.number, self.queue.workers, description))
        if self._request.eager:
            self._idle = [self._add_worker() for _ in range(self.queue.workers)][::-1]

    def _template_exited(self, code: int | None) -> None:
        reason = describe_exit(code) if self.template and self.template.pid else _NEVER_STARTED
        logger.warning("a dataset's template process ended with %s", reason)
        self._node.tally.crashes += 1
        self._client.lost(self, messages.JobLost(self.number, reason, not self.ready))

    def _add_worker(self) -> Worker:
        index = next(index for index in range(self.queue.workers) if index not in self._pool)
        worker = self._pool[index] = self._fork_worker(index)
        return worker

    def _fork_worker(self, index: int | None) -> Worker:
        worker = Worker(index)
        worker.process = self._node.family.fork(
            self.template,
            partial(self._worker_reported, worker),
            partial(self._worker_exited, worker),
        )
        self._send_steps(worker.process)
        limit = self._client.max_message_bytes
        worker.process.send(commands.Become(index, self.queue.workers, limit))
        return worker

    def accept(self, work: Work) -> None:
        self._unfinished[work] = None
        if lane := work.task.lane:
            if lane not in self._lanes:
                self._lanes[lane] = self._fork_worker(None)
            work.worker = self._lanes[lane]
            work.worker.backlog.append(work)
            if work.worker.death:
                self._end_lane(work.worker, work.worker.death)
                return
        if isinstance(work.request, Upload):
            work.request.when_complete(partial(self._enqueue, work))
        else:
            self._enqueue(work)

    def _enqueue(self, work: Work) -> None:
        arrived = isinstance(work.request, Parcel) or work.request.complete
        if work in self._unfinished and arrived:
            lane = work.worker
            if lane is None or (lane.work is None and lane.backlog[0] is work):
                self._node.slots.add(work, time.monotonic())

    def start(self, work: Work) -> None:
        if work.worker:
            work.worker.backlog.popleft()
        else:
            work.worker = self._idle.pop() if self._idle else self._add_worker()
        worker, task, request = work.worker, work.task, work.request
        worker.work = work
        region = worker.lent_region = self._node.spare_regions.take(worker.process)
        worker.process.send(
            commands.Run(
                task.attempt,
                request.stored if isinstance(request, Upload) else request,
                task.may_inline,
                self._client.coding,
                region.number if region else 0,
            ),
            [os.dup(request.file.fd)] if isinstance(request, Upload) else (),
        )

    def form_convoys(self) -> float:
        """Lines quick tasks up behind running ones. Returns how long all workers now have work."""
        slots = self._node.slots
        busy = [worker for worker in self._pool.values() if worker.work]
        if not self._request.eager or self._usual_task_s >= _QUICK_TASK_S or not busy:
            return 0.0
        stalled_before = time.monotonic() - _CONVOY_STALLED_S
        moving = [w for w in busy if w.work and (w.work.started_at or 0) > stalled_before]
        length = min(_MAX_CONVOY, -(-len(self.queue.pooled) // max(1, len(moving))))
        for worker in moving:
            runs: list[commands.Run] = []
            while len(runs) < length and len(worker.convoy) < _MAX_CONVOY:
                work = slots.next_in_sole_queue()
                if not isinstance(work, Work) or not isinstance(work.request, Parcel):
                    break
                slots.withdraw(work)
                work.worker = worker
                worker.convoy.append(work)
                task = work.task
                runs.append(commands.Run(task.attempt, work.request, task.may_inline, False, 0))
            if runs:
                worker.process.send_all(runs)
        if self._convoy_timer is None:
            self._convoy_timer = self._node.reactor.after(_CONVOY_STALLED_S, self._check_convoys)
        if slots.running > len(busy):
            return 0.0
        return min(len(worker.convoy) for worker in busy) * self._usual_task_s

    def _check_convoys(self) -> None:
        """Gives tasks that wait behind a slow one to the other workers."""
        self._convoy_timer, now = None, time.monotonic()
        for worker in self._pool.values() if self.queue.workers > 1 else ():
            if worker.work and now - (worker.work.started_at or now) > _CONVOY_STALLED_S:
                for work in [work for work in worker.convoy if not work.is_ghost]:
                    self._leave_convoy(work)
                    self._enqueue(work)
            elif worker.convoy and self._convoy_timer is None:
                self._convoy_timer = self._node.reactor.after(
                    _CONVOY_STALLED_S, self._check_convoys
                )

    def _leave_convoy(self, work: Work) -> None:
        assert work.worker
        convoy = work.worker.convoy
        convoy[convoy.index(work)] = replace(work, is_ghost=True)
        work.worker = None

    def _worker_reported(self, worker: Worker, report: commands.Report) -> None:
        if isinstance(report, commands.Done):
            if worker.work is None or worker.work.task.attempt != report.ready.attempt:
                self._retire(worker, "a reply out of turn (does the dataset fork?)", suspect=True)
            elif report.region_is_new and not worker.process.channel.has_descriptor:
                self._retire(worker, "too many open files (raise `ulimit -n`)", suspect=True)
            else:
                self._done(worker, report)
        elif isinstance(report, messages.Warned):
            self._client.send(report)

    def _done(self, worker: Worker, done: commands.Done) -> None:
        work, region, now = worker.work, worker.lent_region, time.monotonic()
        assert work
        worker.work = worker.lent_region = None
        if done.region_is_new:
            if region:
                os.close(region.fd)  # The user's code kept it, and the worker has let go of it.
            region = Region(worker.process, done.region, worker.process.channel.take_descriptor())
        if region:
            region.size = done.region_bytes
            if work.unwanted or not isinstance(done.ready.result, Manifest):
                self._node.spare_regions.put(region, now)
                region = None
        task_s = done.ready.timing.total_s
        self._usual_task_s += (task_s - self._usual_task_s) * 0.2
        self._node.tally.busy_s += task_s
        self._node.slots.finish(work, None if work.unwanted else region.size if region else 0, now)
        self._forget(work)
        if worker.convoy:
            following = worker.work = worker.convoy.popleft()
            self._node.slots.start(following, now)
            if following.is_ghost:
                self._unfinished[following] = None
                self.cancel(following)
        elif worker.index is not None:
            self._idle.append(worker)
        elif worker.backlog:
            self._enqueue(worker.backlog[0])
        if not work.unwanted:
            self._client.finished(work, done, region)
        elif not work.is_ghost:
            self._client.abandoned(work, messages.Returned(work.task.attempt))

    def _forget(self, work: Work) -> None:
        del self._unfinished[work]
        if work.stuck_timer:
            work.stuck_timer.cancel()
        if isinstance(work.request, Upload):
            self._client.discard(work.request)

    def _give_up(self, work: Work, reply: Message | None = None) -> None:
        if work.started_at is None:
            self._node.slots.withdraw(work)
        else:
            self._node.slots.finish(work, None, time.monotonic())
        self._forget(work)
        if not work.is_ghost:
            self._client.abandoned(work, reply or messages.Returned(work.task.attempt))

    def cancel(self, work: Work) -> None:
        if work.worker and work.started_at is None and not work.in_lane:
            self._leave_convoy(work)
        worker = work.worker
        if work.started_at is None:
            self._give_up(work)
            if worker:
                worker.backlog.remove(work)
                if worker.backlog:
                    self._enqueue(worker.backlog[0])
        elif not work.unwanted:
            assert worker
            work.unwanted = True
            patience_s = max(_STUCK_AFTER_S, _STUCK_AFTER_TASKS * self._usual_task_s)
            work.stuck_timer = self._node.reactor.after(
                patience_s, partial(self._replace_stuck, worker)
            )

    def hand_back_waiting(self) -> None:
        for work in [work for work in reversed(self._unfinished) if work.started_at is None]:
            self.cancel(work)

    def _replace_stuck(self, worker: Worker) -> None:
        logger.info("replacing worker %s, stuck on a task that nobody wants", worker.process.pid)
        self._retire(worker, "being stuck", suspect=False)

    def _worker_exited(self, worker: Worker, code: int | None) -> None:
        started = worker.process.pid is not None
        reason = describe_exit(code) if started else _NEVER_STARTED
        logger.warning("worker %s ended with %s", worker.process.pid, reason)
        self._node.tally.crashes += 1
        self._retire(worker, reason, suspect=started or worker.index is None)
        if started or worker.index is None:
            return
        # Rather than try for ever, make do with fewer.
        if self.queue.workers > 1:
            self.queue.workers -= 1
        else:
            self._client.lost(self, messages.JobLost(self.number, reason, True))

    def _retire(self, worker: Worker, reason: str, suspect: bool) -> None:
        worker.process.kill()
        self._node.spare_regions.forget(worker.process)
        if worker.lent_region:
            worker.lent_region.close()
        work, worker.work, worker.lent_region = worker.work, None, None
        if work:
            self._give_up(work, messages.Crashed(work.task.attempt, reason, suspect))
        for work in [work for work in worker.convoy if not work.is_ghost]:
            self._leave_convoy(work)
            self._enqueue(work)
        if worker.index is None:
            self._end_lane(worker, reason)
        else:
            del self._pool[worker.index]
            if worker in self._idle:
                self._idle.remove(worker)

    def _end_lane(self, worker: Worker, reason: str) -> None:
        worker.death = reason
        while worker.backlog:
            work = worker.backlog.popleft()
            self._give_up(work, messages.Crashed(work.task.attempt, reason, suspect=False))

    def close_lane(self, lane: int) -> None:
        if worker := self._lanes.pop(lane, None):
            self._retire(worker, "being closed", suspect=False)

    def close(self) -> None:
        self._closed = True
        for worker in [*self._pool.values(), *self._lanes.values()]:
            self._retire(worker, "the loss of its template process", suspect=False)
        self.hand_back_waiting()
        if self.template:
            self.template.kill()
        self._drop_steps()
