"""A replica's workers under cancellations, deaths and delays, with no processes."""

from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rpcloader.net.messages import Crashed, InlinePayload, Returned, SubmitAttempt
from rpcloader.node.supervisor.scheduling.fair_share import FairShare, ReplicaQueue, Usage
from rpcloader.node.supervisor.scheduling.records import NodeAttempt
from rpcloader.node.supervisor.scheduling.worker_group import (
    PIPELINE_STALLED_S,
    STUCK_AFTER_S,
    Abandon,
    Pipeline,
    Start,
    StartWorker,
    StopWorker,
    WorkerGroup,
)

QUICK_S = 1e-5
PICK = st.integers(0, 100)


class Node:
    """Plays the supervisor and the workers' processes."""

    def __init__(self, workers, may_divide=False):
        self.now, self.fair_share = 0.0, FairShare(workers, 1 << 30)
        self.group = WorkerGroup(self.fair_share, ReplicaQueue(Usage(), workers), may_pipeline=True)
        self.group.may_divide = may_divide
        # What each live process has been sent and has yet to finish.
        self.processes = {}
        self.attempts, self.answers = [], {}

    def submit(self, dedicated_worker=0, and_turn=True):
        request = InlinePayload(b"", [])
        message = SubmitAttempt(len(self.attempts), 1, dedicated_worker, request, True, False, True)
        queue, dedicated = self.group._queue, bool(dedicated_worker)
        self.attempts.append(NodeAttempt(queue, dedicated, message=message, request=request))
        self.group.accept(self.attempts[-1], self.now)
        if and_turn:
            self.turn()
        return self.attempts[-1]

    def resize(self, workers):
        self.fair_share.slots = workers
        self.group.resize(workers, self.now)
        self.turn()

    def at_work(self):
        """The attempt of each busy worker, in order."""
        return sorted(self.processes[worker][0] for worker in self.busy())

    def turn(self):
        if self.group.deadline is not None and self.group.deadline <= self.now:
            self.group.check_time(self.now)
        while attempt := self.fair_share.start_next(self.now):
            self.group.start(attempt)
        self.group.fill_pipelines(self.now)
        while self.group.actions:
            match self.group.actions.popleft():
                case StartWorker(worker):
                    self.processes[worker] = deque()
                case StopWorker(worker):
                    del self.processes[worker]
                case Start(worker, attempt):
                    assert not self.processes[worker]
                    self.processes[worker].append(attempt.message.attempt)
                case Pipeline(worker, attempts):
                    self.processes[worker] += [attempt.message.attempt for attempt in attempts]
                case Abandon(_, reply):
                    self.answer(reply.attempt, reply)

    def answer(self, number, reply):
        assert number not in self.answers, "an attempt was answered twice"
        self.answers[number] = reply

    def busy(self):
        return [worker for worker, sent in self.processes.items() if sent]

    def unanswered(self):
        return [each for each in self.attempts if each.message.attempt not in self.answers]

    def finish(self, worker):
        number, attempt = self.processes[worker].popleft(), worker.running
        assert attempt.message.attempt == number, "a result would go to another attempt"
        self.group.finished(worker, QUICK_S, 0, self.now)
        if attempt.is_awaited and not attempt.is_cancelled:
            self.answer(number, "result")
        self.turn()

    def wait(self, seconds):
        self.now += seconds
        self.turn()


