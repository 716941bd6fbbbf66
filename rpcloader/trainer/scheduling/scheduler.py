"""Decides what is computed where, and what is fetched when. Events and the time in, actions out.

A task is tried in numbered attempts. The first result wins, so each task is done once however often
it ran. An attempt goes COMPUTING -> READY -> TRANSFERRING, or ends at its first step if the result
is small enough to come with the report.

Three limits apply: a replica's depth (see placement.py), a queue's window of sent but untaken
tasks, and the budget of bytes held here. A queue's due task, the one that its consumer needs next,
is exempt from all three, so nothing deadlocks.

A task that raises or crashes goes wherever blame.py says, which is first to the other nodes. A task
that is due and late gets further attempts beside the first. Either way, a result from another node
is evidence against the node that gave none (see health.py).
"""

import math
from heapq import heappop, heappush

from rpcloader.net.messages import INLINE_BYTES, Ready
from rpcloader.trainer.scheduling import blame, placement
from rpcloader.trainer.scheduling.blame import PATIENCE_S, Evidence, NodeStates
from rpcloader.trainer.scheduling.health import HINT, PROOF, Condition, ConnectedNode
from rpcloader.trainer.scheduling.records import (
    Action,
    Attempt,
    AttemptOrder,
    AttemptStage,
    FailedAttempt,
    Failures,
    GiveUp,
    Loss,
    ReceivedResult,
    ReplicaLoad,
    ReplicaSet,
    Rested,
    Task,
    TaskQueue,
    TaskState,
    Verb,
)

# How far the window may grow, per worker, to keep fast nodes busy behind a slow one.
_MAX_EXTRA_WINDOW = 16
# An overtaken attempt that is still going this much later is stuck. Its node replaces the worker
# after 2 s.
_STUCK_AFTER_S = 1.5
_MIN_SLOW_TRANSFER_S = 0.05
_NO_FAILURES = Failures()
# Looking up a member on its enum is slow before Python 3.12, and each batch would do it many times.
_OPEN, _DONE, _TAKEN = TaskState.OPEN, TaskState.DONE, TaskState.TAKEN
_COMPUTING, _READY = AttemptStage.COMPUTING, AttemptStage.READY
_TRANSFERRING = AttemptStage.TRANSFERRING


