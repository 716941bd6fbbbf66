"""One stream's dedicated worker, and how it is replaced when it dies, fails or diverges."""

import logging
from collections import deque
from collections.abc import Callable

from rpcloader.errors import DatasetMismatchError
from rpcloader.net.messages import StreamReport
from rpcloader.payload import requests
from rpcloader.payload.pickling import pack_request
from rpcloader.payload.requests import Seek
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue, error_in, loss_error
from rpcloader.trainer.epochs.stream_cursor import StreamCursor, StreamProgress
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReceivedResult,
    Task,
    TaskQueue,
)

logger = logging.getLogger(__name__)

_READ_ON = pack_request(requests.Read(None))
# An exception that is no OSError is tried elsewhere only if getting there takes less than this.
_CHEAP_REPLAY_S = 10.0
# After a resume, only the number of batches tells whether a replay is long.
_CHEAP_REPLAY_BATCHES = 100
_FOR_UNREPEATABLE_STREAMS = (
    "Make the dataset depend only on its files and on seeded generators. Or give it a state_dict() "
    "and load_state_dict() that leave out no sample it holds back, and pass trust_state=True."
)
_FOR_UNREPEATABLE_BATCHES = (
    "Seed every generator that the dataset uses, and keep times and process ids out of its "
    'samples. If they don\'t depend on their worker, seeding="batch" needs no replay.'
)