class Faults(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 3), may_divide=st.booleans())
    def start(self, workers, may_divide):
        self.node = Node(workers, may_divide)

    @rule(workers=st.integers(1, 4))
    def resize(self, workers):
        self.node.resize(workers)

    @rule(count=st.integers(1, 6), dedicated_worker=st.sampled_from([0, 0, 1, 2]))
    def submit(self, count, dedicated_worker):
        for _ in range(count):
            self.node.submit(dedicated_worker)

    @precondition(lambda self: self.node.busy())
    @rule(pick=PICK)
    def finish(self, pick):
        self.node.finish(picked(self.node.busy(), pick))

    @precondition(lambda self: self.node.unanswered())
    @rule(pick=PICK)
    def cancel(self, pick):
        self.node.group.cancel(picked(self.node.unanswered(), pick), self.node.now)
        self.node.turn()

    @precondition(lambda self: self.node.processes)
    @rule(pick=PICK)
    def die(self, pick):
        self.node.group.retire(picked([*self.node.processes], pick), "a test", True, self.node.now)
        self.node.turn()

    @rule(number=st.sampled_from([1, 2]))
    def close_dedicated(self, number):
        self.node.group.close_dedicated(number, self.node.now)
        self.node.turn()

    @rule(seconds=st.sampled_from([0.01, 0.3, 3]))
    def delay(self, seconds):
        self.node.wait(seconds)

    @invariant()
    def each_busy_worker_holds_one_slot(self):
        assert self.node.fair_share.running == len(self.node.busy())

    @invariant()
    def a_dedicated_worker_keeps_order(self):
        for worker in (1, 2):
            own = [a.message.attempt for a in self.node.attempts if is_for(a, worker)]
            results = [n for n, reply in self.node.answers.items() if reply == "result"]
            assert [n for n in results if n in own] == [n for n in own if n in results]

    def teardown(self):
        if node := getattr(self, "node", None):
            while node.busy():
                node.finish(node.busy()[0])
            assert not node.unanswered()
            node.group.close(node.now)
            node.turn()
            assert not node.processes and node.fair_share.held_bytes == 0


def picked(items, pick):
    return items[pick % len(items)]


def is_for(attempt, worker):
    return attempt.message.dedicated_worker == worker


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=100, stateful_step_count=40)


def test_a_worker_stuck_on_a_cancelled_attempt_is_replaced_without_blame():
    node = Node(1)
    node.group.cancel(node.submit(), node.now)
    node.submit()
    [stuck] = node.processes
    node.wait(STUCK_AFTER_S - 0.1)
    assert not node.answers
    node.wait(0.2)
    assert node.answers == {0: Crashed(0, "being stuck", suspect=False)}
    assert stuck not in node.processes and [*node.processes.values()] == [deque([1])]


def test_quick_attempts_are_pipelined_and_move_on_when_one_stalls():
    node = Node(2)
    node.submit()
    node.finish(node.busy()[0])
    for _ in range(8):
        node.submit()
    slow, quick = node.busy()
    assert len(node.processes[slow]) > 1
    while quick in node.busy():
        node.finish(quick)
    node.wait(PIPELINE_STALLED_S + 0.01)
    while quick in node.busy():
        node.finish(quick)
    assert node.unanswered() == [slow.running]


def test_a_dedicated_worker_is_never_replaced_and_only_what_ran_is_suspect():
    node = Node(1)
    node.submit(7)
    node.submit(7)
    node.group.retire(node.busy()[0], "SIGKILL", True, node.now)
    node.submit(7)
    assert [reply.suspect for reply in node.answers.values()] == [True, False, False]
    assert not node.processes


def test_draining_hands_back_what_has_not_begun():
    node = Node(1)
    node.submit()
    node.submit()
    node.group.hand_back_waiting(node.now)
    node.finish(node.busy()[0])
    assert node.answers == {0: "result", 1: Returned(1)}


def test_all_workers_share_the_first_batches_and_then_take_one_each():
    node = Node(2, may_divide=True)
    for _ in range(5):
        node.submit(and_turn=False)
    node.turn()
    seen = []
    while node.busy():
        seen.append(node.at_work())
        for worker in sorted(node.busy(), key=lambda worker: worker.running.is_awaited):
            node.group.finished(worker, 1.0, 0, node.now)
            node.processes[worker].popleft()
        node.turn()
    assert seen == [[0, 0], [1, 1], [2, 3], [4, 4]]


def test_quick_samples_are_not_divided_and_small_batches_get_few_helpers():
    node = Node(4, may_divide=True)
    node.group.note_samples(batch_samples=1000, loaded=1000, loading_s=0.01)
    node.submit()
    node.group.note_samples(batch_samples=2, loaded=2, loading_s=1.0)
    node.submit()
    assert node.at_work() == [0, 1, 1]


def test_a_helper_that_is_stuck_is_replaced_once_its_batch_has_gone():
    node = Node(2, may_divide=True)
    owner = node.submit().worker
    node.finish(owner)
    node.wait(STUCK_AFTER_S + 0.1)
    assert node.answers == {0: "result"} and [*node.processes] == [owner]


def test_workers_that_are_no_longer_wanted_end_once_idle():
    node = Node(3)
    for _ in range(3):
        node.submit()
    node.resize(1)
    while node.busy():
        node.finish(node.busy()[0])
    assert len(node.answers) == 3 and len(node.processes) == 1
