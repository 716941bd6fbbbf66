"""Decides what is computed where, and what is fetched when. Events and the time in, actions out.

A task is tried in numbered attempts. The first result wins, so each task is done once however often
it ran. An attempt goes COMPUTING -> READY -> TRANSFERRING, or ends at its first step if the result
is small enough to come with the report.

Three limits apply: a replica's depth (see placement.py), a queue's window of sent but untaken
tasks, and the budget of bytes held here. A queue's due task, the one that its consumer needs next,
is exempt from all three, so nothing deadlocks.

A task that raises or crashes is tried on the other nodes, and fails only if it fails on all. One
that is due and late gets further attempts beside the first. Either way, a result from another node
is evidence against the node that gave none (see health.py).
"""

import math
from collections.abc import Hashable
from heapq import heappop, heappush

from rpcloader.net.messages import INLINE_BYTES
from rpcloader.trainer.scheduling import blame, placement
from rpcloader.trainer.scheduling.blame import PATIENCE_S, NextStep
from rpcloader.trainer.scheduling.health import HINT, PROOF, Condition
from rpcloader.trainer.scheduling.records import (
    Action,
    Attempt,
    AttemptOrder,
    AttemptStage,
    FailedAttempt,
    GiveUp,
    Loss,
    ReceivedResult,
    ReplicaLoad,
    Rested,
    Task,
    TaskQueue,
    Verb,
)

# How far the window may grow, per worker, to keep fast nodes busy behind a slow one.
_MAX_EXTRA_WINDOW = 16
# Only for a failure that looks like a bug, which the user should see soon.
_PATIENCE_WITH_UNWELL_S = 2.0
# An overtaken attempt that is still going this much later is stuck. Its node replaces the worker
# after 2 s.
_STUCK_AFTER_S = 1.5
_MIN_SLOW_TRANSFER_S = 0.05


