"""The scheduler under joins, deaths, delays, unwell nodes and slow consumers, with no network."""

import heapq
import itertools
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rpcloader.net.messages import INLINE_BYTES, Failure, Timing
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.blame import MAX_CRASHES, PATIENCE_S
from rpcloader.trainer.scheduling.health import PROOF, Condition, ConnectedNode
from rpcloader.trainer.scheduling.records import (
    AttemptOrder,
    AttemptStage,
    DedicatedWorker,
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
from rpcloader.trainer.scheduling.scheduler import Scheduler

LOSS = Loss("node", "a test")
LARGEST = 300_000
PICK = st.integers(0, 100)
# Stands for a node's report of a result that it holds.
HELD = "held"
NAMES = map("node {}".format, itertools.count())


def raised(node, is_os_error=False):
    failure = Failure(f"an error on {node}", "", b"", is_os_error=is_os_error)
    return ReceivedResult(node, "", 1, Timing(), None, failure)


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
            retry_errors=kind.endswith("batches"),
        )
        self.worker = DedicatedWorker() if kind == "stream" else None
        self.tasks, self.finished, self.taken = [], [], []

    def available(self):
        waiting = [task for task in self.finished if task.state is not TaskState.TAKEN]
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
        self.ran, self.streams, self.tried = set(), {}, {}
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
                    self.check_may_fail(action.task)
                    self.deliver(action.task)
                elif isinstance(action, AttemptOrder) and not action.attempt.load.lost:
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

    def check_may_fail(self, task):
        """Only once every node has failed at it, or has had time to answer."""
        if task.queue.hedge:
            assert set(self.replica_set.serving) <= {r for r, _ in self.tried[task]}
            failures = task.failures.attempts
            failed = {failure.node for failure in failures}
            silent = [at for r, at in self.tried[task] if r.node.name not in failed and not r.lost]
            assert not silent or self.now - min(silent) >= 2
            crashes = [f for f in failures if isinstance(f.outcome, Loss)]
            assert len(crashes) >= MAX_CRASHES or len(crashes) < len(failures)

    def check_may_run(self, attempt):
        task = attempt.task
        assert task not in self.ran or (task.queue.retry and not task.worker), "it was repeated"
        self.ran.add(task)
        self.tried.setdefault(task, []).append((attempt.load, self.now))
        if task.worker:
            replica, position = self.streams.get(task.worker, (attempt.load, -1))
            assert (attempt.load, task.position) == (replica, position + 1)
            self.streams[task.worker] = replica, task.position

    def deliver(self, task):
        [consumer] = [c for c in self.consumers if c.queue is task.queue]
        assert task not in consumer.finished
        consumer.finished.append(task)

    @rule(workers=st.integers(1, 3), round_trip_s=st.sampled_from([0, 0.05]))
    def join(self, workers, round_trip_s=0):
        node = ConnectedNode(next(NAMES))
        placement.admit(ReplicaLoad(self.replica_set, node, workers, round_trip_s=round_trip_s))
        self.plan()

    @precondition(lambda self: self.replica_set.serving)
    @rule(pick=PICK)
    def die(self, pick):
        replica = list(self.replica_set.serving)[pick % len(self.replica_set.serving)]
        placement.dismiss(replica, LOSS)
        self.scheduler.node_lost(replica.node, LOSS)
        self.computing = [a for a in self.computing if a.load is not replica]
        self.sending = [a for a in self.sending if a.load is not replica]
        self.holding = {a for a in self.holding if a.load is not replica}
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
        held = None if inline else HELD
        if self.scheduler.ready(attempt, size, 0.01, attempt.load.round_trip_s, held, self.now):
            self.deliver(attempt.task)
        assert not self.scheduler.find(attempt.load.node, attempt.number, AttemptStage.COMPUTING)
        self.plan()

    @precondition(lambda self: self.computing)
    @rule(pick=PICK, how=st.sampled_from(["crash", "return", "bug", "OSError"]))
    def fail(self, pick, how):
        attempt = self.computing.pop(pick % len(self.computing))
        if how == "crash":
            self.scheduler.crashed(attempt, LOSS, True, self.now)
        elif how == "return":
            self.ran.discard(attempt.task)
            self.tried[attempt.task].remove((attempt.load, attempt.timed_from))
            self.scheduler.returned(attempt, LOSS)
        else:
            result = raised(attempt.load.node.name, how == "OSError")
            self.scheduler.raised(attempt, result, self.now)
        self.plan()

    @precondition(lambda self: self.sending)
    @rule(pick=PICK)
    def arrive(self, pick):
        attempt = self.sending.pop(pick % len(self.sending))
        if self.scheduler.arrived(attempt, self.now - attempt.moved_at, self.now):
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
        here += sum({a.task: a.size for a in self.sending if not a.dropped}.values())
        assert here <= self.scheduler.held_bytes
        assert here <= self.scheduler.budget_bytes + LARGEST * len(self.consumers)

    @invariant()
    def the_counts_of_each_replica_are_true(self):
        for name in ("workers", "depth", "per_round_trip"):
            total = sum(getattr(replica, name) for replica in self.replica_set.serving)
            assert getattr(self.replica_set, name) == total
        for replica in self.replica_set.serving:
            assert replica.computing == sum(a.load is replica for a in self.computing)
            overtaken = [a for a in self.sending if a.dropped and a.is_late]
            assert replica.overtaken_transfers == sum(a.load is replica for a in overtaken)
            is_resting = replica.health.condition is Condition.RESTING
            assert not (is_resting and replica in self.replica_set.with_capacity)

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