class StreamWorker:
    """Keeps a few reads in flight from where `cursor` stands, oldest first.

    A new worker goes through the cursor's recovery plans until one is shown to lead back to the
    same place. A read that fails is tried on the other nodes before its error counts. Only `commit`
    moves the cursor, so starting again from it mends whatever Ctrl-C has left half done.
    """

    def __init__(
        self,
        deployment: Deployment,
        results: ResultQueue,
        progress: StreamProgress,
        index: int,
        cursor: StreamCursor,
        worker: DedicatedWorker | None = None,
        queue: TaskQueue | None = None,
    ) -> None:
        """`worker` is one from the last epoch, or one that is to run on a chosen node."""
        self.index, self.cursor = index, cursor
        self.worker = worker or DedicatedWorker()
        self.reads: deque[Task] = deque()
        self.error: Callable[[], BaseException] | None = None
        # Its process may not be where the cursor is, so the next read starts it again.
        self.is_torn = True
        # The longest that a read has taken, and all of them together, as a replay would.
        self.longest_read_s = self.replay_s = 0.0
        # Of its last delivered batch: the node, that node's workers, and how long the read took.
        self.node, self.node_workers, self.last_read_s = "", 1, 0.0
        # What has happened to the next batch so far.
        self.retries = 0
        self.avoid: set[str] = set()
        self._failures: list[ReceivedResult | Loss] = []
        self._accepted: Task | None = None
        self._deployment, self._results = deployment, results
        self._plan, self._feed = progress.plan, progress.feed
        only = progress.plan.only
        self._shared = progress.shared[index if only is None else only]
        self._queue = queue or results.queue
        self._plans: list[Seek] = []
        self._has_begun = False
        # How its pass begins, until the first read has been sent. Then that read, until it is back.
        self._begin: requests.StreamPass | None = None
        self._first_read: Task | None = None

    @property
    def can_jump(self) -> bool:
        """Whether a new worker may start from the dataset's own state, with no replay."""
        return self._plan.trusts_state and self.cursor.state is not None

    @property
    def may_run_twice(self) -> bool:
        """Whether a second worker may read it meanwhile, which would use up a queue's messages."""
        has_repeated = self._deployment.spec.history.streams_repeat
        return self._feed is not None or self._plan.trusts_state or has_repeated

    def has_batch(self) -> bool:
        """True also for an error that is the user's to see.

        It deals with all else itself: a lost worker, a failure on one node, the stream's end.
        """
        self.request_more()
        task = self.reads[0] if self.reads else None
        if self.error or task is None or task.outcome is None:
            return bool(self.error)
        if task is not self._accepted:
            self.is_torn = True
            self._examine(task, task.outcome)
            self.is_torn = False
        return bool(self.error) or task is self._accepted

    def request_more(self) -> None:
        if self.is_torn:
            self._start_again()
        elif len(self.reads) < self._plan.depth:
            self.is_torn = True
            self._top_up()
            self.is_torn = False

    def _examine(self, task: Task, outcome: ReceivedResult | Loss | Exception) -> None:
        if isinstance(outcome, Exception):
            self._accepted = task
        elif isinstance(outcome, Loss):
            self._recover(task, outcome)
        elif (report := outcome.stream_report) and report.diverged:
            self._try_next_plan(outcome.node, report)
        elif not (outcome.failure and self._try_elsewhere(outcome)):
            self._accept(task, outcome, report)

    def _accept(self, task: Task, result: ReceivedResult, report: StreamReport | None) -> None:
        result.retries, cursor = self.retries, self.cursor
        if result.failure:
            raised = [each for each in self._failures if isinstance(each, ReceivedResult)]
            telling = blame.most_telling([*raised, result])
            assert isinstance(telling, ReceivedResult)
            result.failure, result.node = telling.failure, telling.node
        else:
            for failure in (each for each in self._failures if each.node != result.node):
                self._deployment.blame_node(failure.node, blame.evidence_of(failure))
        if report:
            if task is self._first_read:
                self._note_arrival(self._plans[0])
            if kept := report.persistent_at_end or report.persistent_at_start:
                cursor.persistent_state, cursor.abandoned = kept, ()
            cursor.next_digest = None if report.ended else report.digest
            if report.persistent_names and not self._plan.streams:
                self._warn_of_persistent_state(report.persistent_names)
        if report and report.ended:
            self._deployment.shared_values.refuse_large_changes()
            self._end()
        else:
            self._accepted = task

    def _note_arrival(self, seek: Seek) -> None:
        if seek.skip and seek.state is None:
            self._deployment.spec.history.streams_repeat = True
        self.cursor.note_arrival(seek)

    def _recover(self, task: Task, loss: Loss) -> None:
        if loss.crashes:
            self._note_failure(loss)
            if not self._other_nodes() and not blame.deserves_another_try(self._failures):
                crashes = sum(isinstance(each, Loss) for each in self._failures)
                what = self.describe(task)
                self.error = lambda: loss_error(loss._replace(crashes=crashes), what)
                return
        self.retries += 1
        self._start_again()

    def _try_elsewhere(self, result: ReceivedResult) -> bool:
        is_cheap = self.can_jump or self.replay_s < _CHEAP_REPLAY_S
        if not (is_cheap or blame.is_os_error(result) or self._failures):
            return False
        self._note_failure(result)
        if not self._other_nodes() and not blame.deserves_another_try(self._failures):
            return False
        self.retries += 1
        self._start_again()
        return True

    def _note_failure(self, failure: ReceivedResult | Loss) -> None:
        self._failures.append(failure)
        self.avoid.add(failure.node)

    def _other_nodes(self) -> set[str]:
        return self._deployment.serving_nodes - self.avoid

    def _try_next_plan(self, node: str, report: StreamReport) -> None:
        if report.raised and self._other_nodes() - {node}:
            self.avoid.add(node)  # The way back may well be right, and only this node unable.
            self._restart(self._plans)
            return
        plans = self._plans[1:]
        finding = (
            f"{self._name} does not repeat on {node}: its first {self.cursor.delivered} "
            "batches came out differently when made again"
        )
        raised = [each for each in self._failures if isinstance(each, ReceivedResult)]
        if raised and not plans:
            what = f"in {self.describe(self.reads[0])}"
            self.error = lambda: error_in(raised[0], what)
        elif not plans:
            cause = f", with {report.raised}" if report.raised else ""
            remedy = _FOR_UNREPEATABLE_BATCHES if self._feed else _FOR_UNREPEATABLE_STREAMS
            self.error = lambda: DatasetMismatchError(
                f"{finding}{cause}, so going on would repeat or skip samples. {remedy}"
            )
        else:
            self._restart(plans)

    def _warn_of_persistent_state(self, names: tuple[str, ...]) -> None:
        self._deployment.warn_once(
            "persistent state",
            f"iterating the dataset changed its {', '.join(names)} on the node, where that lasts "
            "into later epochs. The trainer's copy doesn't show it, and setting the original value "
            "again there doesn't undo it. For a fresh copy each epoch, use num_workers=1.",
        )

    def commit(self) -> None:
        """The batch that `has_batch` found is delivered."""
        self.is_torn, outcome = True, self.reads[0].outcome
        if isinstance(outcome, ReceivedResult) and outcome.stream_report:
            self.cursor.advance(outcome.stream_report)
            self.longest_read_s = max(self.longest_read_s, outcome.timing.total_s)
            self.replay_s += outcome.timing.total_s
            self.node, self.node_workers = outcome.node, outcome.workers
            self.last_read_s = outcome.timing.total_s
            self.retries, self.avoid, self._failures = 0, set(), []
            self._drop_oldest_read()
            self._top_up()
        else:
            self._end()  # It failed outside the dataset's code, and its place is unknown.
        self.is_torn = False

    def describe(self, task: Task) -> str:
        if self._feed:
            return f"batch {task.position}"
        return f"batch {task.position // self._plan.count} of stream {self.index}"

    @property
    def _name(self) -> str:
        return f"{'worker' if self._feed else 'stream'} {self.index}"

    def stop(self) -> None:
        self._drop_reads()
        self._deployment.close_dedicated(self.worker)

    def _end(self) -> None:
        self.cursor.ended = True
        if self._plan.continued:
            self._drop_reads()
        else:
            self.stop()

    def _start_again(self) -> None:
        self._restart(self.cursor.recovery_plans(self._plan.trusts_state))

    def _restart(self, plans: list[Seek]) -> None:
        was_running = self._has_begun
        if was_running:
            self.stop()
            self.worker = DedicatedWorker(avoid=frozenset(self.avoid))
        self._has_begun, self._plans = True, plans
        if not self.cursor.ended:
            self._begin = self._pass(plans[0], was_running or self.cursor.is_loaded)
            self._tell_of_long_replay(plans[0].skip)
            self._top_up()
        self.is_torn = False

    def _tell_of_long_replay(self, batches: int) -> None:
        took_s = self.replay_s * batches / max(1, self.cursor.delivered)
        if took_s > _CHEAP_REPLAY_S or (not took_s and batches > _CHEAP_REPLAY_BATCHES):
            remedy = " A complete state_dict() and trust_state=True would spare it that."
            logger.warning(
                "%s makes %d batches again to get back to its place, which takes %s.%s",
                self._name,
                batches,
                f"about {took_s:.0f} s" if took_s else "as long as it did before",
                "" if self._feed else remedy,
            )

    def _pass(self, seek: Seek, is_recovery: bool) -> requests.StreamPass:
        plan, cursor = self._plan, self.cursor
        stream = self.index if plan.only is None else plan.only
        batches = self._feed.batches[stream :: self._stride][: seek.skip] if self._feed else []
        return requests.StreamPass(
            stream=stream,
            streams=plan.streams,
            base_seed=plan.base_seed,
            shared_seed=plan.base_seed if plan.shared_seed is None else plan.shared_seed,
            number=plan.number,
            reseed=cursor.reseed,
            continued=plan.continued,
            persistent_state=cursor.persistent_state,
            abandoned=cursor.abandoned,
            must_be_exact=is_recovery and not plan.trusts_state,
            position=cursor.delivered,
            seek=seek,
            skipped_batches=tuple(batches),
            shared_changes=self._shared.changes,
        )

    @property
    def _stride(self) -> int:
        return max(1, self._plan.streams)

    def _top_up(self) -> None:
        plan, feed, values = self._plan, self._feed, self._deployment.shared_values
        depth = plan.torch_depth if values.followed and plan.torch_depth else plan.depth
        while len(self.reads) < depth and not self.cursor.ended:
            count, batch = self.cursor.delivered + len(self.reads), None
            if feed:
                place = count * self._stride + (self.index if plan.only is None else plan.only)
                if place < len(feed.batches):
                    batch = feed.batches[place]
                elif not feed.is_complete or place - self._stride >= len(feed.batches):
                    return  # The sampler has yet to give it, or the pass's end has been asked for.
            read = requests.Read(self._begin, batch, self._shared.for_request(count, values))
            begin, self._begin = self._begin, None
            request = pack_request(read) if any(read) else _READ_ON
            # In the order of delivery, so that the scheduler knows which one is due.
            task = Task(self._queue, count * plan.count + self.index, request, self.worker)
            self._first_read = task if begin else self._first_read
            self.reads.append(task)
            self._results.submit_soon([task])

    def _drop_oldest_read(self) -> None:
        self._results.take(self.reads[0])
        self.reads.popleft()

    def _drop_reads(self) -> None:
        while self.reads:
            self._results.take(self.reads[-1])
            self.reads.pop()
