"""The pure scheduler against simulated nodes: where one trainer would top out."""

import heapq
import random
import time
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.results import Row, Table, Target
from rpcloader.trainer.epochs.map_style.batch_requests import MAX_LOOKAHEAD
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import (
    ReplicaLoad,
    ReplicaSet,
    Task,
    TaskQueue,
    TaskState,
    Verb,
)
from rpcloader.trainer.scheduling.scheduler import Scheduler

BATCHES = 30_000
NODE_COUNTS = (1000, 100, 10)
NAMES = {count: f"{count:,} nodes" for count in NODE_COUNTS}
COST = Table("The scheduler alone, CPU microseconds a batch", tuple(NAMES.values()))


def _cost_us(nodes: int) -> float:
    """Each node has one worker, whose batches take 0.8 to 1.2 simulated seconds."""
    scheduler, replica_set, chance = Scheduler(2 << 30), ReplicaSet(), random.Random(0)
    queue = TaskQueue(replica_set, lambda task: None, hedge=True)
    free_at = {ConnectedNode(f"node{number}"): 0.0 for number in range(nodes)}
    for node in free_at:
        placement.admit(ReplicaLoad(replica_set, node, 1))
    tasks = [Task(queue, position, None) for position in range(BATCHES)]
    finishing = []
    now, submitted, taken = 0.0, 0, 0
    started = time.thread_time()
    while taken < BATCHES:
        while submitted < min(BATCHES, taken + MAX_LOOKAHEAD):
            scheduler.submit(tasks[submitted])
            submitted += 1
        for verb, attempt in scheduler.plan(now):
            if verb is Verb.SEND:
                node = attempt.load.node
                free_at[node] = max(now, free_at[node]) + chance.uniform(0.8, 1.2)
                heapq.heappush(finishing, (free_at[node], attempt.number, attempt))
        now, _, attempt = heapq.heappop(finishing)
        scheduler.ready(attempt, 4096, 1.0, 0.0, None, now)
        while taken < BATCHES and tasks[taken].state is TaskState.DONE:
            scheduler.take(tasks[taken])
            taken += 1
    return (time.thread_time() - started) / BATCHES * 1e6


def scheduler(bench: Bench) -> Iterator[Row]:
    """The scheduler's CPU per batch with 10, 100 and 1,000 simulated nodes."""
    rounds: dict[str, list[float]] = {name: [] for name in NAMES.values()}
    for _ in range(bench.options.rounds):
        for count, name in NAMES.items():
            rounds[name].append(_cost_us(count))
    yield Row(COST, "scheduler", rounds, [Target("under", 1.2, NAMES[100])])