def test_a_due_call_does_not_wait_behind_a_stalled_consumer():
    state = Faults()
    state.start(budget=0, prefetch_factor=None, kinds=["calls", "batches"])
    state.abandon(pick=0)
    state.die(pick=0)
    state.submit(pick=0, count=1)
    state.teardown()
    assert state.consumers[0].taken == [0]


@dataclass(eq=False)
class Node:
    """Its workers take tasks from one queue, and its link carries one result at a time."""

    task_s: float = 0.04
    transfer_s: float = 0.0
    workers: int = 1
    # Given a position: None, or "raise", "OSError", "crash" or "hang".
    fault: object = lambda position: None
    round_trip_s: float = 0.0

    def __post_init__(self):
        self.name = next(NAMES)
        self.free_at, self.link_free_at = [0.0] * self.workers, 0.0


class Simulation:
    """A consumer that is never late. `errors` gets what it is given instead of a batch."""

    def __init__(self, nodes, count, prefetch_factor=None):
        self.scheduler, self.now = Scheduler(1 << 30), 0.0
        replica_set = ReplicaSet(prefetch_factor=prefetch_factor)
        queue = TaskQueue(replica_set, None, hedge=True, retry_errors=True)
        for node in nodes:
            placement.admit(
                ReplicaLoad(replica_set, node, node.workers, round_trip_s=node.round_trip_s)
            )
        self.tasks = [Task(queue, position, None) for position in range(count)]
        self.errors, self.rests, self.sent, self.most_active = {}, [], 0, 0
        self._events, self._order, self._hanging = [], itertools.count(), set()
        waiting = self.tasks[::-1]
        for task in self.tasks:
            self.scheduler.submit(task)
        while waiting:
            while actions := self.scheduler.plan(self.now):
                for action in actions:
                    self._obey(action)
            self.most_active = max(self.most_active, len(queue.active))
            if waiting[-1].state is TaskState.DONE:
                self.scheduler.take(waiting.pop())
            else:
                self._advance()
        self.rate = count / self.now

    def _advance(self):
        deadline = self.scheduler.deadline
        assert self._events or deadline is not None, "deadlock"
        if deadline is not None and not (self._events and self._events[0][0] <= deadline):
            self.now = deadline
        else:
            self.now, _, event = heapq.heappop(self._events)
            event()

    def _at(self, when, event):
        heapq.heappush(self._events, (when, next(self._order), event))

    def _obey(self, action):
        if isinstance(action, GiveUp):
            self.errors[action.task.position] = self.now, action.outcome
        elif isinstance(action, Rested):
            self.rests.append((self.now, action.health.node))
        elif action.verb is Verb.SEND:
            self._compute(action.attempt, action.attempt.load.node)
        elif action.verb is Verb.PULL:
            attempt, node = action.attempt, action.attempt.load.node
            node.link_free_at = (
                max(self.now + node.round_trip_s, node.link_free_at) + node.transfer_s
            )
            self._at(
                node.link_free_at,
                lambda: self.scheduler.arrived(attempt, node.transfer_s, self.now),
            )
        elif action.verb is Verb.RELEASE and action.attempt in self._hanging:
            self._at(
                self.now + 2, lambda: self.scheduler.crashed(action.attempt, LOSS, False, self.now)
            )

    def _compute(self, attempt, node):
        scheduler, fault = self.scheduler, node.fault(attempt.task.position)
        self.sent += 1
        if fault == "hang":
            self._hanging.add(attempt)
        elif fault == "crash":
            self._at(self.now + 0.02, lambda: scheduler.crashed(attempt, LOSS, True, self.now))
        elif fault:
            result = raised(node.name, fault == "OSError")
            self._at(self.now + 0.001, lambda: scheduler.raised(attempt, result, self.now))
        else:
            done_at = max(self.now + node.round_trip_s, node.free_at[0]) + node.task_s
            heapq.heapreplace(node.free_at, done_at)
            report = node.task_s, node.round_trip_s, HELD if node.transfer_s else None
            self._at(done_at, lambda: scheduler.ready(attempt, 10, *report, self.now))


