"""Which jobs a pool asks for and gives back. Jobs, measurements and the time in, actions out.

The Sizer says how many nodes there should be, and this keeps that many jobs, queued ones included.
A job near its time limit, or on its way out, is *expiring*: it no longer counts, so its successor
is asked for, and it is released once it can be spared. Only expiring jobs are ever held beyond the
target.
"""

import enum
import math
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rpcloader.elastic.load import Load
from rpcloader.elastic.pace import Pace, span
from rpcloader.elastic.provider import Job, JobStage
from rpcloader.elastic.sizing import Decision, Sizer
from rpcloader.system.text import counted, first_few

_MAX_FAILED_STARTS = 3
# The pause after repeated failures doubles this many times at most.
_MAX_PAUSE_DOUBLINGS = 2
_REMEMBERED_DELAYS = 16
_MAX_NAMED_JOBS = 4


class RequestJobs(NamedTuple):
    nodes: int


class ReleaseJobs(NamedTuple):
    ids: list[str]


class LogLine(NamedTuple):
    """One line for the user's log."""

    text: str
    is_warning: bool = False


Action = RequestJobs | ReleaseJobs | LogLine


class SupplyProblem(NamedTuple):
    """Why the pool can't get nodes."""

    text: str
    # True if the pool has never had a node that worked, and has stopped trying.
    is_final: bool


class TrackRecord(enum.IntEnum):
    """How far the pool has ever got. A failure is final only at a step that it never passed."""

    NONE = 0
    SUBMITTED = 1
    WORKED = 2


@dataclass
class _History:
    asked_at: float
    started_at: float | None = None
    ready_at: float | None = None
    # The time since which the job has been running without being of use.
    troubled_since: float | None = None
    has_listened: bool = False
    is_proven: bool = False
    is_expiring: bool = False


