"""Keeps a ReplicaSet up to date: how much work each replica may have, and which can take more.

A result that is pulled takes two round trips besides its work: one from sending the attempt to its
report, and one from the pull to its bytes. So the limits on a far replica are raised by what it
can deliver in those round trips.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from rpcloader.trainer.scheduling.health import Condition
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    Loss,
    ReplicaLoad,
    ReplicaSet,
    Turnaround,
)

_BASE_DEPTH = 2
# A worker is sent about this much work ahead, so that it stays busy while the I/O thread sleeps.
_COVERED_S = 0.016
_MAX_DEPTH = 64
_MAX_PER_ROUND_TRIP_AND_WORKER = 256
# A node whose link is the slow part gets no more work while this many results queue up on it.
_MAX_TRANSFERS = 4
_SMOOTHING = 0.1
LATE_WITHOUT_HISTORY_S = 5.0
MIN_LATE_S = 0.4


class WorkSoFar(NamedTuple):
    """What a replica had done when it was dismissed."""

    has_served: bool = False
    was_computing: bool = False


def admit(load: ReplicaLoad) -> None:
    """Lets the scheduler give work to the replica."""
    replica_set = load.replica_set
    replica_set.serving[load] = None
    replica_set.missing.pop(load.node.name, None)
    replica_set.workers += load.workers
    replica_set.changes += 1
    set_depth(load)


def dismiss(load: ReplicaLoad, loss: Loss) -> WorkSoFar:
    """Gives the replica no more work. Tasks for its dedicated workers fail with `loss`."""
    replica_set, load.lost = load.replica_set, load.lost or loss
    if load in replica_set.serving:
        del replica_set.serving[load]
        replica_set.resting.pop(load, None)
        replica_set.missing[load.node.name] = None
        replica_set.workers -= load.workers
        replica_set.depth -= load.depth
        replica_set.per_round_trip -= load.per_round_trip
        replica_set.changes += 1
        update_room(load)
    return WorkSoFar(load.has_served, load.computing > 0)


def expect(replica_set: ReplicaSet, arriving: int) -> None:
    """Records how many more replicas are on their way to serving."""
    replica_set.changes += arriving != replica_set.arriving
    replica_set.arriving = arriving


def resize(load: ReplicaLoad, workers: int) -> None:
    """Records that the replica's node has changed its number of workers."""
    if load in load.replica_set.serving:
        load.replica_set.workers += workers - load.workers
    load.workers = workers
    set_depth(load)


def set_prefetch_factor(replica_set: ReplicaSet, prefetch_factor: int | None) -> None:
    replica_set.prefetch_factor = prefetch_factor
    for load in replica_set.serving:
        set_depth(load)


def set_depth(load: ReplicaLoad) -> None:
    replica_set = load.replica_set
    if load not in replica_set.serving:
        return
    workers, cover, per_round_trip = load.workers, 0, 0
    if load.task_s is not None:
        task_s = max(load.task_s, 1e-6)
        cover = int(_COVERED_S / task_s)
        is_far = 2 * load.round_trip_s * workers > task_s
        # The depth grows only after a first delivery has shown whether the link is narrow too.
        if is_far and load.turnaround.mean_s is not None:
            count = round(load.round_trip_s / max(task_s / workers, load.transfer_s))
            per_round_trip = min(count, _MAX_PER_ROUND_TRIP_AND_WORKER * workers)
    if replica_set.prefetch_factor is None:
        depth = workers * min(_MAX_DEPTH, _BASE_DEPTH + cover) + per_round_trip
    else:
        depth = workers * replica_set.prefetch_factor
    replica_set.depth += depth - load.depth
    replica_set.per_round_trip += per_round_trip - load.per_round_trip
    load.depth, load.per_round_trip = depth, per_round_trip
    update_room(load)


def update_room(load: ReplicaLoad) -> None:
    """Records whether the replica can take work. Call this after its work or health changes."""
    replica_set, health = load.replica_set, load.health
    in_hand = load.computing + load.transferring
    usable = (
        load in replica_set.serving
        and load.transferring < max(_MAX_TRANSFERS, load.workers) + 2 * load.per_round_trip
        and in_hand < load.link_depth
        and not load.overtaken_transfers
    )
    if health.condition is not Condition.HEALTHY and load in replica_set.serving:
        if health.condition is Condition.RESTING:
            replica_set.resting[load] = None
            replica_set.next_trial_at = min(replica_set.next_trial_at, health.rests_until)
        usable = usable and health.condition is Condition.ON_TRIAL and not in_hand
    limits = (replica_set.idle, load.workers), (replica_set.with_capacity, load.depth)
    for group, limit in limits:
        if usable and load.computing < limit:
            group[load] = None
        else:
            group.pop(load, None)


