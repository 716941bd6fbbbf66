"""A cluster and a trainer in arithmetic, around the real Gauge and Policy."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.elastic.load import Gauge, Totals
from rpcloader.elastic.pace import Pace
from rpcloader.elastic.policy import Policy, ReleaseJobs, RequestJobs
from rpcloader.elastic.provider import Job, JobStage
from rpcloader.net.addresses import Address
from rpcloader.trainer.scheduling.bottleneck import NodeTotals

HOUR = 3600
STEP_S = 10
CPUS = 16
SAMPLE_S = 0.01
NODE_RATE = CPUS / SAMPLE_S
BUILD_S = 20
NOISE = 0.02


class Work(NamedTuple):
    """What the trainer does at some moment. Each amount is in nodes' worth of samples."""

    demand: float
    dataset: int = 0
    # The most that comes through, and what it is that holds the rest back.
    most: float = math.inf
    limit: str = ""
    # The share of the time that next() takes even with a batch at hand.
    overhead: float = 0.0


class Moment(NamedTuple):
    now: float
    work: Work | None
    wait_share: float
    target: int
    # Running or queued.
    held: int
    serving: int


@dataclass
class Allocation:
    starts_at: float
    ends_at: float
    address: Address


@dataclass
class Simulation:
    # None: a pause, such as a checkpoint.
    work_at: Callable[[float], Work | None]
    max_nodes: int
    queue_s: tuple[float, float] = (10, 60)
    time_limit_s: float = math.inf
    # For each running job.
    pre_emptions_per_hour: float = 0.0
    # Nodes' worth of workers that serve beside the pool's.
    beside: float = 0.0
    seed: int = 0
    moments: list[Moment] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    submitted: int = 0
    timed_out: int = 0

    def run(self, seconds):
        self._random, self._ids = random.Random(self.seed), itertools.count(1)
        self._held, self._totals, self._paused_s = {}, Totals(), 0
        policy, gauge = Policy(1, self.max_nodes, Pace()), Gauge(Pace().window_s)
        for now in range(0, int(seconds), STEP_S):
            jobs = {id: self._describe(held, now) for id, held in self._held.items()}
            ready = {
                id: str(job.address)
                for id, job in jobs.items()
                if job.address and now >= self._held[id].starts_at + BUILD_S
            }
            work = self.work_at(now)
            wait_share = self._load(work, list(ready.values()))
            gauge.add({"rank 0": self._totals})
            load = gauge.take(set(ready.values()), CPUS)
            for action in policy.decide(now, jobs, ready, {}, load):
                self._carry_out(action, now)
            moment = Moment(now, work, wait_share, policy.target, len(self._held), len(ready))
            self.moments.append(moment)
        return self

    def _describe(self, held, now):
        if now < held.starts_at:
            return Job(JobStage.QUEUED, "Resources", CPUS)
        if now >= held.ends_at:
            self.timed_out += 1
            return Job(JobStage.ENDED, "reached its time limit")
        if self._random.random() < self.pre_emptions_per_hour * STEP_S / HOUR:
            return Job(JobStage.ENDED, "was pre-empted")
        return Job(JobStage.RUNNING, "", CPUS, held.ends_at, held.address)

    def _carry_out(self, action, now):
        if isinstance(action, RequestJobs):
            for id in itertools.islice(self._ids, action.nodes):
                starts_at = now + self._random.uniform(*self.queue_s)
                address = Address(f"node{id}", 1)
                self._held[str(id)] = Allocation(starts_at, starts_at + self.time_limit_s, address)
            self.submitted += action.nodes
        elif isinstance(action, ReleaseJobs):
            for id in action.ids:
                del self._held[id]
        else:
            self.lines.append(action.text)

    def _load(self, work, nodes):
        """Returns the share of this step that the trainer waits."""
        sizes = dict.fromkeys(nodes, 1.0) | ({"local": self.beside} if self.beside else {})
        if work is None or not sizes:
            self._paused_s += STEP_S
            return 0.0 if work is None else 1.0
        wanted = work.demand * self._random.uniform(1 - NOISE, 1 + NOISE)
        capacity = sum(sizes.values())
        given = min(wanted * (1 - work.overhead), capacity, work.most)
        wait_share, is_held_back = 1 - given / wanted, given == work.most
        computing = given / capacity
        busy = 1.0 if is_held_back and work.limit in ("storage", "hidden") else computing
        blocked = busy - computing if work.limit == "storage" else 0.0
        sending = 1.0 if is_held_back and work.limit == "network" else 0.05
        before, after = self._totals, {}
        for name, size in sizes.items():
            workers, samples = round(CPUS * size), round(computing * size * NODE_RATE * STEP_S)
            seconds = workers * STEP_S
            after[name] = NodeTotals(
                workers, samples // 16 + 1, samples, busy * seconds, blocked * seconds
            )
            after[name].transfer_s = sending * STEP_S
            after[name].add(before.nodes.get(name) or NodeTotals())
        # The first batch after a pause is charged with all of it.
        elapsed_s, self._paused_s = before.elapsed_s + STEP_S + self._paused_s, 0
        self._totals = Totals(elapsed_s, before.wait_s + wait_share * STEP_S, after, work.dataset)
        return wait_share

    def between(self, start_s, end_s=math.inf):
        return [moment for moment in self.moments if start_s <= moment.now < end_s]

    def targets(self, start_s=0, end_s=math.inf):
        """Each in turn."""
        return [
            size for size, _ in itertools.groupby(m.target for m in self.between(start_s, end_s))
        ]

    def said(self, words):
        return [line for line in self.lines if words in line]


def mean(values):
    values = list(values)
    return sum(values) / len(values)
