"""One stream of an epoch, and how its reader is replaced.

Whatever the reason, a new Reader starts from the stream's cursor, has to prove that it gives the
same batches, and is swapped in. After a fault it is swapped in at once, and its first read is the
proof. Otherwise it is a standby, and the old reader goes on until the standby is ready.
"""

import logging
import math
import time
from collections.abc import Callable

from rpcloader.errors import DatasetMismatchError, worded
from rpcloader.net.messages import StreamReport
from rpcloader.payload.requests import Seek
from rpcloader.trainer.client.result_queue import error_in, loss_error
from rpcloader.trainer.epochs.reader import Reader, Reason, StreamSource, report_of
from rpcloader.trainer.epochs.stream_cursor import StreamCursor
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.health import PROOF
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    FailedAttempt,
    Failures,
    Loss,
    ReceivedResult,
    Task,
)

logger = logging.getLogger(__name__)

# A stream that gives nothing for this long, and for several of its slowest reads, may be stuck.
_STUCK_AFTER_S = 10.0
_STUCK_AFTER_READS = 4
# An exception that is no OSError is tried on another node only if the replay is shorter than this.
_CHEAP_REPLAY_S = 10.0
# After a resume, only the number of batches tells whether a replay is long.
_CHEAP_REPLAY_BATCHES = 100
_FOR_UNREPEATABLE_STREAMS = (
    "Make the dataset depend only on its files and on seeded generators. Or give it a state_dict() "
    "and load_state_dict() that leave out no sample it holds back, and pass trust_state=True."
)
_FOR_UNREPEATABLE_BATCHES = (
    "Seed every generator that the dataset uses, and keep times and process ids out of its "
    'samples. If the samples don\'t depend on their worker, pass seeding="batch", which needs no '
    "replay."
)


class _Trouble:
    """What has gone wrong with the stream's next batch so far."""

    def __init__(self) -> None:
        self.retries = self.rescues = 0
        self.failures = Failures()
        # The read whose failure was counted last.
        self.failed_read: Task | None = None
        # The nodes that the next reader avoids, and those that raised on the way to the cursor.
        self.avoid: set[str] = set()
        self.unable: set[str] = set()
        # When a standby is next started, if the batch has not come by then.
        self.rescue_at: float | None = None