def start_trials(replica_set: ReplicaSet, now: float) -> None:
    """Puts resting replicas on trial once their rest is over, or at once if all are resting."""
    has_no_other = len(replica_set.resting) == len(replica_set.serving)
    if has_no_other or now >= replica_set.next_trial_at:
        resting, replica_set.resting, replica_set.next_trial_at = replica_set.resting, {}, math.inf
        for load in resting:
            health = load.health
            if health.condition is Condition.RESTING and (
                has_no_other or now >= health.rests_until
            ):
                health.condition = Condition.ON_TRIAL
            update_room(load)


def forget_missing(replica_set: ReplicaSet, now: float, after_s: float) -> None:
    """Stops expecting the nodes that have been missing for longer than `after_s`."""
    since = {node: now if at is None else at for node, at in replica_set.missing.items()}
    replica_set.missing = {node: at for node, at in since.items() if now < at + after_s}


def pick(replica_set: ReplicaSet) -> ReplicaLoad | None:
    """Picks a replica with an idle worker, or else one with capacity. Replicas take turns."""
    group = replica_set.idle or replica_set.with_capacity
    if not group:
        return None
    load = next(iter(group))
    group.move_to_end(load)
    return load


def best(replica_set: ReplicaSet, but: Container[str] = ()) -> ReplicaLoad | None:
    """Picks the best replica on a node that is not in `but`, even if it has no capacity."""
    eligible = (load for load in replica_set.serving if load.node.name not in but)
    return min(eligible, key=rank, default=None)


def rank(load: ReplicaLoad) -> tuple[bool, int, bool, float, float]:
    """Sorts the healthiest replicas first, and among equals the least busy."""
    health, is_stuck = load.health, load.overtaken_transfers > 0
    return (
        is_stuck,
        health.condition.value,
        health.has_rested_lately,
        round(health.evidence, 1),
        load.computing / load.workers,
    )


def place(worker: DedicatedWorker, replica_set: ReplicaSet) -> None:
    """Picks a replica for the worker. The worker is lost if its named node doesn't serve."""

    def drawbacks(load: ReplicaLoad) -> tuple[bool, bool, float]:
        is_resting = load.health.condition is Condition.RESTING
        crowding = (load.dedicated_workers + 1) / load.workers
        return load.node.name in worker.avoid, is_resting, crowding

    eligible = [load for load in replica_set.serving if worker.node in (None, load.node.name)]
    if eligible:
        worker.load = min(eligible, key=drawbacks)
        worker.load.dedicated_workers += 1
    elif worker.node:
        worker.lost = Loss(worker.node, "it is not serving")


def unplace(worker: DedicatedWorker) -> ReplicaLoad | None:
    """Frees the worker's place. Returns its replica, unless it had none or was closed before."""
    if worker.load is None or worker.is_closed:
        return None
    worker.is_closed = True
    worker.load.dedicated_workers -= 1
    return worker.load


def record_work(load: ReplicaLoad, task_s: float) -> None:
    usual_s = task_s if load.task_s is None else load.task_s
    load.task_s = usual_s + (task_s - usual_s) * 0.25
    set_depth(load)


def record_delivery(load: ReplicaLoad, turnaround_s: float, transfer_s: float) -> None:
    """Limits the replica's work to what its link delivers in about the other nodes' time."""
    usual, is_first = load.replica_set.turnaround, load.turnaround.mean_s is None
    for turnaround in (load.turnaround, usual):
        mean_s = turnaround_s if turnaround.mean_s is None else turnaround.mean_s
        turnaround.mean_s = mean_s + (turnaround_s - mean_s) * _SMOOTHING
        turnaround.spread_s += (abs(turnaround_s - mean_s) - turnaround.spread_s) * _SMOOTHING
    load.transfer_s += (transfer_s - load.transfer_s) * (0.25 if load.transfer_s else 1)
    load.link_depth = math.inf
    if load.transfer_s and usual.mean_s and len(load.replica_set.serving) > 1:
        allowed_s = 2 * (usual.mean_s + load.round_trip_s)
        load.link_depth = max(1, int(allowed_s / load.transfer_s))
    if is_first:
        load.replica_set.changes += 1
        set_depth(load)


def late_after_s(*measures: Turnaround) -> float:
    """Returns how long an attempt may take, judged by the first measure that has any history."""
    for turnaround in measures:
        if turnaround.mean_s is not None:
            return max(MIN_LATE_S, 2.5 * turnaround.mean_s + 4 * turnaround.spread_s)
    return LATE_WITHOUT_HISTORY_S
