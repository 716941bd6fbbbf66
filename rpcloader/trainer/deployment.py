"""A job from the user's side: kept open while it is referred to, and waited on without hanging."""

import logging
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from rpcloader.errors import NodeUnavailableError, RpcLoaderError
from rpcloader.trainer.connections import Connections
from rpcloader.trainer.engine import Engine
from rpcloader.trainer.inbox import Inbox
from rpcloader.trainer.job import Job
from rpcloader.trainer.membership import Member
from rpcloader.trainer.work import Lane

logger = logging.getLogger(__name__)

_SLICE_S = 0.1
_LONG_WAIT_S = 60.0
_MENTION_ABSENCE_AFTER_S = 2.0
# How long the start waits for nodes that are nearly there, so that their errors show up front.
_MIN_GRACE_S = 2.0
_MAX_GRACE_S = 10.0
_MAX_LISTED_NODES = 20


def _close(connections: Connections, engine: Engine, job: Job) -> None:
    if engine.pid == os.getpid():
        engine.post(engine.roster.close, job)
        connections.release(engine)


class Deployment:
    def __init__(self, connections: Connections, job: Job) -> None:
        self.connections, self.job = connections, job
        self.engine = connections.acquire()
        self.started = self._waited_for_probes = False
        self.close = weakref.finalize(self, _close, connections, self.engine, job)
        self.engine.post(self.engine.roster.open, job)

    @property
    def usable(self) -> bool:
        engine = self.engine
        return self.close.alive and engine.pid == os.getpid() and not engine.stopping.is_set()

    def inbox(self, **options: Any) -> Inbox:
        return Inbox(self.engine, self.job.crew, **options)

    def close_lane(self, lane: Lane) -> None:
        self.engine.post(self.engine.dispatcher.close_lane, lane)

    def check(self) -> None:
        """Raises what has gone wrong with the job, and warnings that are due."""
        self.engine.check_alive()
        if not self.close.alive:
            raise RpcLoaderError("this dataset or loader has been closed")
        if self.job.problem:
            raise self.job.problem.make_error()
        if self.engine.notices.pending:
            self.engine.notices.emit()

    def wait_until_started(self, timeout_s: float = 0) -> None:
        if self.started:
            return
        job, engine, inbox = self.job, self.engine, self.inbox()
        needed = 1 if job.lineage.started else self.connections.options.min_nodes
        began = time.monotonic()
        # Connecting and importing are not what a loader's timeout is about.
        allowance_s = timeout_s and timeout_s + self.connections.options.connect_timeout
        self.wait(inbox, lambda: job.serving >= needed, lambda: job.doing, allowance_s, needed)
        now = time.monotonic()
        grace_ends = now + min(_MAX_GRACE_S, max(_MIN_GRACE_S, now - began))
        self.wait(
            inbox,
            lambda: not self._nodes_are_close_behind() or time.monotonic() > grace_ends,
            lambda: job.doing,
        )
        self._check_refusals()
        if not engine.started:
            for member in self._members():
                if member.listed and not member.connected:
                    engine.notices.warn(
                        f"starting without {member.name}: {member.state}. It joins once it is up.",
                        topic=f"absent {member.name}",
                    )
        self.started = job.lineage.started = engine.started = True
        self.check()

    def wait_for_probes(self) -> None:
        job, ends = self.job, time.monotonic() + _MIN_GRACE_S
        if job.probing and not self._waited_for_probes:
            self._waited_for_probes = True
            self.wait(
                self.inbox(), lambda: not job.probing or time.monotonic() > ends, lambda: job.doing
            )
        self.check()

    def _nodes_are_close_behind(self) -> bool:
        if self.job.arriving_founders:
            return True
        return not self.engine.started and (
            not self.engine.membership.folders_read or not all(m.tried for m in self._members())
        )

    def _members(self) -> list[Member]:
        return list(self.engine.membership.members.values())

    def _check_refusals(self) -> None:
        for member in self._members():
            if refusal := member.refusal:
                if member.listed and not self.engine.started:
                    raise type(refusal)(*refusal.args)
                self.engine.notices.warn(f"leaving out a node: {refusal}")

    def wait(
        self,
        inbox: Inbox,
        is_done: Callable[[], object],
        what: Callable[[], str],
        timeout_s: float = 0,
        needed_nodes: int = 1,
    ) -> None:
        """Returns once `is_done()`. `what()` names the awaited thing, for messages."""
        job, waited_s, absent_s, report_at_s = self.job, 0.0, 0.0, _LONG_WAIT_S
        self.engine.listeners.add(inbox.ring)
        try:
            while True:
                inbox.listening = True
                self.check()
                if is_done():
                    return
                if timeout_s and waited_s >= timeout_s:
                    raise RuntimeError(
                        f"DataLoader timed out after {waited_s:.1f} seconds, waiting for {what()}. "
                        f"Raise `timeout` if that is to be expected. Nodes:\n{self._node_states()}"
                    )
                before = time.monotonic()
                inbox.sleep(min(_SLICE_S, timeout_s - waited_s if timeout_s else math.inf))
                # A much longer sleep means that this process was suspended, which doesn't count.
                slept_s = min(time.monotonic() - before, 3 * _SLICE_S)
                waited_s += slept_s
                if job.serving >= needed_nodes:
                    absent_s = 0.0
                elif job.serving + job.arriving < needed_nodes:
                    self._note_absence(absent_s, absent_s + slept_s, needed_nodes)
                    absent_s += slept_s
                if slept_s >= _SLICE_S or not self.started:
                    self._check_refusals()
                if waited_s >= report_at_s:
                    report_at_s *= 2
                    logger.warning(
                        "waited %.0f s for %s. Nodes:\n%s", waited_s, what(), self._node_states()
                    )
        finally:
            inbox.listening = False
            self.engine.listeners.discard(inbox.ring)

    def _note_absence(self, before_s: float, now_s: float, needed: int) -> None:
        limit_s = self.connections.options.connect_timeout
        wanted = "a node" if needed == 1 else f"{needed} nodes (min_nodes)"
        if now_s >= limit_s:
            refusals = [member.refusal for member in self._members() if member.refusal]
            kind = type(refusals[0]) if refusals and not self.engine.started else None
            raise (kind or NodeUnavailableError)(
                f"waited {limit_s:g} s for {wanted} in vain. Start launchers, or raise "
                f"connect_timeout; `rpcloader check` shows more. Nodes:\n{self._node_states()}"
            )
        mention_at_s = min(_MENTION_ABSENCE_AFTER_S, limit_s / 2)
        if before_s < mention_at_s <= now_s:
            logger.warning(
                "waiting up to %g s for %s. Nodes:\n%s", limit_s, wanted, self._node_states()
            )

    def _node_states(self) -> str:
        members, states = self._members(), self.job.states
        lines = [f"{m.name}: {states.get(m.name, m.state)}" for m in members[:_MAX_LISTED_NODES]]
        if len(members) > _MAX_LISTED_NODES:
            lines.append(f"and {len(members) - _MAX_LISTED_NODES} more")
        workers = self.connections.workers
        for folder in workers.folders if workers else ():
            if all(member.listed for member in members):
                lines.append(f"@{folder}: no launcher has announced itself there")
        return "\n".join(f"  {line}" for line in lines)
