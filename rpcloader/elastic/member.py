"""One process's part in a pool: it reports to the manager, and starts one if there is none."""

import copy
import logging
import math
import os
import secrets
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Container, Hashable
from pathlib import Path

import msgspec

from rpcloader.elastic import folder
from rpcloader.elastic.folder import ManagerState, MemberReport, PoolFolder, Process, Spec
from rpcloader.elastic.load import Totals
from rpcloader.elastic.manager import cancel_jobs_of
from rpcloader.elastic.pace import span
from rpcloader.elastic.policy import SupplyProblem, TrackRecord
from rpcloader.errors import NodeUnavailableError
from rpcloader.system.launcher_process import python_environment
from rpcloader.system.text import last_lines
from rpcloader.trainer.client.supplied import PoolView
from rpcloader.trainer.scheduling.bottleneck import NodeTotals
from rpcloader.trainer.scheduling.records import ReceivedResult

logger = logging.getLogger("rpcloader.elastic")

_SLICE_S = 0.05
_LEAVE_WAIT_S = 15.0


class Meter:
    """One process's running totals, which loaders add to and the member's thread reads.

    It takes no lock: a reading that is off by part of one batch is put right by the next.
    """

    def __init__(self) -> None:
        self._totals = Totals()
        self._last_at = 0.0
        # All ranks number their datasets alike, in the order of first use.
        self._numbers: dict[Hashable, int] = {}
        # The dataset of each batch since the last reading.
        self._lately: deque[int] = deque()

    def add(
        self, dataset: Hashable, received: ReceivedResult, elapsed_s: float, wait_s: float
    ) -> None:
        now, totals = time.perf_counter(), self._totals
        since_last_s, self._last_at = now - self._last_at, now
        self._lately.append(self._numbers.setdefault(dataset, len(self._numbers)))
        if elapsed_s == wait_s:
            return  # This is an epoch's first batch, whose wait no number of nodes would spare.
        # Two loaders that are read side by side would each count the whole step.
        totals.elapsed_s += min(elapsed_s, since_last_s)
        totals.wait_s += min(wait_s, since_last_s)
        node = totals.nodes.get(received.node)
        if node is None:
            node = totals.nodes[received.node] = NodeTotals()
        node.count(received.timing, received.workers, received.transfer_s)

    def read(self, present: Container[str]) -> Totals:
        """Returns a copy of the totals, and forgets the nodes that are no longer `present`."""
        totals = self._totals
        for name in list(totals.nodes):
            if name not in present:
                del totals.nodes[name]
        if lately := Counter(self._lately.popleft() for _ in range(len(self._lately))):
            totals.dataset = lately.most_common(1)[0][0]
        nodes = {name: copy.copy(node) for name, node in totals.nodes.copy().items()}
        return Totals(totals.elapsed_s, totals.wait_s, nodes, totals.dataset)


