"""One stream's dedicated worker, and how it is replaced when it dies, fails or diverges."""

from collections import deque
from collections.abc import Callable

from rpcloader.errors import DatasetMismatchError
from rpcloader.net.messages import StreamReport
from rpcloader.payload import requests
from rpcloader.payload.pickling import pack_request
from rpcloader.payload.requests import Seek
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue, error_in, loss_error
from rpcloader.trainer.epochs.stream_cursor import StreamCursor, StreamPlan
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReceivedResult,
    Task,
    TaskQueue,
)

_READ_ON = pack_request(requests.Read(None))
# An exception that is no OSError is tried elsewhere only if getting there takes less than this.
_CHEAP_REPLAY_S = 10.0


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
        plan: StreamPlan,
        index: int,
        cursor: StreamCursor,
        idle: tuple[DedicatedWorker, int] | None = None,
        queue: TaskQueue | None = None,
    ) -> None:
        """`idle` is a worker from the last epoch, and the number of reads that it was asked for."""
        self.index, self.cursor = index, cursor
        self.worker, self._earlier_reads = idle or (DedicatedWorker(), 0)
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
        self._deployment, self._results, self._plan = deployment, results, plan
        self._queue = queue or results.queue
        self._plans: list[Seek] = []
        self._has_begun = False

    def has_batch(self) -> bool:
        """Or an error for the user. Deals with all else: a lost worker, a failure, the end."""
        if self.is_torn:
            self._restart(self.cursor.recovery_plans())
        task = self.reads[0] if self.reads else None
        if self.error or task is None or task.outcome is None:
            return bool(self.error)
        if task is not self._accepted:
            self.is_torn = True
            self._examine(task, task.outcome)
            self.is_torn = False
        return bool(self.error) or task is self._accepted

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
            kept = report.persistent_at_end or report.persistent_at_start
            cursor.persistent_state = kept or cursor.persistent_state
            cursor.next_digest = None if report.ended else report.digest
            if report.persistent_names and not self._plan.streams:
                self._warn_of_persistent_state(report.persistent_names)
        if report and report.ended:
            self._end()
        else:
            self._accepted = task

    def _recover(self, task: Task, loss: Loss) -> None:
        if loss.crashes:
            self._note_failure(loss)
            if not self._other_nodes() and not blame.deserves_another_try(self._failures):
                crashes = sum(isinstance(each, Loss) for each in self._failures)
                what = self.describe(task)
                self.error = lambda: loss_error(loss._replace(crashes=crashes), what)
                return
        self.retries += 1
        self._restart(self.cursor.recovery_plans())

    def _try_elsewhere(self, result: ReceivedResult) -> bool:
        is_cheap = self.cursor.state is not None or self.replay_s < _CHEAP_REPLAY_S
        if not (is_cheap or blame.is_os_error(result) or self._failures):
            return False
        self._note_failure(result)
        if not self._other_nodes() and not blame.deserves_another_try(self._failures):
            return False
        self.retries += 1
        self._restart(self.cursor.recovery_plans())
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
            f"stream {self.index} does not repeat on {node}: its first {self.cursor.delivered} "
            "batches came out differently when made again"
        )
        raised = [each for each in self._failures if isinstance(each, ReceivedResult)]
        if raised and not plans:
            what = f"in {self.describe(self.reads[0])}"
            self.error = lambda: error_in(raised[0], what)
        elif not plans:
            cause = f", with {report.raised}" if report.raised else ""
            self.error = lambda: DatasetMismatchError(
                f"{finding}{cause}, so going on would repeat or skip samples. Make the dataset "
                "depend only on its files and the global generators, or give it state_dict() and "
                "load_state_dict()."
            )
        else:
            if plans[0] == Seek(self.cursor.state):
                text = f"{finding}. It goes on from the dataset's own state_dict(), unchecked."
                self._deployment.warn_once("unchecked", text)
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
            self._request(_READ_ON)
        else:
            self._end()  # It failed outside the dataset's code, and its place is unknown.
        self.is_torn = False

    def describe(self, task: Task) -> str:
        return f"batch {task.position // self._plan.count} of stream {self.index}"

    def stop(self) -> None:
        self._drop_reads()
        self._deployment.close_dedicated(self.worker)

    def _end(self) -> None:
        self.cursor.ended = True
        if self._plan.continued:
            self._drop_reads()
        else:
            self.stop()

    def _restart(self, plans: list[Seek]) -> None:
        if self._has_begun:
            self.stop()
            self.worker = DedicatedWorker(avoid=frozenset(self.avoid))
        self._has_begun, self._plans = True, plans
        if not self.cursor.ended:
            self._request(pack_request(requests.Read(self._pass(plans[0]))))
            for _ in range(self._plan.depth - 1):
                self._request(_READ_ON)
        self.is_torn = False

    def _pass(self, seek: Seek) -> requests.StreamPass:
        plan, cursor = self._plan, self.cursor
        return requests.StreamPass(
            stream=self.index if plan.only is None else plan.only,
            streams=plan.streams,
            base_seed=plan.base_seed,
            reseed=cursor.reseed,
            shared_seed=plan.base_seed if plan.shared_seed is None else plan.shared_seed,
            continued=plan.continued,
            persistent_state=cursor.persistent_state,
            earlier_reads=self._earlier_reads,
            position=cursor.delivered,
            seek=seek,
        )

    def _request(self, request: object) -> None:
        # In the order of delivery, so that the scheduler knows which one is due.
        position = (self.cursor.delivered + len(self.reads)) * self._plan.count + self.index
        self.reads.append(Task(self._queue, position, request, self.worker))
        self._results.submit_soon([self.reads[-1]])

    def _drop_oldest_read(self) -> None:
        self._results.take(self.reads[0])
        self.reads.popleft()

    def _drop_reads(self) -> None:
        while self.reads:
            self._results.take(self.reads[-1])
            self.reads.pop()
