"""Decides what is computed where, and what is fetched when. Events and the time in, actions out.

A task is tried in numbered attempts, two at once at most. The first result wins, so each task is
done once however often it ran. An attempt goes COMPUTING -> READY -> TRANSFERRING, or ends at its
first step if the result is small enough to come with the report.

Three limits apply: a replica's depth (see placement.py), a queue's window of sent but untaken
tasks, and the budget of bytes held here. A queue's due task, the one that its consumer needs next,
is exempt from all three, so nothing deadlocks.
"""

from collections.abc import Hashable
from heapq import heappop, heappush

from rpcloader.net.messages import INLINE_BYTES
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.records import (
    Action,
    Attempt,
    GiveUp,
    Loss,
    Order,
    ReplicaLoad,
    Stage,
    Task,
    TaskQueue,
    Verb,
)

MAX_CRASHES = 3
# How far the window may grow, per worker, to keep fast nodes busy behind a slow one.
_MAX_EXTRA_WINDOW = 16


class Scheduler:
    """Each submitted task is completed or given up exactly once, unless it is taken first.

    `held_bytes` counts results that are here or on their way, from the pull until they are taken.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.queues: dict[TaskQueue, None] = {}
        self.attempts: dict[Hashable, dict[int, Attempt]] = {}
        # When plan() wants to be called again even if nothing happens.
        self.deadline: float | None = None
        self._actions: list[Action] = []

    # Events from the consumer

    def submit(self, task: Task) -> None:
        queue, entry = task.queue, (task.position, task.number, task)
        self.queues[queue] = None
        heappush(queue.untaken, entry)
        if task.worker:
            queue.unsent_dedicated.append(task)
        else:
            heappush(queue.unsent, entry)

    def take(self, task: Task) -> None:
        """The consumer has the task's result, or no longer wants it."""
        if task.taken:
            return
        task.taken = True
        self._finish(task)
        task.queue.active -= task.started
        self.held_bytes -= task.held_bytes
        task.held_bytes = 0
        task.outcome = None

    def close(self, queue: TaskQueue) -> None:
        for _, _, task in queue.untaken:
            self.take(task)
        self._forget_queue(queue)

    # Events from the nodes

    def find(self, node: Hashable, number: int, stage: Stage) -> Attempt | None:
        attempt = self.attempts.get(node, {}).get(number)
        return attempt if attempt and attempt.stage is stage else None

    def ready(self, attempt: Attempt, size: int, inline: bool, task_s: float, now: float) -> bool:
        """True if this completes the task."""
        task, replica = attempt.task, attempt.replica
        if attempt.dropped:
            self._end(attempt)
            return False
        self._move(attempt, Stage.READY)
        attempt.size = size
        replica.has_served |= task.needs_slot
        if task.worker is None:
            placement.record(replica, task_s, now - attempt.sent_at)
        if inline:
            self._complete(attempt)
            return True
        for rival in [other for other in task.attempts if other is not attempt]:
            self._drop(rival)
        heappush(task.queue.unpulled, (task.position, attempt.number, attempt))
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
        self._failed(attempt, loss, task.queue.retry)

    def node_lost(self, node: Hashable, loss: Loss) -> None:
        """Call it after dismissing the node's replicas."""
        for attempt in list(self.attempts.get(node, {}).values()):
            self._failed(attempt, loss, attempt.task.queue.retry)
        self.attempts.pop(node, None)

    # Decisions

    def plan(self, now: float) -> list[Action]:
        self.deadline = None
        for queue in list(self.queues):
            untaken = queue.untaken
            while untaken and untaken[0][2].taken:
                heappop(untaken)
            if not untaken:
                self._forget_queue(queue)
                continue
            due = untaken[0][2]
            if queue.unpulled:
                self._pull(queue, due)
            if queue.unsent_dedicated:
                self._send_to_dedicated(queue, due, now)
            if queue.unsent:
                self._send_to_any(queue, due, now)
            if due.attempts:
                self._hurry(due, now)
        actions, self._actions = self._actions, []
        return actions

    def _pull(self, queue: TaskQueue, due: Task) -> None:
        while queue.unpulled:
            position, _, attempt = queue.unpulled[0]
            wanted = attempt in attempt.task.attempts
            if wanted and attempt.task is not due:
                # Leave room for the batches before it, or far-off ones would fill the budget.
                before = position - due.position if queue.ordered else 0
                held = max(self.held_bytes - attempt.held_bytes, before * attempt.size)
                if held + attempt.size > self.budget_bytes:
                    return
            heappop(queue.unpulled)
            if wanted:
                self._move(attempt, Stage.TRANSFERRING)
                self._hold(attempt, attempt.size)
                self._actions.append(Order(Verb.PULL, attempt))

    def _send_to_dedicated(self, queue: TaskQueue, due: Task, now: float) -> None:
        while queue.unsent_dedicated:
            task = queue.unsent_dedicated[0]
            worker = task.worker
            assert worker
            if not task.done:
                if worker.replica is None:
                    placement.place(worker, queue.replica_set)
                if loss := worker.lost or (worker.replica and worker.replica.lost):
                    self._give_up(task, loss)
                elif worker.replica is None:
                    return
                else:
                    self._send(task, worker.replica, task is due, now)
            queue.unsent_dedicated.popleft()

    def _send_to_any(self, queue: TaskQueue, due: Task, now: float) -> None:
        replica_set = queue.replica_set
        while queue.unsent:
            task = queue.unsent[0][2]
            if not task.done:
                if task is not due and not task.started and not self._window_admits(queue, due):
                    return
                replica = placement.pick(replica_set)
                # Nodes may be full of later tasks that wait for memory until this one is taken.
                if replica is None and task is due and (task.started or queue.retry):
                    replica = placement.least_loaded(replica_set)
                if replica is None:
                    return
                self._send(task, replica, task is due, now)
            heappop(queue.unsent)

    def _window_admits(self, queue: TaskQueue, due: Task) -> bool:
        replica_set = queue.replica_set
        if not queue.hedge:
            return True  # Calls: whoever made them has already decided how many.
        if replica_set.prefetch_factor is not None:
            return queue.active < replica_set.depth
        if queue.active < replica_set.depth + replica_set.workers + 2 + replica_set.extra_window:
            return True
        held_up = bool(due.attempts) and due.attempts[0].stage is Stage.COMPUTING
        if (
            held_up
            and replica_set.idle
            and replica_set.extra_window < _MAX_EXTRA_WINDOW * replica_set.workers
        ):
            replica_set.extra_window += 1
            return True
        return False

    def _hurry(self, due: Task, now: float) -> None:
        first, replica_set = due.attempts[0], due.queue.replica_set
        if first.stage is not Stage.COMPUTING:
            return
        if not first.urgent:
            first.urgent = True
            self._actions.append(Order(Verb.PRIORITIZE, first))
        if not due.queue.hedge or due.worker or len(due.attempts) > 1 or not replica_set.idle:
            return
        late_at = first.sent_at + placement.late_after_s(replica_set)
        if now < late_at:
            self.deadline = min(late_at, self.deadline or late_at)
            return
        # Its own node will do: one worker there may be stuck while the others idle.
        replica = next(
            (replica for replica in replica_set.idle if replica is not first.replica), first.replica
        )
        due.duplicates += 1
        self._send(due, replica, True, now)

    # Bookkeeping

    def _send(self, task: Task, replica: ReplicaLoad, urgent: bool, now: float) -> None:
        if not task.started:
            if task.may_start and not task.may_start():
                self._give_up(task, Loss("", "it was cancelled"))
                return
            task.started = True
            task.queue.active += 1
        attempt = Attempt(task, replica, now, urgent)
        if urgent or self.held_bytes + INLINE_BYTES <= self.budget_bytes // 2:
            attempt.may_inline = True
            self._hold(attempt, INLINE_BYTES)
        task.attempts.append(attempt)
        self.attempts.setdefault(replica.node, {})[attempt.number] = attempt
        replica.computing += 1
        placement.update_room(replica)
        self._actions.append(Order(Verb.SEND, attempt))

    def _move(self, attempt: Attempt, stage: Stage) -> None:
        replica = attempt.replica
        replica.computing -= attempt.stage is Stage.COMPUTING
        replica.transferring += (stage is Stage.TRANSFERRING) - (
            attempt.stage is Stage.TRANSFERRING
        )
        attempt.stage = stage
        placement.update_room(replica)

    def _hold(self, attempt: Attempt, size: int) -> None:
        self.held_bytes += size - attempt.held_bytes
        attempt.held_bytes = size

    def _end(self, attempt: Attempt) -> None:
        if attempt.stage is not Stage.READY:
            self._move(attempt, Stage.READY)
        self._hold(attempt, 0)
        del self.attempts[attempt.replica.node][attempt.number]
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
        if task.worker and not attempt.dropped:
            task.worker.lost = task.worker.lost or loss
        if attempt.dropped:
            return
        if task.worker or not may_retry or task.crashes >= MAX_CRASHES:
            self._give_up(task, loss)
        elif not task.attempts:
            task.retries += 1
            heappush(task.queue.unsent, (task.position, task.number, task))

    def _give_up(self, task: Task, loss: Loss) -> None:
        self._finish(task)
        self._actions.append(GiveUp(task, loss))

    def _forget_queue(self, queue: TaskQueue) -> None:
        self.queues.pop(queue, None)
        for entries in (queue.untaken, queue.unsent, queue.unpulled, queue.unsent_dedicated):
            entries.clear()