class Scheduler:
    """Decides which replica tries which task, and which results to pull. Events in, actions out.

    Each submitted task is completed or given up exactly once, unless it is taken first.

    `held_bytes` counts results that are here or on their way, from the pull until they are taken.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.queues: dict[TaskQueue, None] = {}
        self.attempts: dict[ConnectedNode, dict[int, Attempt]] = {}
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
        """Records that the consumer has the task's result, or no longer wants it."""
        self._finish(task)
        task.state = _TAKEN
        task.queue.active.discard(task)
        task.queue.pulled.discard(task)
        self.held_bytes -= task.held_bytes
        task.held_bytes = 0
        task.outcome, task.failures = None, _NO_FAILURES

    def close(self, queue: TaskQueue) -> None:
        for _, _, task in queue.untaken:
            self.take(task)
        self._forget_queue(queue)

    def abandon(self, queue: TaskQueue) -> None:
        """Drops a queue as the pool closes. Outcomes stay, as the consumer may be reading one."""
        for _, _, task in queue.untaken:
            self._finish(task)
        self._forget_queue(queue)

    def blame_node(
        self, replica_set: ReplicaSet, node: str, evidence: Evidence, started_at: float, now: float
    ) -> None:
        """Records that work which failed or stalled on `node` has been done by another node."""
        health = replica_set.nodes.health_of(node)
        if not health.blame(*evidence, started_at, now):
            return
        self._actions.append(Rested(health, evidence.reason))
        replica_set.changes += 1
        for load in (each for each in replica_set.serving if each.health is health):
            placement.update_room(load)
            # Resend the rested node's other tasks now, so that each needn't become late first.
            for attempt in self.attempts.get(load.node, {}).values():
                task = attempt.task
                if attempt.load is load and task.queue.hedge and task.attempts == [attempt]:
                    heappush(task.queue.unsent, (task.position, task.number, task))

    # Events from the nodes

    def find(self, node: ConnectedNode, number: int, stage: AttemptStage) -> Attempt | None:
        attempt = self.attempts.get(node, {}).get(number)
        return attempt if attempt and attempt.stage is stage else None

    def ready(
        self,
        attempt: Attempt,
        size: int,
        task_s: float,
        round_trip_s: float,
        held: Ready | None,
        now: float,
    ) -> bool:
        """Records that the node has computed the result. Returns whether that completes the task.

        `held` is the node's report if it holds the result, and None if the result came along.
        """
        task, load = attempt.task, attempt.load
        load.round_trip_s = round_trip_s
        if attempt.dropped:
            self._end(attempt)
            return False
        attempt.size, attempt.moved_at, attempt.report = size, now, held
        self._move(attempt, _READY)
        load.has_served |= task.needs_slot
        if task.worker is None:
            placement.record_work(load, task_s)
        if held is None:
            self._complete(attempt, 0.0, now)
            return True
        # Rivals stay if this node is unwell, since its transfer may never end. A rival that is
        # already transferring stays too, since a transfer can't be called off.
        if load.health.condition is Condition.HEALTHY:
            for rival in [other for other in task.attempts if other is not attempt]:
                if rival.stage is not _TRANSFERRING:
                    self._overtake(rival, attempt, now)
        heappush(task.queue.unpulled, (task.position, attempt.number, attempt))
        return False

    def arrived(self, attempt: Attempt, transfer_s: float, now: float) -> bool:
        """Records that a pulled result is here. Returns whether that completes the task."""
        self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        if attempt.dropped:
            self._end(attempt)
            return False
        self._complete(attempt, transfer_s, now)
        return True

    def rejected(self, attempt: Attempt) -> None:
        """Ends the task of an attempt that is too large to send or to receive."""
        task = attempt.task
        if attempt.stage is not _COMPUTING:
            self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        self._end(attempt)
        self._finish(task)

    def returned(self, attempt: Attempt, loss: Loss) -> None:
        """Records that the attempt never ran, so that even a call can be sent again."""
        self._lost(attempt, loss, may_retry=True)

    def raised(self, attempt: Attempt, result: ReceivedResult, now: float) -> None:
        attempt.load.has_served |= attempt.task.needs_slot
        if attempt.task.queue.retry_errors and not attempt.task.worker:
            self._failed(attempt, result, now)
            return
        self._end(attempt)
        if not attempt.dropped:
            self._give_up(attempt.task, result)

    def crashed(self, attempt: Attempt, loss: Loss, suspect: bool, now: float) -> None:
        task, loss = attempt.task, loss._replace(crashes=int(suspect))
        if attempt in self._overtaken:
            # The end of the epoch has stopped the stuck worker. Blame its node now, because
            # short epochs would always end before the attempt counted as stuck.
            self._overtaken[attempt] = now
            self._blame_stuck(now)
        if suspect and task.queue.retry and not task.worker:
            self._failed(attempt, loss, now)
        else:
            self._lost(attempt, loss, task.queue.retry)

    def node_lost(self, node: ConnectedNode, loss: Loss) -> None:
        """Ends the node's attempts. The node's replicas must have been dismissed already."""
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
            while untaken and untaken[0][2].state is _TAKEN:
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
            if queue.failing:
                self._review_failing(queue, due, now)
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
                # Leave room for the earlier batches, or far-off ones would fill the budget.
                before = position - due.position if queue.ordered else 0
                held = max(self.held_bytes - attempt.held_bytes, before * attempt.size)
                if held + attempt.size > self.budget_bytes:
                    return
                if queue.allocator and not _may_pin_more(queue, due, before):
                    return
            heappop(queue.unpulled)
            if wanted:
                queue.pulled.add(task)
                attempt.timed_from += now - attempt.moved_at
                attempt.moved_at = now
                self._move(attempt, _TRANSFERRING)
                self._hold(attempt, attempt.size)
                self._actions.append(AttemptOrder(Verb.PULL, attempt))

    def _send_to_dedicated(self, queue: TaskQueue, due: Task, now: float) -> None:
        while queue.unsent_dedicated:
            task = queue.unsent_dedicated[0]
            worker = task.worker
            assert worker
            if task.state is _OPEN:
                if worker.load is None:
                    placement.place(worker, queue.replica_set)
                if loss := worker.lost or (worker.load and worker.load.lost):
                    self._give_up(task, loss)
                elif worker.load is None:
                    return
                else:
                    self._send(task, worker.load, task is due, now)
            queue.unsent_dedicated.popleft()

    def _send_to_any(self, queue: TaskQueue, due: Task, now: float) -> None:
        replica_set = queue.replica_set
        while queue.unsent and replica_set.serving:
            task = queue.unsent[0][2]
            if task.state is not _OPEN:
                pass
            elif task.attempts:  # The task's node has been rested.
                if load := placement.best(replica_set, but=_nodes_tried(task)):
                    task.duplicates += task not in queue.failing
                    self._send(task, load, task is due, now)
            elif task not in queue.failing:
                is_exempt = task is due or task in queue.active
                if not is_exempt and not _window_admits(queue, due, now):
                    return
                load = placement.pick(replica_set)
                # Nodes may be full of later tasks that wait for memory until this one is taken.
                if load is None and task is due:
                    load = placement.best(replica_set)
                if load is None:
                    return
                self._send(task, load, task is due, now)
            heappop(queue.unsent)

    def _review_failing(self, queue: TaskQueue, due: Task, now: float) -> None:
        """Takes the next step for each task that has had a change or reached its deadline."""
        nodes_changed = queue.changes_seen != queue.replica_set.changes
        newly_due = due if queue.due_seen != due.number else None
        queue.changes_seen, queue.due_seen = queue.replica_set.changes, due.number
        for task in list(queue.failing):
            if task.state is not _OPEN:
                del queue.failing[task]
                continue
            if nodes_changed or task is newly_due or now >= task.deadline:
                self._follow_failure(task, task is due, now)
            if task.deadline < math.inf:
                self._plan_again_at(task.deadline)

    def _follow_failure(self, task: Task, is_due: bool, now: float) -> None:
        replica_set = task.queue.replica_set
        loads = {load.node.name: load for load in sorted(replica_set.serving, key=placement.rank)}
        usual = replica_set.turnaround
        nodes = NodeStates(
            list(loads),
            replica_set.nodes.unwell,
            replica_set.arriving > 0,
            bool(replica_set.missing),
            # Of several attempts on one node, the oldest counts.
            {each.load.node.name: each.timed_from for each in reversed(task.attempts)},
            None if usual.mean_s is None else placement.late_after_s(usual),
        )
        task.failures, step = blame.next_step(task.failures, nodes, now, is_due)
        match step:
            case blame.TryOn(names, how_many):
                for name in names[:how_many]:
                    self._send(task, loads[name], is_due, now)
                task.deadline = now + placement.MIN_LATE_S
            case blame.WaitUntil(deadline):
                task.deadline = deadline
            case blame.Raise(outcome):
                task.deadline = math.inf
                self._give_up(task, outcome)

    def _hurry(self, due: Task, now: float) -> None:
        for attempt in due.attempts:
            if attempt.stage is _COMPUTING and not attempt.urgent:
                attempt.urgent = True
                self._actions.append(AttemptOrder(Verb.PRIORITIZE, attempt))
        queue, newest = due.queue, due.attempts[-1]
        if due.worker or not queue.hedge or not (queue.replica_set.idle or due in queue.failing):
            return
        if now < newest.timed_from + placement.MIN_LATE_S:
            self._plan_again_at(newest.timed_from + placement.MIN_LATE_S)
        else:
            self._hedge(due, newest, now)

    def _hedge(self, due: Task, newest: Attempt, now: float) -> None:
        """Duplicates a late task. Each further duplicate waits longer, as the task may be slow."""
        replica_set, tried, count = due.queue.replica_set, _nodes_tried(due), len(due.attempts)
        # A node that has rested lately is often idle, and may well be late with this batch too.
        trusted = (r for r in replica_set.idle if not r.health.has_rested_lately)
        load = next((r for r in trusted if r.node.name not in tried), None)
        load, factor = load or placement.best(replica_set, but=tried), min(count, 4)
        if load is None and all(attempt.stage is _COMPUTING for attempt in due.attempts):
            # One worker may be stuck while the others on its node idle.
            failed_on = {failure.node for failure in due.failures.attempts}
            load = next((r for r in replica_set.idle if r.node.name not in failed_on), None)
            factor = 4 ** min(count - 1, 16)
        if load is None:
            return
        late_after_s = placement.late_after_s(load.turnaround, replica_set.turnaround)
        late_at = newest.timed_from + factor * late_after_s
        if now < late_at:
            self._plan_again_at(late_at)
            return
        newest.is_late = True
        due.duplicates += 1
        self._send(due, load, True, now)
        self._plan_again_at(now + placement.MIN_LATE_S)

    def _blame_stuck(self, now: float) -> None:
        for attempt, stuck_at in list(self._overtaken.items()):
            if now < stuck_at:
                self._plan_again_at(stuck_at)
                continue
            del self._overtaken[attempt]
            evidence = Evidence(HINT, "its workers are stuck on batches")
            if attempt.stage is _TRANSFERRING:
                evidence = Evidence(PROOF, "its link is stuck in the middle of a batch")
            self._blame_attempt(attempt, evidence, now)

    # Bookkeeping

    def _blame_attempt(self, attempt: Attempt, evidence: Evidence, now: float) -> None:
        load = attempt.load
        self.blame_node(load.replica_set, load.node.name, evidence, attempt.timed_from, now)

    def _plan_again_at(self, when: float) -> None:
        if self.deadline is None or when < self.deadline:
            self.deadline = when

    def _send(self, task: Task, load: ReplicaLoad, urgent: bool, now: float) -> None:
        if task not in task.queue.active:
            if task.may_start and not task.may_start():
                self._give_up(task, Loss("", "it was cancelled"))
                return
            task.queue.active.add(task)
        attempt = Attempt(task, load, now, urgent)
        if urgent or self.held_bytes + INLINE_BYTES <= self.budget_bytes // 2:
            attempt.may_inline = True
            self._hold(attempt, INLINE_BYTES)
        task.attempts.append(attempt)
        self.attempts.setdefault(load.node, {})[attempt.number] = attempt
        load.computing += 1
        placement.update_room(load)
        self._actions.append(AttemptOrder(Verb.SEND, attempt))

    def _move(self, attempt: Attempt, stage: AttemptStage) -> None:
        load, before = attempt.load, attempt.stage
        load.computing -= before is _COMPUTING
        load.transferring += (stage is _TRANSFERRING) - (before is _TRANSFERRING)
        attempt.stage = stage
        placement.update_room(load)

    def _hold(self, attempt: Attempt, size: int) -> None:
        self.held_bytes += size - attempt.held_bytes
        attempt.held_bytes = size

    def _end(self, attempt: Attempt) -> None:
        if attempt.is_late and attempt.dropped:
            self._overtaken.pop(attempt, None)
            attempt.load.overtaken_transfers -= attempt.stage is _TRANSFERRING
        if attempt.stage is not _READY:
            self._move(attempt, _READY)
        self._hold(attempt, 0)
        del self.attempts[attempt.load.node][attempt.number]
        if not attempt.dropped:
            attempt.task.attempts.remove(attempt)

    def _drop(self, attempt: Attempt) -> None:
        """A dropped attempt keeps its place until it is answered, so a frozen node gets no more."""
        if attempt.stage is not _TRANSFERRING:
            self._actions.append(AttemptOrder(Verb.RELEASE, attempt))
        elif attempt.is_late:
            attempt.load.overtaken_transfers += 1
            placement.update_room(attempt.load)
        attempt.task.attempts.remove(attempt)
        attempt.dropped = True
        if attempt.stage is _READY:
            self._end(attempt)

    def _overtake(self, loser: Attempt, winner: Attempt, now: float) -> None:
        self._drop(loser)
        if not loser.is_late or loser.load is winner.load or loser.stage is _READY:
            return
        late_s = placement.late_after_s(winner.load.turnaround)
        self._overtaken[loser] = now + max(_STUCK_AFTER_S, late_s)
        if loser.stage is _TRANSFERRING and now - loser.moved_at > late_s:
            evidence = Evidence(HINT, "its link is too slow for batches")
            self._blame_attempt(loser, evidence, now)

    def _complete(self, attempt: Attempt, transfer_s: float, now: float) -> None:
        task, load = attempt.task, attempt.load
        load.health.credit(attempt.timed_from)
        if task.worker is None:
            placement.record_delivery(load, now - attempt.timed_from, transfer_s)
        self._end(attempt)
        placement.update_room(load)
        task.state, task.held_bytes = _DONE, attempt.size
        self.held_bytes += attempt.size
        while task.attempts:
            self._overtake(task.attempts[0], attempt, now)
        for failed in task.failures.attempts:
            if failed.node != load.node.name:
                evidence = blame.evidence_of(failed.outcome)
                self.blame_node(load.replica_set, failed.node, evidence, failed.started_at, now)
        if transfer_s > _MIN_SLOW_TRANSFER_S and task.queue.hedge and _holds_others_up(load):
            reason = f"its link takes {load.transfer_s:.2g} s for batches"
            self._blame_attempt(attempt, Evidence(HINT, reason), now)

    def _finish(self, task: Task) -> None:
        if task.state is _OPEN:
            task.state = _DONE
        while task.attempts:
            self._drop(task.attempts[0])

    def _failed(self, attempt: Attempt, outcome: ReceivedResult | Loss, now: float) -> None:
        task = attempt.task
        self._end(attempt)
        if not attempt.dropped:
            node = attempt.load.node.name
            failure = FailedAttempt(node, outcome, attempt.timed_from, now, attempt.urgent)
            task.failures, task.deadline = task.failures.plus(failure), now
            task.retries += 1
            task.queue.failing[task] = None

    def _lost(self, attempt: Attempt, loss: Loss, may_retry: bool) -> None:
        """Ends an attempt for a reason that says nothing about its task."""
        task = attempt.task
        self._end(attempt)
        if attempt.dropped:
            return
        if task.worker:
            task.worker.lost = task.worker.lost or loss
        if task.worker or not may_retry:
            self._give_up(task, loss)
        elif task in task.queue.failing:
            task.retries += not task.attempts
            task.deadline = -math.inf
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
        for tasks in (queue.failing, queue.active, queue.pulled):
            tasks.clear()