class Scheduler:
    """Decides which replica tries which task, and which results to pull. Events in, actions out.

    Each submitted task is completed or given up exactly once, unless it is taken first.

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
        # Late attempts that another node has overtaken, and when each counts as stuck.
        self._overtaken: dict[Attempt, float] = {}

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
        task.queue.pulled -= task.was_pulled
        self.held_bytes -= task.held_bytes
        task.held_bytes = 0
        task.outcome, task.failures = None, ()

    def close(self, queue: TaskQueue) -> None:
        for _, _, task in queue.untaken:
            self.take(task)
        self._forget_queue(queue)

    def abandon(self, queue: TaskQueue) -> None:
        """The pool is closing. Outcomes stay, since the consumer may be reading one."""
        for _, _, task in queue.untaken:
            self._finish(task)
        self._forget_queue(queue)

    def blame_node(
        self, replica: ReplicaLoad, evidence: blame.Evidence, sent_at: float, now: float
    ) -> None:
        """Work that failed or stalled there has been done by another node."""
        if not replica.health.blame(*evidence, sent_at, now):
            return
        self._actions.append(Rested(replica, evidence.reason))
        placement.update_room(replica)
        # Or each of its other attempts would hold up the consumer in turn, until it was late.
        for attempt in self.attempts.get(replica.node, {}).values():
            task = attempt.task
            if attempt.replica is replica and task.queue.hedge and task.attempts == [attempt]:
                heappush(task.queue.unsent, (task.position, task.number, task))

    # Events from the nodes

    def find(self, node: Hashable, number: int, stage: AttemptStage) -> Attempt | None:
        attempt = self.attempts.get(node, {}).get(number)
        return attempt if attempt and attempt.stage is stage else None

    def ready(self, attempt: Attempt, size: int, inline: bool, task_s: float, now: float) -> bool:
        """True if this completes the task."""
        task, replica = attempt.task, attempt.replica
        if attempt.dropped:
            self._end(attempt)
            return False
        attempt.size, attempt.moved_at = size, now
        self._move(attempt, AttemptStage.READY)
        replica.has_served |= task.needs_slot
        if task.worker is None:
            placement.record_work(replica, task_s)
        if inline:
            self._complete(attempt, 0.0, now)
            return True
        # A transfer can't be called off, and on an unwell node this one may never end.
        if replica.health.condition is Condition.HEALTHY:
            for rival in [other for other in task.attempts if other is not attempt]:
                if rival.stage is not AttemptStage.TRANSFERRING:
                    self._overtake(rival, attempt, now)
        heappush(task.queue.unpulled, (task.position, attempt.number, attempt))
        return False

    def arrived(self, attempt: Attempt, transfer_s: float, now: float) -> bool:
        """True if this completes the task."""
        self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        if attempt.dropped:
            self._end(attempt)
            return False
        self._complete(attempt, transfer_s, now)
        return True

    def rejected(self, attempt: Attempt) -> None:
        """The attempt can't be sent or received here, and the consumer is being told so."""
        task = attempt.task
        if attempt.stage is not AttemptStage.COMPUTING:
            self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        self._end(attempt)
        self._finish(task)

    def returned(self, attempt: Attempt, loss: Loss) -> None:
        """It never ran, so any task can be sent again."""
        self._lost(attempt, loss, may_retry=True)

    def raised(self, attempt: Attempt, result: ReceivedResult, now: float) -> None:
        attempt.replica.has_served |= attempt.task.needs_slot
        if attempt.task.queue.retry_errors and not attempt.task.worker:
            self._failed(attempt, result, now)
            return
        self._end(attempt)
        if not attempt.dropped:
            self._give_up(attempt.task, result)

    def crashed(self, attempt: Attempt, loss: Loss, suspect: bool, now: float) -> None:
        task, loss = attempt.task, loss._replace(crashes=int(suspect))
        if attempt in self._overtaken:
            # The epoch's end has stopped its worker. In short epochs, that is all we would see.
            self._overtaken[attempt] = now
            self._blame_stuck(now)
        if suspect and task.queue.retry and not task.worker:
            self._failed(attempt, loss, now)
        else:
            self._lost(attempt, loss, task.queue.retry)

    def node_lost(self, node: Hashable, loss: Loss) -> None:
        """Call it after dismissing the node's replicas."""
        for attempt in list(self.attempts.get(node, {}).values()):
            self._lost(attempt, loss, attempt.task.queue.retry)
        self.attempts.pop(node, None)

    # Decisions

    def plan(self, now: float) -> list[Action]:
        self.deadline = None
        if self._overtaken:
            self._blame_stuck(now)
        for queue in list(self.queues):
            untaken, replica_set = queue.untaken, queue.replica_set
            while untaken and untaken[0][2].taken:
                heappop(untaken)
            if not untaken:
                self._forget_queue(queue)
                continue
            due = untaken[0][2]
            if replica_set.missing:
                placement.forget_missing(replica_set, now, PATIENCE_S)
            if replica_set.resting:
                placement.start_trials(replica_set, now)
            if queue.unpulled:
                self._pull(queue, due, now)
            if queue.unsent_dedicated:
                self._send_to_dedicated(queue, due, now)
            if queue.parked:
                self._unpark(queue, now)
            if due.is_deferred and not due.done:
                self._start_last_round(due, now)
            if queue.unsent:
                self._send_to_any(queue, due, now)
            if due.attempts:
                self._hurry(due, now)
        actions, self._actions = self._actions, []
        return actions

    def _pull(self, queue: TaskQueue, due: Task, now: float) -> None:
        while queue.unpulled:
            position, _, attempt = queue.unpulled[0]
            task, wanted = attempt.task, attempt in attempt.task.attempts
            if wanted and task is not due:
                # Leave room for the batches before it, or far-off ones would fill the budget.
                before = position - due.position if queue.ordered else 0
                held = max(self.held_bytes - attempt.held_bytes, before * attempt.size)
                if held + attempt.size > self.budget_bytes:
                    return
                if queue.allocator and not _may_pin_more(queue, due, before):
                    return
            heappop(queue.unpulled)
            if wanted:
                queue.pulled, task.was_pulled = queue.pulled + (not task.was_pulled), True
                attempt.sent_at, attempt.moved_at = attempt.sent_at + now - attempt.moved_at, now
                self._move(attempt, AttemptStage.TRANSFERRING)
                self._hold(attempt, attempt.size)
                self._actions.append(AttemptOrder(Verb.PULL, attempt))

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
        while queue.unsent and replica_set.serving:
            task = queue.unsent[0][2]
            if task.done:
                pass
            elif task.failures or task.attempts:
                self._send_elsewhere(task, task is due, now)
            else:
                if task is not due and not task.started and not _window_admits(queue, due, now):
                    return
                replica = placement.pick(replica_set)
                # Nodes may be full of later tasks that wait for memory until this one is taken.
                if replica is None and task is due:
                    replica = placement.best(replica_set)
                if replica is None:
                    return
                self._send(task, replica, task is due, now)
            heappop(queue.unsent)

    def _send_elsewhere(self, task: Task, is_due: bool, now: float) -> None:
        """To a node that hasn't had it, if one is left."""
        replica_set = task.queue.replica_set
        # The due task goes to twice as many nodes each time, so that a bug shows soon on any pool.
        wanted = max(1, len(task.failures) - len(task.attempts)) if is_due else 1
        tried = _nodes_tried(task)
        while wanted and (replica := placement.best(replica_set, but=tried)):
            task.duplicates += bool(task.attempts and not task.failures)
            self._send(task, replica, is_due, now)
            tried.add(str(replica.node))
            wanted -= 1
        if not task.attempts:
            self._failed_everywhere(task, is_due, now)

    def _failed_everywhere(self, task: Task, is_due: bool, now: float) -> None:
        queue, replica_set = task.queue, task.queue.replica_set
        match blame.next_step_for(task, now):
            case NextStep.LAST_ROUND:
                # Nodes fall ill and recover, so what counts is how they are when it is needed.
                task.failures, task.is_deferred = (), True
                if is_due:
                    self._start_last_round(task, now)
            case NextStep.ANOTHER_TRY:
                replica = placement.best(replica_set)
                assert replica
                self._send(task, replica, is_due, now)
            case NextStep.ANOTHER_NODE:
                queue.parked.append(task)
                task.was_parked = True
                queue.parked_among = len(replica_set.serving), replica_set.arriving
                self._plan_again_at(task.failures[0].ended_at + PATIENCE_S)
            case NextStep.ERROR:
                self._give_up(task, blame.verdict_on(task.failures))

    def _start_last_round(self, due: Task, now: float) -> None:
        if replica := placement.best(due.queue.replica_set):
            due.is_in_last_round = True
            self._send(due, replica, True, now)

    def _unpark(self, queue: TaskQueue, now: float) -> None:
        failed_at = (task.failures[0].ended_at for task in queue.parked if task.failures)
        ends_at, replica_set = min(failed_at, default=-math.inf) + PATIENCE_S, queue.replica_set
        if now < ends_at and queue.parked_among == (len(replica_set.serving), replica_set.arriving):
            self._plan_again_at(ends_at)
            return
        while queue.parked:
            task = queue.parked.pop()
            heappush(queue.unsent, (task.position, task.number, task))

    def _hurry(self, due: Task, now: float) -> None:
        for attempt in due.attempts:
            if attempt.stage is AttemptStage.COMPUTING and not attempt.urgent:
                attempt.urgent = True
                self._actions.append(AttemptOrder(Verb.PRIORITIZE, attempt))
        newest, replica_set = due.attempts[-1], due.queue.replica_set
        if due.worker or not (due.queue.hedge or due.failures):
            return
        if due.failures:
            self._stop_waiting_for_others(due, now)
        if due.done or not (replica_set.idle or due.failures):
            return
        if now < newest.sent_at + placement.MIN_LATE_S:
            self._plan_again_at(newest.sent_at + placement.MIN_LATE_S)
        elif due.queue.hedge:
            self._hedge(due, newest, now)

    def _hedge(self, due: Task, newest: Attempt, now: float) -> None:
        """Each further attempt waits longer, as the batch may just be a slow one."""
        replica_set, tried, count = due.queue.replica_set, _nodes_tried(due), len(due.attempts)
        # A node that has rested lately is often idle, and may well be late with this batch too.
        trusted = (r for r in replica_set.idle if not r.health.has_rested_lately)
        replica = next((r for r in trusted if str(r.node) not in tried), None)
        replica, factor = replica or placement.best(replica_set, but=tried), min(count, 4)
        if replica is None and all(
            attempt.stage is AttemptStage.COMPUTING for attempt in due.attempts
        ):
            # One worker may be stuck while the others on its node idle.
            failed_on = {failure.replica for failure in due.failures}
            replica = next((r for r in replica_set.idle if r not in failed_on), None)
            factor = 4 ** min(count - 1, 16)
        if replica is None:
            return
        late_after_s = placement.late_after_s(replica.turnaround, replica_set.turnaround)
        late_at = newest.sent_at + factor * late_after_s
        if now < late_at:
            self._plan_again_at(late_at)
            return
        newest.is_late = True
        due.duplicates += 1
        self._send(due, replica, True, now)
        self._plan_again_at(now + placement.MIN_LATE_S)

    def _stop_waiting_for_others(self, due: Task, now: float) -> None:
        """A node that hangs must not hide an error that every other node has."""
        replica_set = due.queue.replica_set
        late_s = placement.late_after_s(replica_set.turnaround)
        # By node, the first attempt that it has yet to answer.
        waiting = {attempt.replica: attempt for attempt in reversed(due.attempts)}
        ends_at, nodes_are_suspect = -math.inf, blame.looks_like_a_nodes_fault(due.failures)
        for replica, attempt in waiting.items():
            is_healthy = replica.health.condition is Condition.HEALTHY
            if is_healthy and replica_set.turnaround.mean_s is None:
                return  # Nothing says how long the one healthy node may need.
            if is_healthy or nodes_are_suspect:
                patience_s = max(PATIENCE_S, 10 * late_s)
            else:
                patience_s = max(_PATIENCE_WITH_UNWELL_S, 4 * late_s)
            ends_at = max(ends_at, attempt.sent_at + patience_s)
        if now < ends_at:
            self._plan_again_at(ends_at)
            return
        untried = placement.best(replica_set, but=_nodes_tried(due))
        answered = placement.best(replica_set, but={str(replica.node) for replica in waiting})
        if untried or blame.deserves_another_try([failure.outcome for failure in due.failures]):
            again = untried or answered
        elif answered and nodes_are_suspect and not due.is_in_last_round:
            # They may have recovered during the wait.
            again, due.failures, due.is_in_last_round = answered, (), True
        else:
            self._give_up(due, blame.verdict_on(due.failures))
            return
        if again:
            self._send(due, again, True, now)
            self._plan_again_at(now + placement.MIN_LATE_S)

    def _blame_stuck(self, now: float) -> None:
        for attempt, stuck_at in list(self._overtaken.items()):
            if now < stuck_at:
                self._plan_again_at(stuck_at)
                continue
            del self._overtaken[attempt]
            evidence = blame.Evidence(HINT, "its workers are stuck on batches")
            if attempt.stage is AttemptStage.TRANSFERRING:
                evidence = blame.Evidence(PROOF, "its link is stuck in the middle of a batch")
            self.blame_node(attempt.replica, evidence, attempt.sent_at, now)

    # Bookkeeping

    def _plan_again_at(self, when: float) -> None:
        if self.deadline is None or when < self.deadline:
            self.deadline = when

    def _send(self, task: Task, replica: ReplicaLoad, urgent: bool, now: float) -> None:
        if not task.started:
            if task.may_start and not task.may_start():
                self._give_up(task, Loss("", "it was cancelled"))
                return
            task.started = True
            task.queue.active += 1
        attempt, task.is_deferred = Attempt(task, replica, now, urgent), False
        if urgent or self.held_bytes + INLINE_BYTES <= self.budget_bytes // 2:
            attempt.may_inline = True
            self._hold(attempt, INLINE_BYTES)
        task.attempts.append(attempt)
        self.attempts.setdefault(replica.node, {})[attempt.number] = attempt
        replica.computing += 1
        placement.update_room(replica)
        self._actions.append(AttemptOrder(Verb.SEND, attempt))

    def _move(self, attempt: Attempt, stage: AttemptStage) -> None:
        replica, before = attempt.replica, attempt.stage
        replica.computing -= before is AttemptStage.COMPUTING
        replica.transferring += (stage is AttemptStage.TRANSFERRING) - (
            before is AttemptStage.TRANSFERRING
        )
        attempt.stage = stage
        placement.update_room(replica)

    def _hold(self, attempt: Attempt, size: int) -> None:
        self.held_bytes += size - attempt.held_bytes
        attempt.held_bytes = size

    def _end(self, attempt: Attempt) -> None:
        if attempt.is_late and attempt.dropped:
            self._overtaken.pop(attempt, None)
            attempt.replica.overtaken_transfers -= attempt.stage is AttemptStage.TRANSFERRING
        if attempt.stage is not AttemptStage.READY:
            self._move(attempt, AttemptStage.READY)
        self._hold(attempt, 0)
        del self.attempts[attempt.replica.node][attempt.number]
        if not attempt.dropped:
            attempt.task.attempts.remove(attempt)

    def _drop(self, attempt: Attempt) -> None:
        """It keeps its place on the node until that answers, so a frozen node gets no more."""
        if attempt.stage is not AttemptStage.TRANSFERRING:
            self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        elif attempt.is_late:
            attempt.replica.overtaken_transfers += 1
            placement.update_room(attempt.replica)
        attempt.task.attempts.remove(attempt)
        attempt.dropped = True
        if attempt.stage is AttemptStage.READY:
            self._end(attempt)

    def _overtake(self, loser: Attempt, winner: Attempt, now: float) -> None:
        self._drop(loser)
        if (
            not loser.is_late
            or loser.replica is winner.replica
            or loser.stage is AttemptStage.READY
        ):
            return
        late_s = placement.late_after_s(winner.replica.turnaround)
        self._overtaken[loser] = now + max(_STUCK_AFTER_S, late_s)
        if loser.stage is AttemptStage.TRANSFERRING and now - loser.moved_at > late_s:
            evidence = blame.Evidence(HINT, "its link is too slow for batches")
            self.blame_node(loser.replica, evidence, loser.sent_at, now)

    def _complete(self, attempt: Attempt, transfer_s: float, now: float) -> None:
        task, replica = attempt.task, attempt.replica
        replica.health.credit(attempt.sent_at)
        if task.worker is None:
            placement.record_delivery(replica, now - attempt.sent_at, transfer_s)
        self._end(attempt)
        placement.update_room(replica)
        task.done, task.held_bytes = True, attempt.size
        self.held_bytes += attempt.size
        while task.attempts:
            self._overtake(task.attempts[0], attempt, now)
        for failed in task.failures:
            if failed.replica.health is not replica.health:
                self.blame_node(
                    failed.replica, blame.evidence_of(failed.outcome), failed.sent_at, now
                )
        if transfer_s > _MIN_SLOW_TRANSFER_S and task.queue.hedge and _holds_others_up(replica):
            reason = f"its link takes {replica.transfer_s:.2g} s for batches"
            self.blame_node(replica, blame.Evidence(HINT, reason), attempt.sent_at, now)

    def _finish(self, task: Task) -> None:
        task.done = True
        while task.attempts:
            self._drop(task.attempts[0])

    def _failed(self, attempt: Attempt, outcome: ReceivedResult | Loss, now: float) -> None:
        task = attempt.task
        self._end(attempt)
        if not attempt.dropped:
            failure = FailedAttempt(attempt.replica, outcome, attempt.sent_at, now, attempt.urgent)
            task.failures += (failure,)
            task.retries += 1
            heappush(task.queue.unsent, (task.position, task.number, task))

    def _lost(self, attempt: Attempt, loss: Loss, may_retry: bool) -> None:
        """For a reason that says nothing about the task."""
        task = attempt.task
        self._end(attempt)
        if attempt.dropped:
            return
        if task.worker:
            task.worker.lost = task.worker.lost or loss
        if task.worker or not may_retry:
            self._give_up(task, loss)
        elif not task.attempts:
            task.retries += 1
            heappush(task.queue.unsent, (task.position, task.number, task))

    def _give_up(self, task: Task, outcome: ReceivedResult | Loss) -> None:
        self._finish(task)
        self._actions.append(GiveUp(task, outcome))

    def _forget_queue(self, queue: TaskQueue) -> None:
        self.queues.pop(queue, None)
        for entries in (queue.untaken, queue.unsent, queue.unpulled, queue.unsent_dedicated):
            entries.clear()
        queue.parked.clear()


