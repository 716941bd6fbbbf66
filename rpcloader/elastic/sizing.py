"""How many nodes a pool should have. Measurements and the time in, a target and its cause out.

Each window gives a need: the nodes, as a fraction, that would just keep the trainer fed. The target
grows when the trainer waits for CPUs in two windows in a row. It shrinks to the highest need that
any dataset has shown in its own last windows. So a validation pass, which is another dataset, can't
lower what training needs, and a pause, which makes no windows, lowers nothing.

Every step is on trial until a few windows have shown what it did. A step up that didn't help is
undone and leaves a ceiling. A step down that hurt is undone and leaves a floor. Both last twice as
long each time, which is what keeps the size from swinging.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from rpcloader.elastic.load import Load
from rpcloader.elastic.pace import Pace, span
from rpcloader.trainer.scheduling.bottleneck import TOLERATED_WAIT_SHARE

_WINDOWS_TO_GROW = 2
_WINDOWS_TO_JUDGE = 3
_WINDOWS_TO_SHRINK = 30
# A new size is _HEADROOM times the need, and stays until it is over _MAX_HEADROOM times the need.
_HEADROOM = 1.1
_MAX_HEADROOM = 1.18
_MAX_GROWTH = 4
# The share of its expected gain that a step up must bring.
_USEFUL_GAIN = 0.66
# The rate varies by itself, so a smaller rise than this is judged by the wait instead.
_CLEAR_RISE = 1.08
# A ceiling is lifted once the wait exceeds the one that led to it by this much.
_NEW_WAIT_SHARE = 0.03
_MAX_DOUBLINGS = 4
_LIMITS = {
    "storage": "the workers mostly wait for storage",
    "network": "the network is the limit",
    "trainer": "the nodes are not busy",
}


class Decision(NamedTuple):
    # The number of nodes, which is unchanged if the decision is to stay.
    target: int
    cause: str


@dataclass
class _SizeTrial:
    """A step, the last window before it took effect, and those since."""

    from_target: int
    before: Load
    after: list[Load] = field(default_factory=list)
    # The count of other datasets' windows since then, which say nothing about the step.
    others: int = 0
    # The time since which the step's new nodes have been ready without getting any work.
    unused_since: float | None = None


@dataclass
class _Bound:
    """A ceiling or a floor on the size, which an undone step leaves for a while."""

    nodes: int = 0
    until: float = -math.inf
    wait_share: float = 0.0
    times: int = 0

    def set(self, nodes: int, wait_share: float, now: float, hold_s: float) -> float:
        hold_s *= 1 << min(self.times, _MAX_DOUBLINGS)
        self.nodes, self.wait_share, self.until = nodes, wait_share, now + hold_s
        self.times += 1
        return hold_s


class Sizer:
    """Finds how many nodes keep the trainer fed, and judges each step by what follows it.

    `target` stays between `least` and `most`, and changes only with a Decision.
    """

    def __init__(self, least: int, most: int, pace: Pace) -> None:
        self.target = least
        self._least, self._most, self._pace = least, most, pace
        # For each dataset, the end time and the need of each of its last windows.
        self._needs: dict[int, deque[tuple[float, float]]] = {}
        self._windows = 0
        # The latest windows in a row in which the trainer waited.
        self._waiting: deque[Load] = deque(maxlen=_WINDOWS_TO_GROW)
        self._trial: _SizeTrial | None = None
        self._ceiling, self._floor = _Bound(), _Bound()
        self._last_excuse = ""

    def observe(self, load: Load, ready: int, now: float) -> Decision | None:
        """`ready` is how many nodes could have delivered."""
        if load.wait_share > TOLERATED_WAIT_SHARE:
            self._waiting.append(load)
        else:
            self._waiting.clear()
        if len(self._waiting) == _WINDOWS_TO_GROW and all(
            each.wait_share > self._ceiling.wait_share + _NEW_WAIT_SHARE for each in self._waiting
        ):
            self._ceiling.until = -math.inf
        if load.node_rate:
            self._windows += 1
            needs = self._needs.setdefault(load.dataset, deque(maxlen=_WINDOWS_TO_SHRINK))
            needs.append((now, self._need(load, now)))
        decision = self._follow(self._trial, load, ready, now) if self._trial else None
        if decision is None and self._trial is None:
            decision = self._grow(load, now)
        # A step up whose jobs are still queued must not keep them once they are not needed.
        if decision is None and not (self._trial and self._trial.after):
            decision = self._shrink(load, now)
        if decision and decision.target != self.target:
            self.target = decision.target
            self._waiting.clear()
        return decision

    def rest(self, now: float) -> Decision | None:
        """Takes the place of `observe` in a turn that has no new window."""
        if self._needs and self._highest_need(now) is None and self.target > self._least:
            self.target, self._trial = self._least, None
            return Decision(self.target, f"nothing was loaded for {span(self._pace.memory_s)}")
        return None

    def _need(self, load: Load, now: float) -> float:
        if load.wait_share <= TOLERATED_WAIT_SHARE:
            return (load.pool_rate + load.wanted_rate - load.rate) / load.node_rate
        if load.limit != "cpu" or now < self._ceiling.until:
            return load.pool_rate / load.node_rate
        return self._serving(load) + (load.wanted_rate - load.rate) / load.node_rate

    def _serving(self, load: Load) -> int:
        """Counts at most the target, as a node and its successor may both have delivered."""
        return min(load.nodes, self.target)

    def _highest_need(self, now: float) -> float | None:
        for dataset, needs in list(self._needs.items()):
            while needs and needs[0][0] < now - self._pace.memory_s:
                needs.popleft()
            if not needs:
                del self._needs[dataset]
        return max((need for needs in self._needs.values() for _, need in needs), default=None)

    def _size_for(self, need: float) -> int:
        size = min(math.ceil(need * _HEADROOM), _largest_size_for(need))
        return max(self._least, min(self._most, size))

    def _grow(self, load: Load, now: float) -> Decision | None:
        if len(self._waiting) < _WINDOWS_TO_GROW or now < self._ceiling.until:
            return None
        waits = f"the trainer waits {load.wait_share:.0%} of the time"
        if all(each.limit == "cpu" and each.node_rate for each in self._waiting):
            need = min(self._need(each, now) for each in self._waiting)
            if need <= self.target:
                return None  # Enough nodes have been asked for already.
            if self.target == self._most:
                return self._stay(
                    "most", f"{waits} for the nodes' CPUs, but that is max_nodes, or every host"
                )
            self._trial, self._last_excuse = _SizeTrial(self.target, load), ""
            size = min(self._size_for(need), self.target * _MAX_GROWTH)
            return Decision(size, f"{waits} for the nodes' CPUs")
        if load.nodes >= self.target and {each.limit for each in self._waiting} == {load.limit}:
            return self._stay(load.limit, f"{waits}, but {_LIMITS[load.limit]}")
        return None

    def _stay(self, excuse: str, cause: str) -> Decision | None:
        is_new, self._last_excuse = excuse != self._last_excuse, excuse
        return Decision(self.target, cause) if is_new else None

    def _shrink(self, load: Load, now: float) -> Decision | None:
        need = self._highest_need(now)
        if need is None or self._windows < _WINDOWS_TO_SHRINK:
            return None
        floor = self._floor.nodes if now < self._floor.until else 0
        size = max(self._size_for(need), self.target // 2, floor)
        if size >= self.target or self.target <= _largest_size_for(need):
            return None
        self._trial = _SizeTrial(self.target, load) if load.nodes > size else None
        return Decision(size, f"the work has lately needed no more than {need:.1f} nodes")

    def _follow(self, trial: _SizeTrial, load: Load, ready: int, now: float) -> Decision | None:
        is_up, began_with = self.target > trial.from_target, trial.before.nodes
        halfway = (min(began_with, trial.from_target) + self.target) / 2
        if is_up and load.nodes < halfway:
            if load.nodes <= began_with and load.dataset == trial.before.dataset:
                trial.before = load  # The queue may be long, and the work may change meanwhile.
            return self._notice_unused(trial, ready >= halfway, now)
        if load.dataset != trial.before.dataset:
            trial.others += 1
            if trial.others > 2 * _WINDOWS_TO_JUDGE:
                self._trial = None
            return None
        trial.after.append(load)
        if len(trial.after) <= _WINDOWS_TO_JUDGE:  # The first window straddles the step.
            return None
        self._trial = None
        judge = self._judge_growth if is_up else self._judge_shrinking
        return judge(trial, trial.after[1:], now)

    def _notice_unused(self, trial: _SizeTrial, are_ready: bool, now: float) -> Decision | None:
        """Undoes a step whose nodes get no work, as when streams can't be moved to them."""
        if not are_ready or trial.unused_since is None:
            trial.unused_since = now if are_ready else None
        elif now > trial.unused_since + self._pace.memory_s:
            self._trial = None
            cause = f"the new nodes got no work for {span(self._pace.memory_s)}"
            return self._undo_growth(trial.from_target, trial.before.wait_share, cause, now)
        return None

    def _judge_growth(self, trial: _SizeTrial, after: list[Load], now: float) -> Decision | None:
        before, wait_share = trial.before, median(load.wait_share for load in after)
        if wait_share <= TOLERATED_WAIT_SHARE or not before.rate or not before.node_rate:
            return None
        added = median(self._serving(load) for load in after) - before.nodes
        expected = min(before.wanted_rate, before.rate + added * before.node_rate) / before.rate - 1
        rise = median(load.rate for load in after) / before.rate
        by_wait = (1 - wait_share) / max(1 - before.wait_share, 1e-9)
        gain = (rise if rise > _CLEAR_RISE else min(by_wait, _CLEAR_RISE)) - 1
        if gain >= _USEFUL_GAIN * expected:
            return None
        useful = before.nodes + max(0.0, gain) * before.rate / before.node_rate
        size = min(self.target, max(trial.from_target, round(useful)))
        cause = f"the last step raised the rate by {max(0.0, gain):.0%}, not {expected:.0%}"
        return self._undo_growth(size, max(wait_share, before.wait_share), cause, now)

    def _undo_growth(self, size: int, wait_share: float, cause: str, now: float) -> Decision:
        hold_s = self._ceiling.set(size, wait_share, now, self._pace.hold_s)
        return Decision(size, f"{cause}, so more are not tried for {span(hold_s)}")

    def _judge_shrinking(self, trial: _SizeTrial, after: list[Load], now: float) -> Decision | None:
        wait_share = median(load.wait_share for load in after)
        # If nodes are missing, pre-emption has caused the wait, and not this step.
        is_short = any(load.nodes < self.target for load in after)
        if is_short or wait_share <= trial.before.wait_share + TOLERATED_WAIT_SHARE:
            return None
        hold_s = self._floor.set(trial.from_target, wait_share, now, self._pace.hold_s)
        return Decision(
            trial.from_target,
            f"with fewer the trainer waits {wait_share:.0%} of the time, so that is not tried "
            f"again for {span(hold_s)}",
        )


def _largest_size_for(need: float) -> int:
    return max(math.ceil(need), math.floor(need * _MAX_HEADROOM))