class Stream:
    """Gives a stream's batches in order, through the loss, failure or stall of its readers.

    The epoch's Position has the stream's cursor. The reader is in step only while it holds that
    very cursor, and is replaced otherwise, which mends whatever Ctrl-C has left half done.
    """

    def __init__(self, source: StreamSource, index: int, worker: DedicatedWorker | None) -> None:
        """`worker` is the stream's process of the last epoch, if that persists."""
        self.index, self._source = index, source
        self._deployment, self._bookmark = source.deployment, source.progress.bookmark
        self._plan, self._is_fed = source.progress.plan, source.progress.feed is not None
        # Makes the error that has ended the stream. Each call gives a new exception.
        self.error: Callable[[], BaseException] | None = None
        # The longest time of a read, and the time of all of them, which a replay would take again.
        self._longest_read_s = self.replay_s = 0.0
        self._accepted: Task | None = None
        self._trouble: _Trouble | None = None
        self.standbys: list[Reader] = []
        self.reader = self._new_reader(Reason.NEW_EPOCH, worker or DedicatedWorker(), self.cursor)

    @property
    def cursor(self) -> StreamCursor:
        return self._bookmark.now.cursors[self.index]

    @property
    def is_in_step(self) -> bool:
        return self.reader.cursor is self.cursor and not self.reader.is_torn

    @property
    def can_jump(self) -> bool:
        """Whether a new reader may start from the dataset's own state, with no replay."""
        return self._plan.trusts_state and self.cursor.state is not None

    @property
    def may_run_twice(self) -> bool:
        """Whether two readers may read it at once. They would use up a queue's messages."""
        has_repeated = self._deployment.spec.records.streams_repeat
        return self._is_fed or self._plan.trusts_state or has_repeated

    @property
    def _name(self) -> str:
        return f"{'worker' if self._is_fed else 'stream'} {self.index}"

    def describe(self, task: Task) -> str:
        if self._is_fed:
            return f"batch {task.position}"
        return f"batch {task.position // self._plan.count} of stream {self.index}"

    # Delivering

    def request_more(self) -> None:
        if not self.error:
            if not self.is_in_step:
                self._restart()
            self.reader.top_up()

    def has_batch(self) -> bool:
        """Whether the next batch is here, or an error that the user must see in its place.

        This is also where a lost worker, a failure on one node and the stream's end are handled.
        """
        self.request_more()
        if self.standbys and self.reader.outcome is None:
            self._let_standbys_overtake()
        reader = self.reader
        task = reader.reads[0] if reader.reads else None
        if self.error or task is None or task.outcome is None:
            return bool(self.error)
        if task is not self._accepted:
            reader.is_torn = True
            self._examine(task, task.outcome)
            reader.is_torn = False
        return bool(self.error) or task is self._accepted

    def commit(self) -> None:
        """Counts the batch that `has_batch` found as delivered."""
        reader, bookmark = self.reader, self._bookmark
        result = reader.reads[0].outcome
        if report := report_of(result):
            reader.advance(result, report)
            self._longest_read_s = max(self._longest_read_s, result.timing.total_s)
            self.replay_s += result.timing.total_s
        else:
            reader.end()  # The read failed outside the dataset's code, so its place is unknown.
        bookmark.deliver(bookmark.now.after_read(self.index, reader.cursor))
        self._trouble = None
        if self.standbys:
            self._drop_late_rescuers()

    def _examine(self, task: Task, outcome: ReceivedResult | Loss | Exception) -> None:
        if isinstance(outcome, Exception):
            self._accepted = task
        elif isinstance(outcome, Loss):
            if outcome.crashes:
                self._after_failure(task, outcome)
            else:
                self._retry()
        elif (report := outcome.stream_report) and report.diverged:
            self._after_divergence(task, outcome.node, report)
        elif outcome.failure and self._is_worth_retrying(outcome):
            self._after_failure(task, outcome)
        else:
            self._accept(task, outcome)

    def _accept(self, task: Task, result: ReceivedResult) -> None:
        if trouble := self._trouble:
            result.retries = trouble.retries
            for failed in () if result.failure else trouble.failures.attempts:
                if failed.node != result.node:
                    self._deployment.blame_node(failed.node, blame.evidence_of(failed.outcome))
        if report := result.stream_report:
            if report.ended:
                self._deployment.shared_values.refuse_large_changes()
            self.reader.accept(report)
            if report.ended:
                self.reader.end()
            self._publish_cursor()
            if self.standbys:
                self._drop_late_rescuers()
            if report.persistent_names and not self._plan.streams:
                self._warn_of_persistent_state(report.persistent_names)
        self._accepted = None if report and report.ended else task

    def _publish_cursor(self) -> None:
        self._bookmark.now = self._bookmark.now.with_cursor(self.index, self.reader.cursor)

    def _warn_of_persistent_state(self, names: tuple[str, ...]) -> None:
        self._deployment.warn_once(
            "persistent state",
            f"iterating the dataset changed its {', '.join(names)} on the node, and the change "
            "lasts into later epochs. The trainer's copy doesn't show it, and assigning the "
            "original value there doesn't undo it. For a fresh copy each epoch, use num_workers=1.",
        )

    # Starting a reader and swapping it in

    def _new_reader(
        self,
        reason: Reason,
        worker: DedicatedWorker,
        cursor: StreamCursor,
        seeks: list[Seek] | None = None,
    ) -> Reader:
        reader = Reader(self._source, self.index, cursor, reason, worker, seeks)
        batches = 0 if cursor.ended else reader.seeks[0].skip
        took_s = self.replay_s * batches / max(1, cursor.delivered)
        if took_s > _CHEAP_REPLAY_S or (not took_s and batches > _CHEAP_REPLAY_BATCHES):
            remedy = " To avoid that, give it a complete state_dict() and pass trust_state=True."
            logger.warning(
                "%s makes %d batches again to get back to its place, which takes %s.%s",
                self._name,
                batches,
                f"about {took_s:.0f} s" if took_s else "as long as it did before",
                "" if self._is_fed else worded(remedy),
            )
        return reader

    def start_standby(
        self,
        reason: Reason,
        worker: DedicatedWorker,
        cursor: StreamCursor,
        seeks: list[Seek] | None = None,
    ) -> Reader:
        standby = self._new_reader(reason, worker, cursor, seeks)
        self.standbys.append(standby)
        # A rescuer may start ahead of the loop. Further reads would fix shared values too early.
        standby.top_up(1 if reason is Reason.STUCK else 0)
        return standby

    def swap_in(self, reader: Reader) -> None:
        """Replaces the stream's reader with one that stands at the same place."""
        if reader in self.standbys:
            self.standbys.remove(reader)
            self.drop_standbys()
        self.reader.stop()
        self.reader = reader
        self._publish_cursor()
        reader.top_up()

    def drop(self, standby: Reader) -> None:
        standby.stop()
        self.standbys.remove(standby)

    def drop_standbys(self) -> None:
        for standby in list(self.standbys):
            self.drop(standby)

    def _restart(self, seeks: list[Seek] | None = None) -> None:
        worker = DedicatedWorker(avoid=frozenset(self._trouble.avoid if self._trouble else ()))
        self.swap_in(self._new_reader(Reason.RESTART, worker, self.cursor, seeks))

    # After a fault

    def _in_trouble(self) -> _Trouble:
        self._trouble = self._trouble or _Trouble()
        return self._trouble

    def _retry(self) -> None:
        self._in_trouble().retries += 1
        self._restart()

    def _is_worth_retrying(self, result: ReceivedResult) -> bool:
        """A bug in the dataset should show at once, and not after a long replay on each node."""
        has_failed_before = bool(self._trouble and self._trouble.failed_read)
        is_cheap = self.can_jump or self.replay_s < _CHEAP_REPLAY_S
        return is_cheap or has_failed_before or blame.is_os_error(result)

    def _after_failure(self, task: Task, outcome: ReceivedResult | Loss) -> None:
        """While the answer is to wait, the read stays where it is, and this is called again."""
        trouble = self._in_trouble()
        if task is not trouble.failed_read:
            self._count_failure(task, outcome)
        trouble.failures, step = self._deployment.next_step(trouble.failures)
        if isinstance(step, blame.WaitUntil):
            return
        if isinstance(step, blame.TryOn) and (nodes := set(step.nodes) - trouble.unable):
            trouble.avoid = self._deployment.serving_nodes - nodes
            self._retry()
            return
        shown, what = (
            step.outcome if isinstance(step, blame.Raise) else outcome,
            self.describe(task),
        )
        if isinstance(shown, Loss):
            self.error = lambda: loss_error(shown, what)
        elif isinstance(outcome, Loss):
            self.error = lambda: error_in(shown, f"in {what}")
        else:
            # The worker lives, so the error takes the batch's place and the stream goes on.
            outcome.failure, outcome.node = shown.failure, shown.node
            self._accept(task, outcome)

    def _count_failure(self, task: Task, outcome: ReceivedResult | Loss) -> None:
        trouble = self._in_trouble()
        failed = FailedAttempt(outcome.node, outcome, self.reader.started_at, time.monotonic())
        trouble.failures, trouble.failed_read = trouble.failures.plus(failed), task

    def _after_divergence(self, task: Task, node: str, report: StreamReport) -> None:
        """Tries the same seek on another node if this node raised, and else the next seek."""
        trouble, seeks = self._in_trouble(), self.reader.seeks
        if report.raised and self._deployment.serving_nodes - trouble.avoid - {node}:
            trouble.unable.add(node)
            trouble.avoid.add(node)
            self._restart(seeks)
            return
        outcomes = (failed.outcome for failed in trouble.failures.attempts)
        if len(seeks) > 1:
            self._restart(seeks[1:])
        elif raised := [each for each in outcomes if isinstance(each, ReceivedResult)]:
            self.error = lambda: error_in(raised[0], f"in {self.describe(task)}")
        else:
            cause = f", with {report.raised}" if report.raised else ""
            remedy = _FOR_UNREPEATABLE_BATCHES if self._is_fed else _FOR_UNREPEATABLE_STREAMS
            self.error = lambda: DatasetMismatchError(
                f"{self._name} does not repeat on {node}: its first {self.cursor.delivered} "
                f"batches came out differently when made again{cause}, so going on would repeat or "
                f"skip samples. {remedy}"
            )

    # When the stream seems stuck

    def seems_stuck(self, now: float) -> bool:
        """Call this while the loop waits for the stream. The first call starts the clock."""
        trouble = self._in_trouble()
        if trouble.rescue_at is None:
            trouble.rescue_at = now + self._patience_s
        return now >= trouble.rescue_at

    @property
    def _patience_s(self) -> float:
        return max(_STUCK_AFTER_S, _STUCK_AFTER_READS * self._longest_read_s)

    def awaited_nodes(self) -> set[str]:
        """Returns the node that owes the stream's own reader a batch, if any does."""
        unanswered = [task for task in self.reader.reads if task.outcome is None]
        return set(self._deployment.locate(unanswered[0]) if unanswered else ())

    def rescue(self, now: float) -> None:
        """Starts a standby on another node, at the first batch that has not come.

        The stream keeps its reader, which may only be slow. The first to have the batch goes on.
        """
        trouble, rescuers = self._in_trouble(), self._rescuers()
        trouble.rescue_at = now + self._patience_s * 2**trouble.rescues + self.replay_s
        busy = self.awaited_nodes().union(
            *(self._deployment.locate(each.reads[0]) for each in rescuers if each.reads)
        )
        free = self._deployment.serving_nodes - busy
        cursor = self.reader.after_answered_reads()
        if self.error or cursor is None or not (free and self.is_in_step):
            return
        if not self.may_run_twice:
            trouble.rescue_at = math.inf
            logger.warning(
                "stream %d seems stuck. It is not started on another node too, as a second reader "
                "could use up its samples. If that is safe, %s.",
                self.index,
                worded("pass trust_state=True"),
            )
            return
        logger.warning("%s seems stuck, and is started on another node too", self._name)
        trouble.rescues += 1
        avoid = busy | trouble.avoid if free - trouble.avoid else busy
        self.start_standby(Reason.STUCK, DedicatedWorker(avoid=frozenset(avoid)), cursor)

    @property
    def is_being_rescued(self) -> bool:
        return bool(self._rescuers())

    def _rescuers(self) -> list[Reader]:
        return [standby for standby in self.standbys if standby.reason is Reason.STUCK]

    def _drop_late_rescuers(self) -> None:
        """Drops the rescuers of a batch, or of an end, that the stream's own reader has given."""
        for standby in self._rescuers():
            if standby.first_batch < self.cursor.delivered or self.cursor.ended:
                self.drop(standby)

    def _let_standbys_overtake(self) -> None:
        """Swaps in a standby that has the batch for which the stream's own reader is awaited."""
        for standby in self._rescuers():
            outcome = standby.outcome
            if outcome is None or standby.cursor.delivered > self.cursor.delivered:
                continue
            report = report_of(outcome)
            has_failed = isinstance(outcome, ReceivedResult) and outcome.failure is not None
            # A failure counts as the batch only if it came from making that batch.
            has_arrived = report and not report.diverged and (report.raised or not has_failed)
            if has_arrived and standby.catch_up(self.cursor):
                self._overtake(standby, has_failed)
                return
            self.drop(standby)
            if report and report.diverged and len(standby.seeks) > 1:
                worker = DedicatedWorker(avoid=standby.worker.avoid)
                self.start_standby(Reason.STUCK, worker, standby.cursor, standby.seeks[1:])
            elif isinstance(outcome, ReceivedResult | Loss):
                self._in_trouble().avoid.add(outcome.node)

    def _overtake(self, standby: Reader, has_failed: bool) -> None:
        trouble = self._in_trouble()
        trouble.retries += 1
        for node in self.awaited_nodes():
            trouble.avoid.add(node)
            if has_failed:
                # Unless the hang counts, the standby's error would be tried on that node for ever.
                self._count_failure(self.reader.reads[0], Loss(node, "a hang"))
            self._deployment.blame_node(
                node, blame.Evidence(PROOF, "a stream hung there on a batch")
            )
        self.swap_in(standby)
