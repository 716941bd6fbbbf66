"""Decides what is computed where, and what is fetched when. Events and the time in, actions out.

A task is tried in numbered attempts, two at once at most. The first result wins, so each task is
done once however often it ran. An attempt goes COMPUTING -> READY -> TRANSFERRING, or ends at its
first step if the result is small enough to come with the report.

Three limits apply: a node's depth (see seating.py), a flow's window of sent but untaken tasks, and
the budget of bytes held here. A flow's due task is exempt from all three, so nothing deadlocks.
"""

from collections.abc import Hashable
from heapq import heappop, heappush

from rpcloader.trainer import seating
from rpcloader.trainer.work import (
    Action,
    Attempt,
    Flow,
    GiveUp,
    Loss,
    Order,
    Seat,
    Stage,
    Task,
    Verb,
)
from rpcloader.wire.messages import INLINE_BYTES

MAX_CRASHES = 3
# How far the window may grow, per worker, to keep fast nodes busy behind a slow one.
_MAX_EXTRA_WINDOW = 16


class Scheduler:
    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.flows: dict[Flow, None] = {}
        self.attempts: dict[Hashable, dict[int, Attempt]] = {}
        # When plan() wants to be called again even if nothing happens.
        self.deadline: float | None = None
        self._actions: list[Action] = []

    # Events from the consumer

    def submit(self, task: Task) -> None:
        flow, entry = task.flow, (task.position, task.number, task)
        self.flows[flow] = None
        heappush(flow.untaken, entry)
        if task.lane:
            flow.unsent_in_lanes.append(task)
        else:
            heappush(flow.unsent, entry)

    def take(self, task: Task) -> None:
        """The consumer has the task's result, or no longer wants it."""
        if task.taken:
            return
        task.taken = True
        self._finish(task)
        task.flow.active -= task.started
        self.held_bytes -= task.held_bytes
        task.held_bytes = 0
        task.outcome = None

    def close(self, flow: Flow) -> None:
        for _, _, task in flow.untaken:
            self.take(task)
        self._forget_flow(flow)

    # Events from the nodes

    def find(self, node: Hashable, number: int, stage: Stage) -> Attempt | None:
        attempt = self.attempts.get(node, {}).get(number)
        return attempt if attempt and attempt.stage is stage else None

    def ready(self, attempt: Attempt, size: int, inline: bool, task_s: float, now: float) -> bool:
        """True if this completes the task."""
        task, seat = attempt.task, attempt.seat
        if attempt.dropped:
            self._end(attempt)
            return False
        self._move(attempt, Stage.READY)
        attempt.size = size
        seat.has_served |= task.needs_slot
        if task.lane is None:
            seating.record(seat, task_s, now - attempt.sent_at)
        if inline:
            self._complete(attempt)
            return True
        for rival in [other for other in task.attempts if other is not attempt]:
            self._drop(rival)
        heappush(task.flow.unpulled, (task.position, attempt.number, attempt))
        return False

    def arrived(self, attempt: Attempt) -> bool:
        """True if this completes the task."""
        self._actions.append(Order(Verb.RELEASE, attempt))
        if attempt.dropped:
            self._end(attempt)
            return False
        self._complete(attempt)
        return True

    def rejected(self, attempt: Attempt) -> None:
        """The attempt can't be sent or received here, and the consumer is being told so."""
        task = attempt.task
        if attempt.stage is not Stage.COMPUTING:
            self._actions.append(Order(Verb.RELEASE, attempt))
        self._end(attempt)
        self._finish(task)

    def returned(self, attempt: Attempt, loss: Loss) -> None:
        """It never ran, so any task can be sent again."""
        self._failed(attempt, loss, may_retry=True)

    def crashed(self, attempt: Attempt, loss: Loss, suspect: bool) -> None:
        task = attempt.task
        if suspect and not attempt.dropped:
            task.crashes += 1
            loss = loss._replace(crashes=task.crashes)
        self._failed(attempt, loss, task.flow.retry)

    def node_lost(self, node: Hashable, loss: Loss) -> None:
        """Call it after dismissing the node's seats."""
        for attempt in list(self.attempts.get(node, {}).values()):
            self._failed(attempt, loss, attempt.task.flow.retry)
        self.attempts.pop(node, None)

    # Decisions

    def plan(self, now: float) -> list[Action]:
        self.deadline = None
        for flow in list(self.flows):
            untaken = flow.untaken
            while untaken and untaken[0][2].taken:
                heappop(untaken)
            if not untaken:
                self._forget_flow(flow)
                continue
            due = untaken[0][2]
            if flow.unpulled:
                self._pull(flow, due)
            if flow.unsent_in_lanes:
                self._send_to_lanes(flow, due, now)
            if flow.unsent:
                self._send_to_crew(flow, due, now)
            if due.attempts:
                self._hurry(due, now)
        actions, self._actions = self._actions, []
        return actions

    def _pull(self, flow: Flow, due: Task) -> None:
        while flow.unpulled:
            position, _, attempt = flow.unpulled[0]
            wanted = attempt in attempt.task.attempts
            if wanted and attempt.task is not due:
                # Leave room for the batches before it, or far-off ones would fill the budget.
                before = position - due.position if flow.ordered else 0
                held = max(self.held_bytes - attempt.held_bytes, before * attempt.size)
                if held + attempt.size > self.budget_bytes:
                    return
            heappop(flow.unpulled)
            if wanted:
                self._move(attempt, Stage.TRANSFERRING)
                self._hold(attempt, attempt.size)
                self._actions.append(Order(Verb.PULL, attempt))

    def _send_to_lanes(self, flow: Flow, due: Task, now: float) -> None:
        while flow.unsent_in_lanes:
            task = flow.unsent_in_lanes[0]
            lane = task.lane
            assert lane
            if not task.done:
                if lane.seat is None:
                    seating.place(lane, flow.crew)
                if lane.seat is None:
                    return
                if loss := lane.lost or lane.seat.lost:
                    self._give_up(task, loss)
                else:
                    self._send(task, lane.seat, task is due, now)
            flow.unsent_in_lanes.popleft()

    def _send_to_crew(self, flow: Flow, due: Task, now: float) -> None:
        crew = flow.crew
        while flow.unsent:
            task = flow.unsent[0][2]
            if not task.done:
                if task is not due and not task.started and not self._window_admits(flow, due):
                    return
                seat = seating.pick(crew)
                # Nodes may be full of later tasks that wait for memory until this one is taken.
                if seat is None and task is due and (task.started or flow.retry):
                    seat = seating.least_loaded(crew)
                if seat is None:
                    return
                self._send(task, seat, task is due, now)
            heappop(flow.unsent)

    def _window_admits(self, flow: Flow, due: Task) -> bool:
        crew = flow.crew
        if not flow.hedge:
            return True  # Calls: whoever made them has already decided how many.
        if crew.prefetch_factor is not None:
            return flow.active < crew.depth
        if flow.active < crew.depth + crew.workers + 2 + crew.extra_window:
            return True
        held_up = bool(due.attempts) and due.attempts[0].stage is Stage.COMPUTING
        if held_up and crew.idle and crew.extra_window < _MAX_EXTRA_WINDOW * crew.workers:
            crew.extra_window += 1
            return True
        return False

    def _hurry(self, due: Task, now: float) -> None:
        first, crew = due.attempts[0], due.flow.crew
        if first.stage is not Stage.COMPUTING:
            return
        if not first.urgent:
            first.urgent = True
            self._actions.append(Order(Verb.URGE, first))
        if not due.flow.hedge or due.lane or len(due.attempts) > 1 or not crew.idle:
            return
        late_at = first.sent_at + seating.late_after_s(crew)
        if now < late_at:
            self.deadline = min(late_at, self.deadline or late_at)
            return
        # Its own node will do: one worker there may be stuck while the others idle.
        seat = next((seat for seat in crew.idle if seat is not first.seat), first.seat)
        due.flow.duplicates += 1
        self._send(due, seat, True, now)

    # Bookkeeping

    def _send(self, task: Task, seat: Seat, urgent: bool, now: float) -> None:
        if not task.started:
            if task.may_start and not task.may_start():
                self._give_up(task, Loss("", "it was cancelled"))
                return
            task.started = True
            task.flow.active += 1
        attempt = Attempt(task, seat, now, urgent)
        if urgent or self.held_bytes + INLINE_BYTES <= self.budget_bytes // 2:
            attempt.may_inline = True
            self._hold(attempt, INLINE_BYTES)
        task.attempts.append(attempt)
        self.attempts.setdefault(seat.node, {})[attempt.number] = attempt
        seat.computing += 1
        seating.update_room(seat)
        self._actions.append(Order(Verb.SEND, attempt))

    def _move(self, attempt: Attempt, stage: Stage) -> None:
        seat = attempt.seat
        seat.computing -= attempt.stage is Stage.COMPUTING
        seat.transferring += (stage is Stage.TRANSFERRING) - (attempt.stage is Stage.TRANSFERRING)
        attempt.stage = stage
        seating.update_room(seat)

    def _hold(self, attempt: Attempt, size: int) -> None:
        self.held_bytes += size - attempt.held_bytes
        attempt.held_bytes = size

    def _end(self, attempt: Attempt) -> None:
        if attempt.stage is not Stage.READY:
            self._move(attempt, Stage.READY)
        self._hold(attempt, 0)
        del self.attempts[attempt.seat.node][attempt.number]
        if not attempt.dropped:
            attempt.task.attempts.remove(attempt)

    def _drop(self, attempt: Attempt) -> None:
        """It keeps its place on the node until that answers, so a frozen node gets no more."""
        if attempt.stage is not Stage.TRANSFERRING:
            self._actions.append(Order(Verb.RELEASE, attempt))
        attempt.task.attempts.remove(attempt)
        attempt.dropped = True
        if attempt.stage is Stage.READY:
            self._end(attempt)

    def _complete(self, attempt: Attempt) -> None:
        task = attempt.task
        self._end(attempt)
        self._finish(task)
        task.held_bytes = attempt.size
        self.held_bytes += attempt.size

    def _finish(self, task: Task) -> None:
        task.done = True
        while task.attempts:
            self._drop(task.attempts[0])

    def _failed(self, attempt: Attempt, loss: Loss, may_retry: bool) -> None:
        task = attempt.task
        self._end(attempt)
        if task.lane and not attempt.dropped:
            task.lane.lost = task.lane.lost or loss
        if attempt.dropped:
            return
        if task.lane or not may_retry or task.crashes >= MAX_CRASHES:
            self._give_up(task, loss)
        elif not task.attempts:
            task.flow.retries += 1
            heappush(task.flow.unsent, (task.position, task.number, task))

    def _give_up(self, task: Task, loss: Loss) -> None:
        self._finish(task)
        self._actions.append(GiveUp(task, loss))

    def _forget_flow(self, flow: Flow) -> None:
        self.flows.pop(flow, None)
        for queue in (flow.untaken, flow.unsent, flow.unpulled, flow.unsent_in_lanes):
            queue.clear()
