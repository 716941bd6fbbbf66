"""Decides which waiting work runs next on a node. No sockets, processes or clocks.

CPU: at most `slots` tasks run at once. A free slot goes to the trainer, then to the job, that
runs fewest and has had least time lately. A job that has been shut out for a while gets one
task in over the limit, so that another job's stuck code can't stop it.

Memory: a task reserves the size of its job's recent results until the trainer releases the real
one. A job may hold no more than what remains free, so one that isn't being read leaves room for
the rest. An urgent task ignores the budget, since its trainer can't go on without it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

SHUT_OUT_S = 1.0
_USAGE_HALF_LIFE_S = 1.0
_SIZE_BEFORE_FIRST_RESULT = 64 << 20
_SIZE_MEMORY = 0.99


@dataclass(eq=False)
class Share:
    running: int = 0
    _used_s: float = 0.0
    _used_at: float = 0.0

    def used_s(self, now: float) -> float:
        return float(self._used_s * 0.5 ** ((now - self._used_at) / _USAGE_HALF_LIFE_S))

    def charge(self, seconds: float, now: float) -> None:
        self._used_s, self._used_at = self.used_s(now) + seconds, now


@dataclass(eq=False)
class Queue:
    """One job's waiting work."""

    trainer: Share
    workers: int
    share: Share = field(default_factory=Share)
    # Waiting for any of the job's workers, and waiting with a lane's process of its own.
    pooled: "OrderedDict[Claim, None]" = field(default_factory=OrderedDict)
    in_lanes: "OrderedDict[Claim, None]" = field(default_factory=OrderedDict)
    busy_workers: int = 0
    held_bytes: int = 0
    result_bytes: int | None = None
    waiting_since: float = 0.0


@dataclass(eq=False)
class Claim:
    """One task's hold on a slot and on memory."""

    queue: Queue
    in_lane: bool = False
    urgent: bool = False
    needs_slot: bool = True
    started_at: float | None = None
    held_bytes: int = 0

    @property
    def line(self) -> "OrderedDict[Claim, None]":
        return self.queue.in_lanes if self.in_lane else self.queue.pooled


class Slots:
    def __init__(self, slots: int, budget_bytes: int) -> None:
        self.slots = slots
        self.budget_bytes = budget_bytes
        self.running = 0
        self.held_bytes = 0
        self._waiting: dict[Queue, None] = {}

    def add(self, claim: Claim, now: float) -> None:
        queue = claim.queue
        if queue not in self._waiting:
            self._waiting[queue] = None
            queue.waiting_since = now
        claim.line[claim] = None
        if claim.urgent or not claim.needs_slot:
            claim.line.move_to_end(claim, last=False)

    def urge(self, claim: Claim) -> None:
        claim.urgent = True
        if claim in claim.line:
            claim.line.move_to_end(claim, last=False)

    def withdraw(self, claim: Claim) -> None:
        claim.line.pop(claim, None)
        if not claim.queue.pooled and not claim.queue.in_lanes:
            self._waiting.pop(claim.queue, None)

    def start_next(self, now: float) -> Claim | None:
        candidates = [claim for queue in self._waiting if (claim := self._runnable(queue, now))]
        if not candidates:
            return None
        claim = candidates[0]
        if len(candidates) > 1:
            claim = min(candidates, key=lambda claim: _rank(claim.queue, now))
        self.withdraw(claim)
        self.start(claim, now)
        return claim

    def start(self, claim: Claim, now: float) -> None:
        claim.started_at = claim.queue.waiting_since = now
        self._count(claim, 1)
        self._hold(claim, _expected_bytes(claim))

    def next_in_sole_queue(self) -> Claim | None:
        """A claim that may line up behind a running one: it needs no memory and has no rival."""
        if len(self._waiting) != 1:
            return None
        (queue,) = self._waiting
        return next(iter(queue.pooled), None) if queue.result_bytes == 0 else None

    def finish(self, claim: Claim, result_bytes: int | None, now: float) -> None:
        """Frees the slot. The memory stays held until `release`. None: there was no result."""
        assert claim.started_at is not None
        queue = claim.queue
        self._count(claim, -1)
        queue.share.charge(now - claim.started_at, now)
        queue.trainer.charge(now - claim.started_at, now)
        queue.waiting_since = now
        self._hold(claim, result_bytes or 0)
        if result_bytes is not None and claim.needs_slot:
            queue.result_bytes = max(result_bytes, int((queue.result_bytes or 0) * _SIZE_MEMORY))

    def release(self, claim: Claim) -> None:
        self._hold(claim, 0)

    def rivals(self, trainer: Share) -> int:
        """How many other trainers have work that waits for nothing but a slot."""
        return len(
            {
                queue.trainer
                for queue in self._waiting
                if queue.trainer is not trainer
                and any(self._has_room(next(iter(q))) for q in (queue.pooled, queue.in_lanes) if q)
            }
        )

    def next_deadline(self, now: float) -> float | None:
        """When a job will next have been shut out for too long."""
        deadlines = (
            queue.waiting_since + SHUT_OUT_S for queue in self._waiting if not queue.share.running
        )
        return min((deadline for deadline in deadlines if deadline > now), default=None)

    def _runnable(self, queue: Queue, now: float) -> Claim | None:
        has_slot = self.running < self.slots or (
            not queue.share.running and now >= queue.waiting_since + SHUT_OUT_S
        )
        for line in (queue.in_lanes, queue.pooled):
            if not line or (line is queue.pooled and queue.busy_workers >= queue.workers):
                continue
            claim = next(iter(line))
            if not claim.needs_slot or (has_slot and (claim.urgent or self._has_room(claim))):
                return claim
        return None

    def _has_room(self, claim: Claim) -> bool:
        needed = _expected_bytes(claim)
        return not needed or claim.queue.held_bytes + needed <= self.budget_bytes - self.held_bytes

    def _count(self, claim: Claim, change: int) -> None:
        if claim.needs_slot:
            self.running += change
            claim.queue.share.running += change
            claim.queue.trainer.running += change
        if not claim.in_lane:
            claim.queue.busy_workers += change

    def _hold(self, claim: Claim, size: int) -> None:
        change, claim.held_bytes = size - claim.held_bytes, size
        claim.queue.held_bytes += change
        self.held_bytes += change


def _expected_bytes(claim: Claim) -> int:
    if not claim.needs_slot:
        return 0
    seen = claim.queue.result_bytes
    return _SIZE_BEFORE_FIRST_RESULT if seen is None else seen


def _rank(queue: Queue, now: float) -> tuple[int, float, int, float]:
    trainer, job = queue.trainer, queue.share
    return trainer.running, trainer.used_s(now), job.running, job.used_s(now)