class Policy:
    """Keeps as many jobs as the Sizer wants, and replaces those that expire or fail.

    The caller carries out each action, and reports back with `submitted` or `refused`.
    """

    def __init__(
        self,
        min_nodes: int,
        max_nodes: int,
        pace: Pace,
        track_record: TrackRecord = TrackRecord.NONE,
    ) -> None:
        self.problem: SupplyProblem | None = None
        self.track_record = track_record
        self._sizer, self._pace = Sizer(min_nodes, max_nodes, pace), pace
        self._jobs: dict[str, _History] = {}
        self._delivered: Mapping[str, float] = {}
        # The latest delays from asking for a job until its node was ready.
        self._delays_s: deque[float] = deque(maxlen=_REMEMBERED_DELAYS)
        # Jobs in a row that ended before they had served for long, and those of them whose own
        # launcher was to blame.
        self._failed_starts = self._failed_launchers = 0
        self._paused_until = -math.inf
        self._mention_queue_after_s = pace.patience_s
        self._actions: list[Action] = [
            LogLine(f"asking for {counted(min_nodes, 'node')} to start with")
        ]

    @property
    def target(self) -> int:
        return self._sizer.target

    def decide(
        self,
        now: float,
        jobs: Mapping[str, Job],
        ready: Container[str],
        troubles: Mapping[str, str],
        load: Load | None,
    ) -> list[Action]:
        """`ready` has the jobs whose nodes serve, and `troubles` why others are of no use."""
        self._jobs = {id: self._jobs.get(id) or _History(asked_at=now) for id in jobs}
        for id, job in jobs.items():
            self._follow(id, job, id in ready, troubles.get(id), now)
        if load:
            self._delivered = load.delivered
        before, serving = self.target, sum(id in ready for id in self._jobs)
        decision = self._sizer.observe(load, serving, now) if load else self._sizer.rest(now)
        if decision:
            self._actions.append(LogLine(_describe(before, decision)))
        self._notice_time_limits(jobs, now)
        self._release_surplus(jobs, ready)
        self._request_missing(now)
        self._mention_queue(jobs, now)
        actions, self._actions = self._actions, []
        return actions

    def refused(self, text: str, now: float, may_pass: bool = False) -> None:
        """Notes a refused job. No refusal is final once the same request has been accepted."""
        is_final = not may_pass and self.track_record < TrackRecord.SUBMITTED
        self._set_problem(SupplyProblem(text, is_final), now, self._pace.patience_s)

    def submitted(self) -> None:
        self.track_record = max(self.track_record, TrackRecord.SUBMITTED)
        if self._failed_launchers < _MAX_FAILED_STARTS:
            self.problem = None

    def _set_problem(self, problem: SupplyProblem, now: float, pause_s: float) -> None:
        if self.problem is None and not problem.is_final:
            text = f"{problem.text}\nIt is tried again in {span(pause_s)}."
            self._actions.append(LogLine(text, is_warning=True))
        self.problem = problem
        self._paused_until = math.inf if problem.is_final else now + pause_s

    def _follow(self, id: str, job: Job, is_ready: bool, trouble: str | None, now: float) -> None:
        history, pace = self._jobs[id], self._pace
        if job.stage in (JobStage.ENDED, JobStage.FAILED):
            self._lose(id, job.reason, job.stage is JobStage.FAILED, job.last_lines, now)
            return
        if job.stage is JobStage.QUEUED:
            if history.started_at is not None:  # The job was running, and has been queued again.
                self._jobs[id] = _History(asked_at=now)
            return
        history.has_listened |= job.address is not None
        # An epilog can take minutes. A job whose launcher never started waits for SLURM's verdict,
        # so that failing ones are counted before more are submitted.
        if job.stage is JobStage.ENDING and history.has_listened:
            if not history.is_expiring:
                self._actions.append(LogLine(f"replacing a node: {_named([id])} is ending"))
            history.is_expiring = True
            return
        history.started_at = now if history.started_at is None else history.started_at
        if is_ready and history.ready_at is None:
            history.ready_at = now
            self._delays_s.append(now - history.asked_at)
        if is_ready and not history.is_proven and now >= (history.ready_at or 0) + pace.proof_s:
            history.is_proven, self.track_record = True, TrackRecord.WORKED
            if self._failed_starts >= _MAX_FAILED_STARTS:
                self.problem, self._paused_until = None, -math.inf
            self._failed_starts = self._failed_launchers = 0
        limit_s = pace.proof_s
        if job.address is None:
            trouble, limit_s = "its launcher is not listening", pace.start_s
        if trouble is None or history.troubled_since is None:
            history.troubled_since = None if trouble is None else now
        elif now > history.troubled_since + limit_s:
            self._lose(id, f"was of no use for {span(limit_s)}: {trouble}", True, "", now)

    def _lose(self, id: str, reason: str, is_own_fault: bool, last_lines: str, now: float) -> None:
        history = self._jobs.pop(id)
        text = f"{_named([id])} {reason}"
        text += f". Its log ends with:\n{last_lines}" if last_lines else ""
        self._actions.append(ReleaseJobs([id]))
        if self.problem and self.problem.is_final:
            return
        if not history.is_proven:
            self._failed_starts += 1
            self._failed_launchers += is_own_fault
        excess = self._failed_starts - _MAX_FAILED_STARTS
        if history.is_proven or excess < 0:
            sequel = "" if history.is_expiring else "replacing a node: "
            self._actions.append(LogLine(sequel + text, is_warning=is_own_fault))
            return
        pause_s = self._pace.patience_s * 2 ** min(excess, _MAX_PAUSE_DOUBLINGS)
        if is_own_fault and self._failed_launchers >= _MAX_FAILED_STARTS:
            is_final = self.track_record < TrackRecord.WORKED and all(
                other.started_at is None for other in self._jobs.values()
            )
            outcome = "so no more are submitted" if is_final else "most recently"
            text = f"{self._failed_launchers} launchers in a row failed to start, {outcome}: {text}"
            self._set_problem(SupplyProblem(text, is_final), now, pause_s)
        else:
            # A SupplyProblem here would end a run whose next job is merely queued.
            self._paused_until = now + pause_s
            text = (
                f"{self._failed_starts} jobs in a row ended as they started, so the next is asked "
                f"for in {span(pause_s)}: {text}"
            )
            self._actions.append(LogLine(text, is_warning=True))

    def _notice_time_limits(self, jobs: Mapping[str, Job], now: float) -> None:
        lead_s = 2 * max(self._delays_s, default=0.0) + self._pace.handover_s
        due = []
        for id, history in self._jobs.items():
            ends_at = jobs[id].ends_at
            if history.is_expiring or history.started_at is None or math.isinf(ends_at):
                continue
            # A job never expires in the first half of its time. If it did, each successor would
            # need a successor at once.
            if now >= max(ends_at - lead_s, (history.started_at + ends_at) / 2):
                history.is_expiring = True
                due.append(id)
        if due:
            left = span(max(0.0, min(jobs[id].ends_at for id in due) - now))
            self._actions.append(
                LogLine(f"asking for a successor to {_named(due)}: {left} are left")
            )

    def _release_surplus(self, jobs: Mapping[str, Job], ready: Container[str]) -> None:
        def worth(id: str) -> tuple[bool, bool, bool, float, float]:
            job, history = jobs[id], self._jobs[id]
            has_work = str(job.address) in self._delivered
            return (
                job.stage is JobStage.RUNNING,
                id in ready,
                has_work,
                job.ends_at,
                -history.asked_at,
            )

        lasting = [id for id, history in self._jobs.items() if not history.is_expiring]
        surplus = []
        if self.problem and self.problem.is_final:
            surplus = [id for id in lasting if jobs[id].stage is JobStage.QUEUED]
        elif len(lasting) > self.target:
            surplus = sorted(lasting, key=worth)[: len(lasting) - self.target]
        missing = max(0, self.target - sum(id in ready for id in lasting))
        expiring = [
            id
            for id, history in self._jobs.items()
            if history.is_expiring and jobs[id].stage is not JobStage.ENDING
        ]
        if spared := sorted(expiring, key=worth, reverse=True)[missing:]:
            self._actions.append(LogLine(f"releasing {_named(spared)}: others have taken over"))
        if released := surplus + spared:
            self._actions.append(ReleaseJobs(released))
            for id in released:
                del self._jobs[id]

    def _request_missing(self, now: float) -> None:
        lasting = [history for history in self._jobs.values() if not history.is_expiring]
        count = self.target - len(lasting)
        if self._failed_starts >= _MAX_FAILED_STARTS:  # Ask for one job at a time.
            count = min(count, all(history.is_proven for history in lasting))
        elif count <= 0 and self.problem and not self.problem.is_final:
            self.problem = None  # What was refused is no longer wanted.
        if count > 0 and now >= self._paused_until:
            self._actions.append(RequestJobs(int(count)))

    def _mention_queue(self, jobs: Mapping[str, Job], now: float) -> None:
        queued = [id for id in self._jobs if jobs[id].stage is JobStage.QUEUED]
        if not queued:
            self._mention_queue_after_s = self._pace.patience_s
            return
        oldest = min(queued, key=lambda id: self._jobs[id].asked_at)
        waited_s = now - self._jobs[oldest].asked_at
        if waited_s >= self._mention_queue_after_s:
            self._mention_queue_after_s = 2 * waited_s
            more = f", and {len(queued) - 1} more behind it" if len(queued) > 1 else ""
            state = "queued" if oldest.isdecimal() else "unready"
            text = f"{_named([oldest])} has been {state} for {span(waited_s)}{more}: "
            text += jobs[oldest].reason
            self._actions.append(LogLine(text, is_warning=True))


def _describe(before: int, decision: Decision) -> str:
    target, cause = decision
    if target == before:
        return f"staying at {counted(target, 'node')}: {cause}"
    verb = "growing" if target > before else "shrinking"
    return f"{verb} from {before} to {counted(target, 'node')}: {cause}"


def _named(ids: list[str]) -> str:
    if not ids[0].isdecimal():  # The job of an ssh host bears that host's name.
        return first_few(ids, _MAX_NAMED_JOBS)
    return f"job{'s' * (len(ids) > 1)} {first_few(ids, _MAX_NAMED_JOBS)}"
