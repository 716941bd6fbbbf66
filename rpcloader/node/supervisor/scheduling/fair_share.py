"""Decides which waiting attempt runs next on a node. It uses no sockets, processes or clocks.

CPU: at most `slots` attempts run at once. A free slot goes to the trainer that runs the fewest
attempts and has had the least time lately, and among that trainer's replicas by the same rule. A
replica that has been shut out for a while may start one attempt over the limit, so that another
replica's stuck code can't stop it.

Memory: an attempt reserves the size of its replica's recent results, and then holds its real result
until the trainer releases that. A replica may hold no more than what remains free, so one that
isn't being read leaves room for the rest. An urgent attempt ignores the budget, since its trainer
can't go on without it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

SHUT_OUT_S = 1.0
_USAGE_HALF_LIFE_S = 1.0
_SIZE_BEFORE_FIRST_RESULT = 64 << 20
_SIZE_MEMORY = 0.99


@dataclass(eq=False)
class Usage:
    """How much of the node a trainer or a replica has now, and has had lately."""

    running: int = 0
    # How long other trainers held slots while this trainer waited, since `take_rivals_s`.
    rivals_s: float = 0.0
    _used_s: float = 0.0
    _used_at: float = 0.0

    def used_s(self, now: float) -> float:
        return float(self._used_s * 0.5 ** ((now - self._used_at) / _USAGE_HALF_LIFE_S))

    def charge(self, seconds: float, now: float) -> None:
        self._used_s, self._used_at = self.used_s(now) + seconds, now

    def take_rivals_s(self) -> float:
        seconds, self.rivals_s = self.rivals_s, 0.0
        return seconds


@dataclass(eq=False)
class ReplicaQueue:
    """One replica's waiting attempts."""

    trainer: Usage
    workers: int
    usage: Usage = field(default_factory=Usage)
    # `shared` attempts wait for any shared worker. `dedicated` ones have a worker, and need a slot.
    shared: "OrderedDict[Reservation, None]" = field(default_factory=OrderedDict)
    dedicated: "OrderedDict[Reservation, None]" = field(default_factory=OrderedDict)
    busy_workers: int = 0
    held_bytes: int = 0
    result_bytes: int | None = None
    # Since when the queue has had attempts waiting, and since when none has started or finished.
    queued_since: float = 0.0
    waiting_since: float = 0.0


@dataclass(eq=False)
class Reservation:
    """One attempt's hold on a slot and on memory."""

    queue: ReplicaQueue
    dedicated: bool = False
    urgent: bool = False
    needs_slot: bool = True
    started_at: float | None = None
    held_bytes: int = 0

    @property
    def line(self) -> "OrderedDict[Reservation, None]":
        return self.queue.dedicated if self.dedicated else self.queue.shared