class Member:
    """The Supply of one I/O thread. It works on its own thread, as a file system can block."""

    def __init__(self, pool: PoolFolder, spec: Spec, meter: Meter, view: PoolView) -> None:
        self._pool, self._spec, self._meter, self._view = pool, spec, meter, view
        self._process = Process.own()
        self._path = pool.members / secrets.token_hex(8)
        self._clock = folder.Clock(self._path, spec.pace.silence_s)
        self._manager: Path | None = None
        self._track_record = spec.track_record
        self._start_again_at = -math.inf
        self._lines_seen = 0
        self._problem: SupplyProblem | None = None
        # The time since which there has been a problem and no connected node.
        self._stuck_since = 0.0
        self._has_heard = threading.Event()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rpcloader-member", daemon=True)

    def start(self) -> None:
        """Waits for the scheduler's first answer, so that a refusal is raised in any case.

        Without an answer in time, other nodes may serve meanwhile, and `check` ends the wait.
        """
        self._thread.start()
        patience_s = self._spec.pace.patience_s
        if not self._has_heard.wait(patience_s):
            text = (
                f"the pool's manager has not answered in {span(patience_s)}. The scheduler or the "
                f"file system may be stuck; the manager's log is under {self._pool.path}."
            )
            logger.warning("%s", text)
            self._hear(SupplyProblem(text, is_final=False))
        if self._problem and self._problem.is_final:
            raise NodeUnavailableError(self._problem.text)

    def check(self) -> None:
        """Raises if waiting for nodes is in vain."""
        problem = self._problem
        if problem is None:
            return
        if self._view.has_connected_node():
            if problem.is_final:
                self._view.warn(f"going on without the pool's nodes. {problem.text}")
        elif problem.is_final or time.monotonic() > self._stuck_since + self._spec.pace.give_up_s:
            raise NodeUnavailableError(problem.text)

    def stop(self) -> None:
        """Returns once the jobs are cancelled, if no other member is left."""
        self._leaving.set()
        # The garbage collector may call this on one of our own threads, which must not block.
        if self._thread.is_alive() and not threading.current_thread().name.startswith("rpcloader-"):
            self._thread.join(_LEAVE_WAIT_S + 1)

    def _run(self) -> None:
        try:
            while not self._view.is_closed():
                if self._problem is None or self._view.has_connected_node():
                    self._stuck_since = time.monotonic()
                try:
                    self._beat()
                except OSError as error:
                    text = (
                        f"can't use the pool's folder: {error}. $RPCLOADER_ANNOUNCE_ROOT names "
                        "another place for it."
                    )
                    self._hear(SupplyProblem(text, is_final=not self._has_heard.is_set()))
                pause_s = self._spec.pace.beat_s if self._has_heard.is_set() else _SLICE_S
                if self._leaving.wait(pause_s):
                    break
            self._leave()
        except Exception as error:
            logger.exception("the pool's thread failed")
            self._hear(SupplyProblem(f"the pool's thread failed with {error!r}", is_final=True))
        finally:
            self._has_heard.set()

    def _beat(self) -> None:
        ready, troubles, refusal = self._view.node_conditions()
        totals = self._meter.read(self._view.node_names())
        self._write(MemberReport(self._process, totals, ready, troubles))
        last, silence_s = next(reversed(self._pool.managers()), None), self._spec.pace.silence_s
        if last is None or not folder.manager_is_alive(last, self._clock, silence_s):
            if self._manager:
                logger.warning("the pool's manager is gone, so another one starts, with new jobs")
            self._manager = None
            self._start_manager(last)
            return
        state = folder.read(last / "state", ManagerState)[0]
        if state and self._path.name in state.members:
            if last != self._manager:
                self._manager, self._lines_seen = last, 0
            if state.members[0] == self._path.name:
                news = state.line_count - self._lines_seen
                for line in state.lines[-news:] if news > 0 else ():
                    logger.log(
                        logging.WARNING if line.is_warning else logging.INFO, "%s", line.text
                    )
            self._lines_seen, self._track_record = state.line_count, state.track_record
            # Nodes that serve other ranks may refuse this rank, if its machine has another key.
            self._hear(
                state.problem or (SupplyProblem(refusal, is_final=False) if refusal else None)
            )

    def _write(self, report: MemberReport) -> None:
        try:
            self._clock.tick(report)
        except FileNotFoundError:
            self._pool.create()
            self._clock.tick(report)

    def _hear(self, problem: SupplyProblem | None) -> None:
        if self._problem is None:
            self._stuck_since = time.monotonic()
        self._problem = problem
        self._has_heard.set()

    def _start_manager(self, last: Path | None) -> None:
        if (self._problem and self._problem.is_final) or time.monotonic() < self._start_again_at:
            return
        path = self._pool.claim_after(last)
        if path is None:
            return
        job_name = f"rpcloader-{secrets.token_hex(6)}"
        spec = msgspec.structs.replace(
            self._spec, job_name=job_name, track_record=self._track_record
        )
        folder.write(path / "spec", spec)
        with (path / "log").open("a+b") as log:
            started = subprocess.run(
                [sys.executable, "-m", f"{__package__}.manager", path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=python_environment(),
                # The manager must survive Ctrl-C, and torchrun's ending a rank's process group.
                start_new_session=True,
            )
            text = f"the pool's manager did not start:\n{last_lines(log)}"
        if started.returncode:
            self._hear(SupplyProblem(text, is_final=self._track_record < TrackRecord.SUBMITTED))
            self._start_again_at = time.monotonic() + spec.pace.patience_s
            folder.remove_manager(path)

    def _leave(self) -> None:
        """The last member waits for the manager, which SLURM would kill with the trainer's job."""
        deadline = time.monotonic() + _LEAVE_WAIT_S
        try:
            self._path.unlink()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # This member never joined, or the manager has dropped it.
        for manager in self._pool.managers()[-1:]:
            while not self._others_remain() and os.path.exists(manager):
                is_alive = folder.manager_is_alive(manager, self._clock, self._spec.pace.silence_s)
                if not is_alive or time.monotonic() > deadline:
                    cancel_jobs_of(manager)
                    folder.remove_manager(manager)
                    self._pool.withdraw_nodes()
                    break
                time.sleep(_SLICE_S)
        self._pool.remove_if_empty()

    def _others_remain(self) -> bool:
        return bool(folder.names_in(self._pool.members))
