"""Between the scheduler and the links: its actions become messages, and reports its events."""

import time
from functools import partial
from typing import cast

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer.link import Link
from rpcloader.trainer.scheduler import Scheduler
from rpcloader.trainer.transfers import Arrival, Download, sizes_of
from rpcloader.trainer.work import Attempt, GiveUp, Lane, Loss, Stage, Task, Verb
from rpcloader.wire import messages
from rpcloader.wire.buffers import Recycler
from rpcloader.wire.messages import Failure, Manifest, Parcel, too_large


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self.recycler = Recycler(scheduler.budget_bytes)
        self._scheduler = scheduler
        self._replan = False

    def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._scheduler.submit(task)

    def close_lane(self, lane: Lane) -> None:
        if seat := lane.seat:
            seat.lanes -= 1
            cast(Link, seat.node).send(messages.CloseLane(seat.crew.number, lane.number))

    def act(self, now: float) -> bool:
        """True if that changed something which the scheduler has yet to plan for."""
        self._replan = False
        for action in self._scheduler.plan(now):
            if isinstance(action, GiveUp):
                self._deliver(action.task, action.loss)
                self._replan = True
                continue
            verb, attempt = action
            link = cast(Link, attempt.seat.node)
            if not link.open:
                continue
            if verb is Verb.SEND:
                self._send(link, attempt)
            elif verb is Verb.URGE:
                link.send(messages.Urge(attempt.number))
            elif verb is Verb.PULL:
                self._pull(link, attempt)
            else:
                link.send(messages.Release(attempt.number))
        return self._replan

    def _send(self, link: Link, attempt: Attempt) -> None:
        task = attempt.task
        if task.request.size > link.max_message_bytes:
            text = too_large(f"An upload to {link}", task.request.size, link.max_message_bytes)
            self._reject(attempt, RpcLoaderError(text))
            return
        link.send(
            messages.Task(
                attempt.number,
                task.flow.crew.number,
                task.lane.number if task.lane else 0,
                link.stow(task.request),
                attempt.may_inline,
                attempt.urgent,
                task.needs_slot,
            )
        )

    def _pull(self, link: Link, attempt: Attempt) -> None:
        scheduler, report = self._scheduler, attempt.report
        self.recycler.limit(scheduler.budget_bytes - scheduler.held_bytes + attempt.size)
        allocate = attempt.task.flow.allocator or self.recycler
        try:
            download = Download(_arrival(link, attempt, report), report.result, allocate)
        except Exception as error:
            self._reject(attempt, error)
        else:
            link.pull(attempt.number, download, partial(self._arrived, attempt))

    def _arrived(self, attempt: Attempt, arrival: Arrival) -> None:
        if self._scheduler.arrived(attempt):
            self._deliver(attempt.task, arrival)

    def handle(
        self, link: Link, report: messages.Ready | messages.Crashed | messages.Returned
    ) -> None:
        attempt = self._scheduler.find(link, report.attempt, Stage.COMPUTING)
        if attempt is None:
            return  # A second reply to one attempt.
        if isinstance(report, messages.Ready):
            self._ready(link, attempt, report)
        elif isinstance(report, messages.Crashed):
            self._scheduler.crashed(attempt, Loss(link.name, report.reason), report.suspect)
        else:
            self._scheduler.returned(attempt, Loss(link.name, "it handed the work back"))

    def _ready(self, link: Link, attempt: Attempt, report: messages.Ready) -> None:
        result, task_s = report.result, report.timing.total_s
        if isinstance(result, Manifest):
            size, scratch = sizes_of(result)
            attempt.report = report
            self._scheduler.ready(attempt, size + scratch, False, task_s, time.monotonic())
            if size > link.max_message_bytes and not attempt.dropped:
                text = too_large(f"A result from {link}", size, link.max_message_bytes)
                self._reject(attempt, RpcLoaderError(text))
            return
        arrival = _arrival(link, attempt, report)
        if isinstance(result, Parcel):
            arrival.head, arrival.buffers = result.head, [*result.buffers]
            size = len(result.head) + sum(map(len, result.buffers))
            arrival.wire_bytes = arrival.decoded_bytes = size
        elif isinstance(result, Failure):
            arrival.failure = result
        if self._scheduler.ready(attempt, arrival.decoded_bytes, True, task_s, time.monotonic()):
            self._deliver(attempt.task, arrival)

    def _reject(self, attempt: Attempt, error: Exception) -> None:
        self._scheduler.rejected(attempt)
        self._deliver(attempt.task, error)
        self._replan = True

    def _deliver(self, task: Task, outcome: Arrival | Loss | Exception) -> None:
        if not task.taken:
            task.outcome = outcome
            task.flow.deliver(task)


def _arrival(link: Link, attempt: Attempt, report: messages.Ready) -> Arrival:
    return Arrival(link.name, link.executable, attempt.seat.workers, report.timing, report.mark)
