"""The scheduler under joins, deaths, delays, crashes and slow consumers, with no network."""

import heapq
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rpcloader.net.messages import INLINE_BYTES
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    GiveUp,
    Loss,
    ReplicaLoad,
    ReplicaSet,
    Stage,
    Task,
    TaskQueue,
    Verb,
)
from rpcloader.trainer.scheduling.scheduler import MAX_CRASHES, Scheduler

LOSS = Loss("node", "a test")
LARGEST = 300_000
PICK = st.integers(0, 100)
KINDS = ["batches", "unordered batches", "stream", "calls"]


class Consumer:
    """A loader's batches, in order or not; a stream's reads; or calls that must not be repeated."""

    def __init__(self, replica_set, kind):
        self.kind = kind
        self.queue = TaskQueue(
            replica_set,
            None,
            ordered=kind in ("batches", "stream"),
            retry=kind != "calls",
            hedge=kind.endswith("batches"),
        )
        self.worker = DedicatedWorker() if kind == "stream" else None
        self.tasks, self.finished, self.taken = [], [], []

    def available(self):
        waiting = [task for task in self.finished if not task.taken]
        if self.queue.ordered:
            return [task for task in waiting if task.position == len(self.taken)]
        return waiting


class Faults(RuleBasedStateMachine):
    @initialize(
        budget=st.sampled_from([0, LARGEST, 4 * LARGEST, 1 << 30]),
        prefetch_factor=st.sampled_from([None, 1, 2]),
        kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=2),
    )
    def start(self, budget, prefetch_factor, kinds):
        self.scheduler, self.now = Scheduler(budget), 0.0
        self.replica_set = ReplicaSet(prefetch_factor=prefetch_factor)
        self.consumers = [Consumer(self.replica_set, each) for each in kinds]
        # Tasks that may have had effects, and each stream's worker's node and last position.
        self.ran, self.streams = set(), {}
        # What the nodes know: attempts that they compute, hold, and are sending.
        self.computing, self.holding, self.sending = [], set(), []
        self.released, self.urgent = set(), set()
        self.join(2)
        for index in range(len(kinds)):
            self.submit(index, 6)

    def plan(self):
        while actions := self.scheduler.plan(self.now):
            for action in actions:
                if isinstance(action, GiveUp):
                    task = action.task
                    assert task.crashes >= MAX_CRASHES or task.worker or not task.queue.retry
                    self.deliver(action.task)
                elif not action.attempt.replica.lost:
                    self.obey(*action)

    def obey(self, verb, attempt):
        if verb is Verb.SEND:
            self.check_may_run(attempt)
            self.computing.append(attempt)
        if verb is Verb.PRIORITIZE or (verb is Verb.SEND and attempt.urgent):
            self.urgent.add(attempt)
        if verb is Verb.PULL:
            assert attempt in self.holding
            self.sending.append(attempt)
        if verb is Verb.RELEASE:
            assert attempt not in self.sending, "its memory would be reused while being sent"
            self.holding.discard(attempt)
            self.released.add(attempt)

    def check_may_run(self, attempt):
        task = attempt.task
        assert task not in self.ran or (task.queue.retry and not task.worker), "it was repeated"
        self.ran.add(task)
        if task.worker:
            replica, position = self.streams.get(task.worker, (attempt.replica, -1))
            assert (attempt.replica, task.position) == (replica, position + 1)
            self.streams[task.worker] = replica, task.position

    def deliver(self, task):
        [consumer] = [c for c in self.consumers if c.queue is task.queue]
        assert task not in consumer.finished
        consumer.finished.append(task)

    @rule(workers=st.integers(1, 3))
    def join(self, workers):
        placement.admit(ReplicaLoad(self.replica_set, object(), workers))
        self.plan()

    @precondition(lambda self: self.replica_set.serving)
    @rule(pick=PICK)
    def die(self, pick):
        replica = list(self.replica_set.serving)[pick % len(self.replica_set.serving)]
        placement.dismiss(replica, LOSS)
        self.scheduler.node_lost(replica.node, LOSS)
        self.computing = [a for a in self.computing if a.replica is not replica]
        self.sending = [a for a in self.sending if a.replica is not replica]
        self.holding = {a for a in self.holding if a.replica is not replica}
        self.plan()

    @rule(pick=PICK, count=st.integers(1, 8))
    def submit(self, pick, count):
        consumer = self.consumers[pick % len(self.consumers)]
        for _ in range(count):
            consumer.tasks.append(Task(consumer.queue, len(consumer.tasks), None, consumer.worker))
            self.scheduler.submit(consumer.tasks[-1])
        self.plan()

    @precondition(lambda self: self.computing)
    @rule(pick=PICK, size=st.sampled_from([10, INLINE_BYTES, LARGEST]))
    def finish(self, pick, size):
        attempt = self.computing.pop(pick % len(self.computing))
        inline = attempt.may_inline and size <= INLINE_BYTES
        if not inline and attempt not in self.released:
            self.holding.add(attempt)
        if self.scheduler.ready(attempt, size, inline, 0.01, self.now):
            self.deliver(attempt.task)
        assert not self.scheduler.find(attempt.replica.node, attempt.number, Stage.COMPUTING)
        self.plan()

    @precondition(lambda self: self.computing)
    @rule(pick=PICK, crash=st.booleans())
    def fail(self, pick, crash):
        attempt = self.computing.pop(pick % len(self.computing))
        if crash:
            self.scheduler.crashed(attempt, LOSS, suspect=True)
        else:
            self.ran.discard(attempt.task)
            self.scheduler.returned(attempt, LOSS)
        self.plan()

    @precondition(lambda self: self.sending)
    @rule(pick=PICK)
    def arrive(self, pick):
        attempt = self.sending.pop(pick % len(self.sending))
        if self.scheduler.arrived(attempt):
            self.deliver(attempt.task)
        self.plan()

    @rule(seconds=st.sampled_from([0.01, 1, 60]))
    def delay(self, seconds):
        self.now += seconds
        self.plan()

    @rule(pick=PICK)
    def consume(self, pick):
        consumer = self.consumers[pick % len(self.consumers)]
        for task in consumer.available()[:1]:
            consumer.taken.append(task.position)
            self.scheduler.take(task)
        self.plan()

    @rule(pick=PICK)
    def abandon(self, pick):
        index = pick % len(self.consumers)
        self.scheduler.close(self.consumers[index].queue)
        self.consumers[index] = Consumer(self.replica_set, self.consumers[index].kind)
        self.plan()

    @invariant()
    def memory_is_bounded(self):
        here = sum(t.held_bytes for c in self.consumers for t in c.finished)
        here += sum(a.size for a in self.sending if not a.dropped)
        assert here <= self.scheduler.held_bytes
        assert here <= self.scheduler.budget_bytes + LARGEST * len(self.consumers)

    @invariant()
    def at_most_two_attempts_are_live(self):
        assert all(len(task.attempts) <= 2 for c in self.consumers for task in c.tasks)

    def teardown(self):
        """Progress, with other consumers stalled and nodes that can run only urgent work."""
        if not hasattr(self, "scheduler"):
            return
        self.join(1)
        for index, consumer in enumerate(self.consumers):
            while len(consumer.taken) < len(consumer.tasks):
                runnable = [a for a in self.computing if a in self.urgent or a in self.released]
                assert runnable or self.sending or consumer.available(), "deadlock"
                if runnable:
                    self.finish(self.computing.index(runnable[0]), LARGEST)
                if self.sending:
                    self.arrive(0)
                self.consume(index)
                self.memory_is_bounded()
            in_order = consumer.taken if consumer.queue.ordered else sorted(consumer.taken)
            assert in_order == [*range(len(consumer.tasks))]
        while self.computing:
            self.finish(0, LARGEST)
        while self.sending:
            self.arrive(0)
        assert self.scheduler.held_bytes == 0 and not self.holding
        assert not any(self.scheduler.attempts.values()) and not self.scheduler.queues


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=100, stateful_step_count=60)