class FairShare:
    """Shares the node's CPU slots and memory among its trainers' attempts.

    A reservation is added, started, finished and released, or withdrawn before it starts.
    """

    def __init__(self, slots: int, budget_bytes: int) -> None:
        self.slots = slots
        self.budget_bytes = budget_bytes
        self.running = 0
        self.held_bytes = 0
        self._waiting: dict[ReplicaQueue, None] = {}

    def add(self, reservation: Reservation, now: float) -> None:
        queue = reservation.queue
        if queue not in self._waiting:
            self._waiting[queue] = None
            queue.queued_since = queue.waiting_since = now
        reservation.line[reservation] = None
        if reservation.urgent or not reservation.needs_slot:
            reservation.line.move_to_end(reservation, last=False)

    def prioritize(self, reservation: Reservation) -> None:
        reservation.urgent = True
        if reservation in reservation.line:
            reservation.line.move_to_end(reservation, last=False)

    def withdraw(self, reservation: Reservation) -> None:
        reservation.line.pop(reservation, None)
        if not reservation.queue.shared and not reservation.queue.dedicated:
            self._waiting.pop(reservation.queue, None)

    def start_next(self, now: float) -> Reservation | None:
        candidates = [
            reservation for queue in self._waiting if (reservation := self._runnable(queue, now))
        ]
        if not candidates:
            return None
        reservation = candidates[0]
        if len(candidates) > 1:
            reservation = min(candidates, key=lambda reservation: _rank(reservation.queue, now))
        self.withdraw(reservation)
        self.start(reservation, now)
        return reservation

    def start(self, reservation: Reservation, now: float) -> None:
        reservation.started_at = reservation.queue.waiting_since = now
        self._count(reservation, 1)
        self._hold(reservation, _expected_bytes(reservation))

    def next_in_sole_queue(self) -> Reservation | None:
        """Returns an attempt to pipeline, if it needs no memory and no other replica waits."""
        if len(self._waiting) != 1:
            return None
        (queue,) = self._waiting
        return next(iter(queue.shared), None) if queue.result_bytes == 0 else None

    def has_slot_for_helper(self, queue: ReplicaQueue, before_own: bool) -> bool:
        """Returns whether a helper may start now.

        A helper never goes before another replica's waiting attempts. It goes before those of its
        own replica only with `before_own`.
        """
        is_next = not self._waiting or (before_own and list(self._waiting) == [queue])
        return is_next and self.running < self.slots and queue.busy_workers < queue.workers

    def finish(self, reservation: Reservation, result_bytes: int | None, now: float) -> None:
        """Frees the slot, and holds `result_bytes` until `release`. None means no result."""
        assert reservation.started_at is not None
        queue = reservation.queue
        self._count(reservation, -1)
        queue.usage.charge(now - reservation.started_at, now)
        queue.trainer.charge(now - reservation.started_at, now)
        if reservation.needs_slot:
            for trainer, since in self._kept_waiting_by(queue.trainer).items():
                trainer.rivals_s += now - max(since, reservation.started_at)
        queue.waiting_since = now
        self._hold(reservation, result_bytes or 0)
        if result_bytes is not None and reservation.needs_slot:
            queue.result_bytes = max(result_bytes, int((queue.result_bytes or 0) * _SIZE_MEMORY))

    def release(self, reservation: Reservation) -> None:
        self._hold(reservation, 0)

    def next_deadline(self, now: float) -> float | None:
        """Returns the next time at which a replica will have been shut out for too long."""
        deadlines = (
            queue.waiting_since + SHUT_OUT_S for queue in self._waiting if not queue.usage.running
        )
        return min((deadline for deadline in deadlines if deadline > now), default=None)

    def _kept_waiting_by(self, trainer: Usage) -> dict[Usage, float]:
        """Returns the other trainers whose work waits for nothing but a slot, and since when."""
        return {
            queue.trainer: queue.queued_since
            for queue in reversed(self._waiting)  # A trainer's oldest queue comes last, and wins.
            if queue.trainer is not trainer
            and any(self._has_room(next(iter(q))) for q in (queue.shared, queue.dedicated) if q)
        }

    def _runnable(self, queue: ReplicaQueue, now: float) -> Reservation | None:
        has_slot = self.running < self.slots or (
            not queue.usage.running and now >= queue.waiting_since + SHUT_OUT_S
        )
        for line in (queue.dedicated, queue.shared):
            if not line or (line is queue.shared and queue.busy_workers >= queue.workers):
                continue
            reservation = next(iter(line))
            if not reservation.needs_slot or (
                has_slot and (reservation.urgent or self._has_room(reservation))
            ):
                return reservation
        return None

    def _has_room(self, reservation: Reservation) -> bool:
        needed = _expected_bytes(reservation)
        return (
            not needed
            or reservation.queue.held_bytes + needed <= self.budget_bytes - self.held_bytes
        )

    def _count(self, reservation: Reservation, change: int) -> None:
        if reservation.needs_slot:
            self.running += change
            reservation.queue.usage.running += change
            reservation.queue.trainer.running += change
        if not reservation.dedicated:
            reservation.queue.busy_workers += change

    def _hold(self, reservation: Reservation, size: int) -> None:
        change, reservation.held_bytes = size - reservation.held_bytes, size
        reservation.queue.held_bytes += change
        self.held_bytes += change


def _expected_bytes(reservation: Reservation) -> int:
    if not reservation.needs_slot:
        return 0
    seen = reservation.queue.result_bytes
    return _SIZE_BEFORE_FIRST_RESULT if seen is None else seen


def _rank(queue: ReplicaQueue, now: float) -> tuple[int, float, int, float]:
    trainer, replica = queue.trainer, queue.usage
    return trainer.running, trainer.used_s(now), replica.running, replica.used_s(now)