def _nodes_tried(task: Task) -> set[str]:
    trying = {attempt.load.node.name for attempt in task.attempts}
    return trying | {failed.node for failed in task.failures.attempts}


def _window_admits(queue: TaskQueue, due: Task, now: float) -> bool:
    replica_set = queue.replica_set
    if not queue.hedge:
        return True  # The queue holds calls, whose caller has decided how many to make.
    if replica_set.prefetch_factor is not None:
        return len(queue.active) < replica_set.depth
    on_their_way = replica_set.workers + 2 + replica_set.per_round_trip
    if len(queue.active) < replica_set.depth + on_their_way + replica_set.extra_window:
        return True
    may_grow = replica_set.extra_window < _MAX_EXTRA_WINDOW * replica_set.workers
    if not (may_grow and replica_set.idle and due.attempts):
        return False
    first, usual_s = due.attempts[0], replica_set.turnaround.mean_s or 0.0
    is_held_up = first.stage is _COMPUTING or (
        len(replica_set.serving) > 1 and now - first.timed_from > usual_s
    )
    replica_set.extra_window += is_held_up
    return is_held_up


def _holds_others_up(load: ReplicaLoad) -> bool:
    """Whether one transfer takes longer than the widest window keeps the other nodes busy."""
    replica_set = load.replica_set
    extra = 0 if replica_set.prefetch_factor else _MAX_EXTRA_WINDOW * replica_set.workers
    covered_s = (replica_set.turnaround.mean_s or 0.0) * (1 + extra / max(1, replica_set.depth))
    return len(replica_set.serving) > 1 and load.transfer_s > 1.5 * covered_s


def _may_pin_more(queue: TaskQueue, due: Task, before: int) -> bool:
    """Whether another result may be pulled into pinned memory.

    That memory is scarce, so results wait on their nodes until the device nearly needs them.
    The limit grows by one for each batch that is due while it is still on its way.
    """
    is_behind = any(attempt.stage is _TRANSFERRING for attempt in due.attempts)
    is_full = max(len(queue.pulled), before) >= queue.pull_ahead
    if is_full and is_behind and queue.widened_for != due.position:
        queue.pull_ahead, queue.widened_for = queue.pull_ahead + 1, due.position
    return max(len(queue.pulled), before) < queue.pull_ahead
