"""`python -m rpcloader.elastic.manager FOLDER`: the process that holds a pool's jobs."""

import logging
import logging.handlers
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rpcloader.elastic import folder
from rpcloader.elastic.folder import ManagerState, MemberReport, PoolFolder, Process, Spec
from rpcloader.elastic.load import Gauge
from rpcloader.elastic.policy import (
    Action,
    LogLine,
    Policy,
    ReleaseJobs,
    RequestJobs,
    SupplyProblem,
    TrackRecord,
)
from rpcloader.elastic.provider import (
    FinalError,
    Job,
    JobStage,
    PassingError,
    Provider,
    ProviderError,
)
from rpcloader.elastic.providers import slurm_provider, ssh_provider
from rpcloader.net import discovery
from rpcloader.net.addresses import Address

logger = logging.getLogger(__name__)

_SLICE_S = 0.1
_KEPT_LINES = 100
# One outage can fail several steps of each turn.
_KEPT_COMPLAINTS = 4
# A turn submits jobs for at most this long, and the next turn asks for the rest.
_MAX_SUBMITTING_S = 5.0
_REFRESH_INTERVAL_S = discovery.STALE_AFTER_S / 5


class ProviderKind(NamedTuple):
    label: str
    # Takes the spec and the manager's folder, and may raise ProviderError.
    start: Callable[[Spec, Path], Provider]
    # Ends the jobs of a manager that has died. It is None if the scheduler does that.
    cancel_orphans: Callable[[Spec], None] | None


def _start_ray(spec: Spec, manager: Path) -> Provider:
    from rpcloader.elastic.providers.ray_provider import RayProvider  # Ray is an extra.

    return RayProvider(spec, manager)


# The keys are the values of `PoolOrder.provider`.
PROVIDER_KINDS = {
    "slurm": ProviderKind("SLURM", slurm_provider.SlurmProvider, slurm_provider.cancel_orphans),
    "ray": ProviderKind("Ray", _start_ray, None),
    "ssh": ProviderKind("ssh", ssh_provider.SshProvider, None),
}


