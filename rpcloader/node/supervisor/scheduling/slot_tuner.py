"""Finds how many workers a node should run while they mostly wait for storage.

The tuner changes the number on trial, and keeps a change only if the rate shows it to be right. The
rate is the number of slots divided by a sample's time in a worker. Unlike a count of finished
batches, that is exact after one round of batches, however long they take.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rpcloader.net.messages import Timing
from rpcloader.system.rate_limit import doubled_pause

MAX_WORKERS_PER_CPU = 32
_MIN_WINDOW_S = 1.0
_MAX_GROWTH = 4
# If workers wait for more than the first share of their time, the tuner tries more of them. If they
# wait for less than the second, it tries fewer.
_MOSTLY_WAITING, _HARDLY_WAITING = 0.5, 0.25
_MIN_GAIN = 1.15
_MAX_LOSS = 0.9
# If the rate falls this far, the storage may have become the limit.
_RATE_HAS_FALLEN = 0.7
_FIRST_PAUSE_S, _MAX_PAUSE_S = 15.0, 300.0
# Workers are added up to the first share of the memory limit, and removed above the second.
_MAY_GROW_TO, _MUST_SHRINK_AT = 0.8, 0.9
_MIN_WORKER_BYTES = 32 << 20


class Memory(NamedTuple):
    used_bytes: int
    limit_bytes: int


class _SlotTrial(NamedTuple):
    """How things stood before the change that is being tried."""

    slots: int
    rate: float
    used_bytes: int


@dataclass
class _SlotWindow:
    started_at: float
    attempts: int = 0
    # How many of the attempts ended while others were waiting for a slot.
    crowded: int = 0
    samples: int = 0
    work_s: float = 0.0
    blocked_s: float = 0.0


class SlotTuner:
    """Tries more workers while they mostly wait, and keeps them only if that pays.

    `slots` stays between the node's CPUs and `most`.
    """

    def __init__(self, cpus: int, most: int) -> None:
        self._cpus, self._most = cpus, max(cpus, min(most, cpus * MAX_WORKERS_PER_CPU))
        self.reset(0.0)

    def reset(self, now: float) -> None:
        self.slots = self._cpus
        self._window, self._changed_at = _SlotWindow(now), now
        self._trial: _SlotTrial | None = None
        self._settled_rate = 0.0
        self._worker_bytes = _MIN_WORKER_BYTES
        self._paused_until, self._pause_s = 0.0, _FIRST_PAUSE_S

    def note(self, started_at: float, timing: Timing, is_crowded: bool) -> None:
        """Records an attempt that has finished."""
        window = self._window
        if started_at >= self._changed_at and timing.samples:
            window.attempts += 1
            window.crowded += is_crowded
            window.samples += timing.samples
            window.work_s += timing.total_s
            window.blocked_s += timing.blocked_s

    def decide(self, now: float, memory: Memory) -> None:
        window = self._window
        if now < window.started_at + _MIN_WINDOW_S:
            return
        if memory.used_bytes > _MUST_SHRINK_AT * memory.limit_bytes and self.slots > self._cpus:
            self._undo(self._fewer(), now)
        elif window.attempts >= self.slots and window.work_s > 0:
            self._window = _SlotWindow(now)
            self._judge(window, now, memory)

    def _judge(self, window: _SlotWindow, now: float, memory: Memory) -> None:
        rate = self.slots * window.samples / window.work_s
        waiting = min(1.0, window.blocked_s / window.work_s)
        trial, self._trial = self._trial, None
        has_shrunk = bool(trial and self.slots < trial.slots)
        if trial:
            if rate < trial.rate * (_MAX_LOSS if has_shrunk else _MIN_GAIN):
                self._undo(trial.slots, now)
                return
            if not has_shrunk:
                grown_bytes = (memory.used_bytes - trial.used_bytes) // (self.slots - trial.slots)
                self._worker_bytes = max(_MIN_WORKER_BYTES, grown_bytes)
        has_fallen = rate < _RATE_HAS_FALLEN * self._settled_rate
        self._settled_rate = rate if trial or has_fallen else max(rate, self._settled_rate)
        is_paused, wanted = now < self._paused_until, self.slots
        if (
            has_shrunk
            or (has_fallen and not trial)
            or (waiting < _HARDLY_WAITING and not is_paused)
        ):
            wanted = self._fewer()
        elif waiting > _MOSTLY_WAITING and 2 * window.crowded > window.attempts and not is_paused:
            wanted = self._more(waiting, memory)
        if wanted != self.slots:
            self._trial = _SlotTrial(self.slots, rate, memory.used_bytes)
            self._change(wanted, now)

    def _fewer(self) -> int:
        return max(self._cpus, self.slots * 2 // 3)

    def _more(self, waiting: float, memory: Memory) -> int:
        """Returns how many workers would keep the CPUs busy, as far as memory allows."""
        room_bytes = _MAY_GROW_TO * memory.limit_bytes - memory.used_bytes
        wanted = min(
            self._most,
            self.slots * _MAX_GROWTH,
            round(self._cpus / max(1 - waiting, 1 / MAX_WORKERS_PER_CPU)),
            self.slots + int(room_bytes // self._worker_bytes),
        )
        # A smaller step could not be told from noise.
        return wanted if wanted >= 1.25 * self.slots else self.slots

    def _undo(self, slots: int, now: float) -> None:
        self._trial, self._settled_rate = None, 0.0
        self._paused_until = now + self._pause_s
        self._pause_s = doubled_pause(self._pause_s, _FIRST_PAUSE_S, _MAX_PAUSE_S)
        self._change(slots, now)

    def _change(self, slots: int, now: float) -> None:
        self.slots, self._window, self._changed_at = slots, _SlotWindow(now), now