def simulate(task_s_by_node, tasks):
    """One worker a node, and a prompt consumer. Returns the time taken, and the tasks."""
    scheduler, replica_set, now = Scheduler(1 << 30), ReplicaSet(), 0.0
    queue, free_at, events, order = (
        TaskQueue(replica_set, None, hedge=True),
        {},
        [],
        itertools.count(),
    )
    for node in range(len(task_s_by_node)):
        placement.admit(ReplicaLoad(replica_set, node, 1))
    waiting = [Task(queue, position, None) for position in range(tasks)]
    submitted = waiting.copy()
    for task in submitted:
        scheduler.submit(task)
    while waiting:
        for verb, attempt in scheduler.plan(now):
            if verb is Verb.SEND:
                node = attempt.replica.node
                free_at[node] = max(now, free_at.get(node, 0)) + task_s_by_node[node]
                heapq.heappush(events, (free_at[node], next(order), attempt))
        if scheduler.deadline is not None and scheduler.deadline < events[0][0]:
            now = scheduler.deadline
            continue
        now, _, attempt = heapq.heappop(events)
        scheduler.ready(attempt, 10, True, task_s_by_node[attempt.replica.node], now)
        while waiting and waiting[0].done:
            scheduler.take(waiting.pop(0))
    return now, submitted


@pytest.mark.parametrize("slowest", [0.04, 0.16, 4, 1e9])
def test_an_uneven_pool_runs_near_its_summed_capacity(slowest):
    speeds = [0.04, 0.04, 0.04, slowest]
    elapsed, tasks = simulate(speeds, 2000)
    assert 2000 / elapsed > 0.9 * sum(1 / each for each in speeds)
    assert any(task.duplicates for task in tasks) == (slowest > 1)