def _nodes_tried(task: Task) -> set[str]:
    replicas = [each.replica for each in task.attempts] + [each.replica for each in task.failures]
    return {str(replica.node) for replica in replicas}


def _window_admits(queue: TaskQueue, due: Task, now: float) -> bool:
    replica_set = queue.replica_set
    if not queue.hedge:
        return True  # Calls: whoever made them has already decided how many.
    if replica_set.prefetch_factor is not None:
        return queue.active < replica_set.depth
    on_their_way = replica_set.workers + 2 + replica_set.per_round_trip
    if queue.active < replica_set.depth + on_their_way + replica_set.extra_window:
        return True
    may_grow = replica_set.extra_window < _MAX_EXTRA_WINDOW * replica_set.workers
    if not (may_grow and replica_set.idle and due.attempts):
        return False
    first, usual_s = due.attempts[0], replica_set.turnaround.mean_s or 0.0
    is_held_up = first.stage is AttemptStage.COMPUTING or (
        len(replica_set.serving) > 1 and now - first.sent_at > usual_s
    )
    replica_set.extra_window += is_held_up
    return is_held_up


def _holds_others_up(replica: ReplicaLoad) -> bool:
    """Whether one transfer takes longer than the widest window keeps the other nodes busy."""
    replica_set = replica.replica_set
    extra = 0 if replica_set.prefetch_factor else _MAX_EXTRA_WINDOW * replica_set.workers
    covered_s = (replica_set.turnaround.mean_s or 0.0) * (1 + extra / max(1, replica_set.depth))
    return len(replica_set.serving) > 1 and replica.transfer_s > 1.5 * covered_s


def _may_pin_more(queue: TaskQueue, due: Task, before: int) -> bool:
    """Pinned memory is scarce, so results wait on their nodes until the device nearly needs them.

    The limit grows by one for each batch that is due while it is still on its way.
    """
    is_behind = any(attempt.stage is AttemptStage.TRANSFERRING for attempt in due.attempts)
    is_full = max(queue.pulled, before) >= queue.pull_ahead
    if is_full and is_behind and queue.widened_for != due.position:
        queue.pull_ahead, queue.widened_for = queue.pull_ahead + 1, due.position
    return max(queue.pulled, before) < queue.pull_ahead