@pytest.mark.parametrize("slowest", [0.04, 0.16, 4, 1e9])
def test_an_uneven_pool_runs_near_its_summed_capacity(slowest):
    speeds = [0.04, 0.04, 0.04, slowest]
    run = Simulation([Node(each) for each in speeds], 2000)
    assert run.rate > 0.9 * sum(1 / each for each in speeds)
    assert any(task.duplicates for task in run.tasks) == (slowest > 1)


@pytest.mark.parametrize("transfer_s", [0, 0.0005], ids=["inline", "pulled"])
@pytest.mark.parametrize("round_trips_s", [[0.05], [0.2], [0.05, 0.05], [0, 0.05]], ids=str)
@pytest.mark.parametrize("workers", [1, 8])
def test_far_nodes_run_near_their_capacity(workers, round_trips_s, transfer_s):
    nodes = [Node(0.01, transfer_s, workers, round_trip_s=each) for each in round_trips_s]
    capacity = 100 * workers * len(nodes)
    run = Simulation(nodes, 6 * capacity if workers > 1 else 12 * capacity)
    assert run.rate > 0.85 * capacity and not run.rests and run.sent == len(run.tasks)


def test_a_far_and_narrow_link_is_kept_full_with_no_more_work_than_that_takes():
    run = Simulation([Node(0.001, 0.02, round_trip_s=0.2)], 1000)
    near = Simulation([Node(0.001, 0.02)], 1000)
    assert run.rate > 0.95 * near.rate and run.most_active < near.most_active + 60


def test_a_prefetch_factor_is_a_hard_limit_on_a_far_link_too():
    def run(prefetch_factor):
        return Simulation([Node(0.01, 0.0005, 2, round_trip_s=0.05)], 1000, prefetch_factor)

    assert run(2).most_active == 4
    assert run(16).most_active == 32 and run(16).rate > 0.9 * 200


def good(count):
    return [Node(0.05, 0.02, workers=2) for _ in range(count)]


UNWELL = {
    "raises": {"fault": lambda position: "OSError"},
    "lacks some files": {"fault": lambda position: position % 7 == 0 and "OSError"},
    "is killed for memory": {"fault": lambda position: "crash"},
    "hangs": {"fault": lambda position: "hang"},
    "hangs on some files": {"fault": lambda position: position % 7 == 0 and "hang"},
    "slow link": {"transfer_s": 0.4},
    "slower link": {"transfer_s": 3},
    "trickle": {"transfer_s": 1e6},
}


@pytest.mark.parametrize("prefetch_factor", [None, 2])
@pytest.mark.parametrize(("healthy", "unwell"), [(1, 1), (3, 1), (1, 5)])
@pytest.mark.parametrize("illness", UNWELL)
def test_unwell_nodes_cost_little(illness, healthy, unwell, prefetch_factor):
    bad = [
        Node(**{"task_s": 0.05, "transfer_s": 0.02, "workers": 2} | UNWELL[illness])
        for _ in range(unwell)
    ]
    run = Simulation(bad + good(healthy), 4000 * healthy, prefetch_factor)
    assert not run.errors and {node for _, node in run.rests} <= {node.name for node in bad}
    assert run.rate > 0.85 * 40 * healthy


