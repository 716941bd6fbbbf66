"""An epoch over an iterable dataset: a process per stream, read in turn as torch reads workers."""

import copy
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rpcloader.errors import DatasetMismatchError
from rpcloader.trainer.cursor import Cursor
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.inbox import Inbox, loss_error
from rpcloader.trainer.scheduler import MAX_CRASHES
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import Lane, Loss, Task
from rpcloader.wire import requests
from rpcloader.wire.buffers import Allocator
from rpcloader.wire.codec import pack_request
from rpcloader.wire.messages import Mark
from rpcloader.wire.requests import Seek

_READ_ON = pack_request(requests.Read(None))
_LOOK_AHEAD_WAIT_S = 30.0


@dataclass(frozen=True)
class StreamPlan:
    # As torch's num_workers: 0 is one stream outside any worker.
    streams: int
    base_seed: int
    depth: int
    # Read this one stream of them, not all.
    only: int | None = None
    shared_seed: int | None = None
    # Whether the next epoch goes on in the same processes.
    continued: bool = False
    in_order: bool = True
    timeout_s: float = 0


@dataclass
class StreamProgress:
    plan: StreamPlan
    cursors: list[Cursor]
    turn: int = 0
    # The stream of the last delivered batch, and its cursor and the turn before that.
    undo: tuple[int, Cursor, int] | None = None

    @classmethod
    def fresh(cls, plan: StreamPlan) -> "StreamProgress":
        count = max(1, plan.streams) if plan.only is None else 1
        return cls(plan, [Cursor() for _ in range(count)])

    def before_last(self) -> "StreamProgress":
        if self.undo is None:
            return self
        index, cursor, turn = self.undo
        return StreamProgress(
            self.plan, [*self.cursors[:index], cursor, *self.cursors[index + 1 :]], turn
        )

    @property
    def finished(self) -> bool:
        return all(cursor.ended for cursor in self.cursors)


@dataclass
class IdleLanes:
    """Streams' processes between two epochs."""

    deployment: Deployment | None = None
    # Each with the number of reads that its last pass was asked for.
    lanes: list[tuple[Lane, int]] = field(default_factory=list)
    retired: bool = False

    def retire(self) -> None:
        for lane, _ in self.lanes:
            assert self.deployment
            self.deployment.close_lane(lane)
        self.deployment, self.lanes, self.retired = None, [], True


@dataclass
class _Stream:
    index: int
    cursor: Cursor
    lane: Lane
    earlier_reads: int
    reads: deque[Task] = field(default_factory=deque)
    ways_back: list[Seek] = field(default_factory=list)
    crashes: int = 0
    error: Callable[[], Exception] | None = None