class Manager:
    """Carries out the Policy's actions while any member is left, and then cancels every job.

    SIGTERM cancels the jobs too, since it most likely means that the trainer's job is ending. If
    the members are still there after a while, the manager starts over.
    """

    def __init__(self, path: Path, spec: Spec) -> None:
        self._path, self._pool, self._spec = path, PoolFolder(path.parent), spec
        self._provider: Provider | None = None
        self._policy = self._new_policy(spec.track_record)
        self._gauge = Gauge(spec.pace.window_s)
        self._jobs: dict[str, Job] = {}
        # The members, oldest first. A value is None until that member's first report is whole.
        self._members: dict[str, MemberReport | None] = {}
        self._announced: dict[Address, discovery.Announcement] = {}
        self._refreshed_at = 0.0
        self._lines: deque[LogLine] = deque(maxlen=_KEPT_LINES)
        self._line_count = 0
        self.provider_logs: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._failure: SupplyProblem | None = None
        self._complaints: deque[str] = deque(maxlen=_KEPT_COMPLAINTS)
        self._is_signalled = False
        self._resume_at = 0.0
        self._done = threading.Event()
        self._has_left_jobs = False
        self._read_at = time.monotonic()
        self._clock = folder.Clock(path / "beat", spec.pace.silence_s)
        self._clock.tick(Process.own())

    def _new_policy(self, track_record: TrackRecord) -> Policy:
        spec = self._spec
        return Policy(spec.min_nodes, spec.order.max_nodes, spec.pace, track_record)

    def run(self) -> None:
        # The heartbeat has its own thread, so that a slow scheduler can't make the jobs think that
        # the pool has ended.
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            self._guarded(self._start)
            while self._is_needed():
                if self._failure is None:
                    self._guarded(self._turn)
                self._publish()
                self._sleep()
        finally:
            self._done.set()
            self._close_provider()
            heart.join()
            # If jobs are left, the folder stays, so that a member finds it and cancels them.
            if not self._has_left_jobs:
                _close_log()
                folder.remove_manager(self._path)
            self._pool.remove_if_empty()

    def _beat(self) -> None:
        while not self._done.wait(self._spec.pace.beat_s):
            try:
                self._clock.tick(Process.own())
            except OSError as error:
                logger.warning("can't write the beat: %s", error)

    def _guarded(self, step: Callable[[], None]) -> None:
        """Runs a step. After any failure, the members hear of it and the jobs are ended."""
        try:
            step()
        except ProviderError as error:
            self._failure = SupplyProblem(str(error), is_final=True)
        except Exception:
            text = f"the pool's manager failed; please report this:\n{traceback.format_exc()}"
            self._failure = SupplyProblem(text, is_final=True)
        if self._failure:
            self._close_provider()

    def _start(self) -> None:
        self._pool.sweep_neighbours(time.time())
        for earlier in self._pool.managers():
            if earlier == self._path:
                break
            cancel_jobs_of(earlier)
            folder.remove_manager(earlier)
        self._pool.withdraw_nodes()
        self._provider = PROVIDER_KINDS[self._spec.order.provider].start(self._spec, self._path)
        # The handlers are set after the provider has started, since Ray sets one of its own.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_is_signalled", True))

    def _is_needed(self) -> bool:
        """Returns False once no member is left, or another manager has taken over."""
        try:
            self._read_members()
            is_last = self._pool.managers()[-1:] == [self._path]
        except OSError as error:
            self._complain(f"can't read the pool's folder: {error}")
            may_pass = time.monotonic() < self._read_at + self._spec.pace.give_up_s
            return may_pass and not self._all_have_died()
        self._read_at = time.monotonic()
        return is_last and bool(self._members)

    def _read_members(self) -> None:
        names = sorted(folder.names_in(self._pool.members))
        found = {name: folder.read(self._pool.members / name, MemberReport) for name in names}
        for name, (report, written_at) in found.items():
            report = self._members[name] = report or self._members.get(name)
            path = self._pool.members / name
            if written_at is None or self._is_gone(report, self._clock.silent_s(path, written_at)):
                path.unlink(missing_ok=True)
                names.remove(name)
        self._members = {name: each for name, each in self._members.items() if name in names}

    def _all_have_died(self) -> bool:
        return all(report and report.process.has_died() for report in self._members.values())

    def _is_gone(self, report: MemberReport | None, silent_s: float) -> bool:
        pace = self._spec.pace
        if report and report.process.is_on_this_machine():
            # A silent member that is seen to be alive may just be in a long call that holds the
            # GIL.
            return report.process.has_died() or silent_s > pace.give_up_s
        return silent_s > pace.silence_s

    def _sleep(self) -> None:
        """Wakes early if all members die, as this process may soon be killed with their job."""
        until = time.monotonic() + self._spec.pace.beat_s
        while time.monotonic() < until and not (self._is_signalled and self._failure is None):
            time.sleep(_SLICE_S)
            if self._all_have_died():
                return

    def _turn(self) -> None:
        assert self._provider
        now = time.monotonic()
        try:
            if self._is_signalled:
                self._is_signalled, self._resume_at = False, now + self._spec.pace.silence_s
                self._say(LogLine("cancelling all jobs: the pool's manager was told to stop", True))
                self._policy = self._new_policy(self._policy.track_record)
                self._carry_out(ReleaseJobs(list(self._jobs)), now)
            if now >= self._resume_at:
                for action in self._decide(now):
                    self._carry_out(action, now)
            self._announce(now)
        except OSError as error:
            self._complain(f"can't use the pool's folder: {error}")

    def _decide(self, now: float) -> list[Action]:
        assert self._provider
        reports = {name: report for name, report in self._members.items() if report}
        troubled = {node: why for each in reports.values() for node, why in each.troubles.items()}
        in_doubt = any(str(job.address) in troubled for job in self._jobs.values())
        try:
            self._jobs = self._provider.jobs(now, in_doubt)
        except FinalError:
            raise
        except ProviderError as error:
            self._complain(str(error))
        ids = {str(job.address): id for id, job in self._jobs.items() if job.address}
        served = [set(report.ready) for report in reports.values() if report.ready]
        # A successor has taken over only once it serves every rank.
        ready = {id for node, id in ids.items() if served and all(node in s for s in served)}
        # A node that serves any member is healthy, and the trouble lies with the other members.
        serving = set().union(*served)
        troubles = {ids[n]: why for n, why in troubled.items() if n in ids and n not in serving}
        self._gauge.add({name: report.totals for name, report in reports.items()})
        load = self._gauge.take(ids, max((job.cpus for job in self._jobs.values()), default=0))
        return self._policy.decide(now, self._jobs, ready, troubles, load)

    def _carry_out(self, action: Action, now: float) -> None:
        assert self._provider
        if isinstance(action, LogLine):
            self._say(action)
        elif isinstance(action, RequestJobs):
            self._submit(self._provider, action.nodes, now)
        else:
            for id in action.ids:
                del self._jobs[id]
            self._announce(now)
            try:
                self._provider.release(action.ids)
            except ProviderError as error:
                self._complain(str(error))

    def _submit(self, provider: Provider, count: int, now: float) -> None:
        for _ in range(count):
            try:
                id = provider.submit()
            except ProviderError as error:
                self._policy.refused(str(error), now, may_pass=isinstance(error, PassingError))
                return
            self._policy.submitted()
            # The job is recorded at once, so that it isn't submitted again if reading the queue
            # fails.
            self._jobs[id] = Job(JobStage.QUEUED)
            if self._is_signalled or time.monotonic() > now + _MAX_SUBMITTING_S:
                return

    def _announce(self, now: float) -> None:
        addresses = {job.address for job in self._jobs.values() if job.address}
        for address in self._announced.keys() - addresses:
            self._announced.pop(address).withdraw()
        for address in addresses - self._announced.keys():
            self._announced[address] = discovery.Announcement(
                self._pool.nodes, address, by_own_clock=True
            )
        if now > self._refreshed_at + _REFRESH_INTERVAL_S:
            self._refreshed_at = now
            for announcement in self._announced.values():
                announcement.refresh()

    def _say(self, line: LogLine) -> None:
        logger.info("%s", line.text)
        self._lines.append(line)
        self._line_count += 1

    def _complain(self, text: str) -> None:
        """Warns once of a failure that the next turn will try again."""
        if text not in self._complaints:
            self._complaints.append(text)
            self._say(LogLine(text, is_warning=True))

    def _publish(self) -> None:
        while not self.provider_logs.empty():
            record = self.provider_logs.get()
            if self._failure is None:  # The failure's message would repeat this line.
                self._say(LogLine(record.getMessage(), record.levelno >= logging.WARNING))
        problem = self._failure or self._policy.problem
        lines, track_record = list(self._lines), self._policy.track_record
        state = ManagerState(list(self._members), problem, lines, self._line_count, track_record)
        try:
            folder.write(self._path / "state", state)
        except OSError as error:
            logger.warning("can't write the state: %s", error)

    def _close_provider(self) -> None:
        provider, self._provider, self._jobs = self._provider, None, {}
        try:
            if provider:
                provider.close()
        except ProviderError as error:
            logger.warning("can't cancel the jobs: %s", error)
            self._has_left_jobs = True
        self._announce(time.monotonic())


def _close_log() -> None:
    """NFS keeps a deleted file that is still open under another name, and so its folder too."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(nowhere.fileno(), stream.fileno())


def cancel_jobs_of(manager: Path) -> None:
    """Cancels the jobs of a manager that has died."""
    spec = folder.read(manager / "spec", Spec)[0]
    if spec and (cancel := PROVIDER_KINDS[spec.order.provider].cancel_orphans):
        cancel(spec)


def main(path: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    spec = folder.read(path / "spec", Spec)[0]
    assert spec
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Schedulers send these to a whole job.
        signal.signal(number, lambda *_: None)
    # The member waits only for the parent of this fork, so the manager can outlive the member.
    if os.fork() == 0:
        manager, providers = Manager(path, spec), logging.getLogger("rpcloader.elastic.providers")
        providers.addHandler(logging.handlers.QueueHandler(manager.provider_logs))
        providers.propagate = False
        manager.run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