def test_a_node_is_tried_again_with_growing_pauses_and_used_in_full_once_well():
    mended = Node(0.05, 0.02, 2, lambda position: position < 1500 and "raise")
    run = Simulation([mended, *good(1)], 8000)
    pauses = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(run.rests)]
    assert [int(pause) for pause in pauses] == [1, 2, 4, 8, 16]
    assert run.rate > 60


@pytest.mark.parametrize(
    ("nodes", "fault", "attempts"),
    [
        (1, "raise", 1),
        (1, "OSError", 2),
        (1, "crash", 3),
        (2, "raise", 2),
        (2, "crash", 3),
        (500, "raise", 500),
    ],
)
def test_a_batch_that_fails_everywhere_fails_soon_and_blames_no_node(nodes, fault, attempts):
    run = Simulation([Node(fault=lambda _: fault) for _ in range(nodes)], 1)
    assert (run.sent, run.rests) == (attempts, []) and run.errors[0][0] < 0.1


def test_a_chance_crash_on_the_one_healthy_node_is_no_verdict():
    crashes = [100]
    unlucky = Node(fault=lambda position: position in crashes and crashes.pop() and "crash")
    assert not Simulation([unlucky, Node(fault=lambda _: "OSError")], 200).errors and not crashes


def test_a_bug_is_hidden_neither_by_a_broken_mount_nor_by_a_node_that_hangs():
    buggy = Node(fault=lambda position: position == 200 and "raise")
    others = [Node(fault=lambda _: "OSError"), Node(fault=lambda _: "hang")]
    run = Simulation([*others, buggy], 201)
    [(when, outcome)] = run.errors.values()
    assert outcome.node == buggy.name and when < 200 * 0.04 + PATIENCE_S / 2


def test_stuck_attempts_never_use_up_a_batchs_chances():
    hangs = iter(["hang"] * 3)
    run = Simulation([Node(workers=4, fault=lambda at: at == 20 and next(hangs, None))], 30)
    assert not run.errors and run.tasks[20].duplicates == 3


class Waiting:
    """A batch has met a stale mount twice on one node, while another node was being built."""

    def __init__(self):
        self.scheduler, self.now, self.has_failed = Scheduler(1 << 30), 0.0, False
        self.replica_set = ReplicaSet(arriving=1)
        self.replica_set.turnaround.mean_s = 0.01
        self.ill, self.other = (
            ReplicaLoad(self.replica_set, ConnectedNode(name), 1) for name in "ab"
        )
        placement.admit(self.ill)
        self.task = Task(TaskQueue(self.replica_set, None, hedge=True, retry_errors=True), 0, None)
        self.scheduler.submit(self.task)
        self.run_until(1)
        assert len(self.task.failures.attempts) == 2

    def other_joins_and_hangs(self):
        placement.expect(self.replica_set, 0)
        placement.admit(self.other)

    def run_until(self, end, has_recovered=False):
        while self.task.state is TaskState.OPEN and self.now < end:
            self.has_failed = any(isinstance(a, GiveUp) for a in self.scheduler.plan(self.now))
            self.now += 0.1
            for attempt in [each for each in self.task.attempts if each.load is self.ill]:
                if has_recovered:
                    self.scheduler.ready(attempt, 10, 0.01, 0.0, None, self.now)
                else:
                    self.scheduler.raised(attempt, raised("a", is_os_error=True), self.now)


@pytest.mark.parametrize("has_recovered", [True, False])
@pytest.mark.parametrize("other", ["hangs", "is never built", "is left out"])
def test_a_node_is_asked_again_after_a_wait_for_another(other, has_recovered):
    batch = Waiting()
    batch.run_until(5)
    if other == "hangs":
        batch.other_joins_and_hangs()
    elif other == "is left out":
        placement.expect(batch.replica_set, 0)
    batch.run_until(2 * PATIENCE_S + 10, has_recovered)
    assert batch.task.state is TaskState.DONE and batch.has_failed is not has_recovered


def test_a_broken_mount_is_no_reason_to_hurry_an_unwell_node():
    batch = Waiting()
    assert batch.other.health.blame(PROOF, "a test", 0.0, 0.0)
    batch.other.health.condition = Condition.ON_TRIAL
    batch.other_joins_and_hangs()
    batch.run_until(PATIENCE_S)
    assert batch.task.state is TaskState.OPEN