class StreamEpoch:
    def __init__(
        self,
        deploy: Callable[[], Deployment],
        progress: StreamProgress,
        allocator: Allocator | None = None,
        idle: IdleLanes | None = None,
    ) -> None:
        self.progress = progress
        self.inbox: Inbox | None = None
        self._deploy, self._allocator, self._idle = deploy, allocator, idle
        self._deployment: Deployment | None = None
        self._streams: list[_Stream] = []
        self._busy = False

    def next_ready(self) -> Task | None:
        """Waits for the next batch. None at the epoch's end."""
        return self._next(lambda: False)

    def next_if_ready(self) -> Task | None:
        return self._next(lambda: True)

    def look_ahead(self) -> None:
        """For a checkpoint: learns whether the epoch is over, and what each stream gives next."""
        deployment = self._deployment
        if self._busy or not self._streams or deployment is None or not deployment.usable:
            return
        deadline = time.monotonic() + min(
            _LOOK_AHEAD_WAIT_S, self.progress.plan.timeout_s / 2 or _LOOK_AHEAD_WAIT_S
        )
        if not deployment.job.problem and not any(stream.error for stream in self._streams):
            self._next(lambda: not deployment.job.serving or time.monotonic() > deadline, True)
        for stream in self._streams:
            self._head(stream)

    def _next(self, give_up: Callable[[], bool], quietly: bool = False) -> Task | None:
        if self.progress.finished:
            return None
        self._busy = True
        try:
            deployment, inbox = self._start()
            deployment.wait(
                inbox,
                lambda: self._due() or self.progress.finished or give_up(),
                self._describe_wait,
                self.progress.plan.timeout_s,
            )
            stream = self._due()
        finally:
            self._busy = False
        if stream and stream.error:
            if quietly or give_up():
                return None
            raise stream.error()
        return stream.reads[0] if stream else None

    def _start(self) -> tuple[Deployment, Inbox]:
        if self._deployment is None or self.inbox is None:
            self._deployment = self._deploy()
            self.inbox = self._deployment.inbox(allocator=self._allocator)
        if not self._streams:
            # First, so that the streams are spread over all the nodes and not just the quickest.
            self._deployment.wait_until_started(self.progress.plan.timeout_s)
            lanes: list[tuple[Lane, int]] = []
            if self._idle and self._idle.deployment is self._deployment:
                lanes, self._idle.lanes = self._idle.lanes, []
            elif self._idle:
                self._idle.deployment, self._idle.lanes = None, []  # Of an outdated version.
            self._streams = [
                _Stream(index, cursor, *(lanes[index] if index < len(lanes) else (Lane(), 0)))
                for index, cursor in enumerate(self.progress.cursors)
            ]
            for stream in self._streams:
                if not stream.cursor.ended:
                    stream.ways_back = stream.cursor.ways_back()
                    self._begin(stream)
        return self._deployment, self.inbox

    def _begin(self, stream: _Stream) -> None:
        plan, cursor = self.progress.plan, stream.cursor
        begin = requests.Pass(
            stream=stream.index if plan.only is None else plan.only,
            streams=plan.streams,
            base_seed=plan.base_seed,
            reseed=cursor.reseed,
            shared_seed=plan.base_seed if plan.shared_seed is None else plan.shared_seed,
            continued=plan.continued,
            carry=cursor.carry,
            earlier_reads=stream.earlier_reads,
            position=cursor.delivered,
            seek=stream.ways_back[0],
        )
        self._request(stream, pack_request(requests.Read(begin)))
        for _ in range(plan.depth - 1):
            self._request(stream, _READ_ON)

    def _request(self, stream: _Stream, request: object) -> None:
        assert self.inbox
        # In the order of delivery, so that the scheduler knows which one is due.
        position = (stream.cursor.delivered + len(stream.reads)) * len(self._streams) + stream.index
        stream.reads.append(Task(self.inbox.flow, position, request, stream.lane))
        self.inbox.submit_soon([stream.reads[-1]])

    def _due(self) -> _Stream | None:
        """The stream to deliver from, if it has a batch or an error."""
        progress, count = self.progress, len(self._streams)
        for offset in range(count):
            stream = self._streams[(progress.turn + offset) % count]
            if self._head(stream):
                return stream
            if progress.plan.in_order and not stream.cursor.ended:
                break
        return None

    def _head(self, stream: _Stream) -> bool:
        """Deals with whatever is no batch: a lost process, a failed way back, the end."""
        outcome = stream.reads[0].outcome if stream.reads else None
        if stream.error or outcome is None:
            return bool(stream.error)
        mark = outcome.mark if isinstance(outcome, Arrival) else None
        if isinstance(outcome, Loss):
            self._recover(stream, outcome)
        elif mark is None:
            return True
        elif mark.diverged:
            self._try_next_way(stream, outcome.node)
        else:
            cursor = stream.cursor
            cursor.carry = mark.carry_at_end or mark.carry_at_start or cursor.carry
            cursor.next_digest = None if mark.ended else mark.digest
            if mark.carried and not self.progress.plan.streams:
                self._warn_of_carry(mark.carried)
            if not mark.ended:
                return True
            self._end(stream)
        return bool(stream.error)

    def _warn_of_carry(self, names: tuple[str, ...]) -> None:
        assert self._deployment
        self._deployment.engine.notices.warn(
            f"iterating the dataset changed its {', '.join(names)} on the node, where that lasts "
            "into later epochs. The trainer's copy doesn't show it, and setting the original value "
            "again there doesn't undo it. For a fresh copy each epoch, use num_workers=1.",
            topic=f"carry {id(self._deployment.job.lineage)}",
        )

    def _end(self, stream: _Stream) -> None:
        assert self._deployment
        stream.cursor.ended = True
        self._drop_reads(stream)
        if not self.progress.plan.continued:
            self._deployment.close_lane(stream.lane)

    def _recover(self, stream: _Stream, loss: Loss) -> None:
        assert self.inbox
        stream.crashes += bool(loss.crashes)
        if stream.crashes >= MAX_CRASHES:
            what, fatal = self.describe(stream.reads[0]), loss._replace(crashes=stream.crashes)
            stream.error = lambda: loss_error(fatal, what)
            return
        self.inbox.flow.retries += 1
        stream.ways_back = stream.cursor.ways_back()
        self._restart(stream)

    def _try_next_way(self, stream: _Stream, node: str) -> None:
        assert self._deployment
        del stream.ways_back[0]
        finding = (
            f"stream {stream.index} does not repeat on {node}: its first "
            f"{stream.cursor.delivered} batches came out differently when made again"
        )
        if not stream.ways_back:
            stream.error = lambda: DatasetMismatchError(
                f"{finding}, so going on would repeat or skip samples. Make the dataset depend "
                "only on its files and the global generators, or give it state_dict() and "
                "load_state_dict()."
            )
            return
        if stream.ways_back[0] == Seek(stream.cursor.state):
            self._deployment.engine.notices.warn(
                f"{finding}. It goes on from the dataset's own state_dict(), unchecked.",
                topic=f"unchecked {id(self._deployment.job.lineage)}",
            )
        self._restart(stream)

    def _restart(self, stream: _Stream) -> None:
        assert self._deployment
        self._drop_reads(stream)
        self._deployment.close_lane(stream.lane)
        stream.lane = Lane()
        self._begin(stream)

    def _drop_reads(self, stream: _Stream) -> None:
        assert self.inbox
        while stream.reads:
            self.inbox.take(stream.reads.pop())

    def commit(self, task: Task) -> None:
        assert self.inbox
        stream, outcome = self._streams[task.position % len(self._streams)], task.outcome
        mark: Mark | None = outcome.mark if isinstance(outcome, Arrival) else None
        self.progress.undo = stream.index, copy.copy(stream.cursor), self.progress.turn
        self.progress.turn = (stream.index + 1) % len(self._streams)
        if mark is None:
            self._end(stream)  # It failed outside the dataset's code, and its place is unknown.
            return
        stream.cursor.advance(mark)
        stream.crashes = 0
        self.inbox.take(stream.reads.popleft())
        self._request(stream, _READ_ON)

    def describe(self, task: Task) -> str:
        batch, stream = divmod(task.position, len(self._streams))
        return f"batch {batch} of stream {stream}"

    def _describe_wait(self) -> str:
        heads = [stream.reads[0] for stream in self._streams if stream.reads]
        task = min(heads, key=lambda task: task.position)
        seat = task.lane and task.lane.seat
        return self.describe(task) + (f" on {seat.node}" if seat else "")

    def close(self) -> None:
        deployment, self._deployment = self._deployment, None
        streams, self._streams = self._streams, []
        if self.inbox:
            self.inbox.close()
        if deployment is None or not streams:
            return
        idle = self._idle
        if idle and self.progress.plan.continued and not (idle.lanes or idle.retired):
            idle.deployment = deployment
            idle.lanes = [(s.lane, s.cursor.delivered + len(s.reads)) for s in streams]
            return
        for stream in streams:
            if self.progress.plan.continued or not stream.cursor.ended:
                deployment.close_lane(stream.lane)
