"""How much work each replica may have, and which of them has capacity for more.

A result that is pulled takes two round trips besides its work: one from sending the attempt to its
report, and one from the pull to its bytes. So the limits on a far replica are raised by what it
can deliver in those round trips.
"""

import math
from collections.abc import Container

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
_LATE_WITHOUT_HISTORY_S = 5.0
MIN_LATE_S = 0.4


def admit(replica: ReplicaLoad) -> None:
    replica.replica_set.serving[replica] = None
    replica.replica_set.workers += replica.workers
    set_depth(replica)


def dismiss(replica: ReplicaLoad, loss: Loss) -> None:
    replica_set, replica.lost = replica.replica_set, replica.lost or loss
    if replica in replica_set.serving:
        del replica_set.serving[replica]
        replica_set.resting.pop(replica, None)
        replica_set.workers -= replica.workers
        replica_set.depth -= replica.depth
        replica_set.per_round_trip -= replica.per_round_trip
        update_room(replica)


def resize(replica: ReplicaLoad, workers: int) -> None:
    """Records that the replica's node has changed its number of workers."""
    if replica in replica.replica_set.serving:
        replica.replica_set.workers += workers - replica.workers
    replica.workers = workers
    set_depth(replica)


def set_prefetch_factor(replica_set: ReplicaSet, prefetch_factor: int | None) -> None:
    replica_set.prefetch_factor = prefetch_factor
    for replica in replica_set.serving:
        set_depth(replica)


def set_depth(replica: ReplicaLoad) -> None:
    replica_set = replica.replica_set
    if replica not in replica_set.serving:
        return
    workers, cover, per_round_trip = replica.workers, 0, 0
    if replica.task_s is not None:
        task_s = max(replica.task_s, 1e-6)
        cover = int(_COVERED_S / task_s)
        is_far = 2 * replica.round_trip_s * workers > task_s
        # The depth grows only after a first delivery has shown whether the link is narrow too.
        if is_far and replica.turnaround.mean_s is not None:
            count = round(replica.round_trip_s / max(task_s / workers, replica.transfer_s))
            per_round_trip = min(count, _MAX_PER_ROUND_TRIP_AND_WORKER * workers)
    if replica_set.prefetch_factor is None:
        depth = workers * min(_MAX_DEPTH, _BASE_DEPTH + cover) + per_round_trip
    else:
        depth = workers * replica_set.prefetch_factor
    replica_set.depth += depth - replica.depth
    replica_set.per_round_trip += per_round_trip - replica.per_round_trip
    replica.depth, replica.per_round_trip = depth, per_round_trip
    update_room(replica)


def update_room(replica: ReplicaLoad) -> None:
    """Records whether the replica can take work. Call this after its work or health changes."""
    replica_set, health = replica.replica_set, replica.health
    in_hand = replica.computing + replica.transferring
    usable = (
        replica in replica_set.serving
        and replica.transferring < max(_MAX_TRANSFERS, replica.workers) + 2 * replica.per_round_trip
        and in_hand < replica.link_depth
        and not replica.overtaken_transfers
    )
    if health.condition is not Condition.HEALTHY and replica in replica_set.serving:
        if health.condition is Condition.RESTING:
            replica_set.resting[replica] = None
            replica_set.next_trial_at = min(replica_set.next_trial_at, health.rests_until)
        usable = usable and health.condition is Condition.ON_TRIAL and not in_hand
    limits = (replica_set.idle, replica.workers), (replica_set.with_capacity, replica.depth)
    for group, limit in limits:
        if usable and replica.computing < limit:
            group[replica] = None
        else:
            group.pop(replica, None)


def start_trials(replica_set: ReplicaSet, now: float) -> None:
    """Puts resting replicas on trial once their rest is over, or at once if all are resting."""
    has_no_other = len(replica_set.resting) == len(replica_set.serving)
    if has_no_other or now >= replica_set.next_trial_at:
        resting, replica_set.resting, replica_set.next_trial_at = replica_set.resting, {}, math.inf
        for replica in resting:
            health = replica.health
            if health.condition is Condition.RESTING and (
                has_no_other or now >= health.rests_until
            ):
                health.condition = Condition.ON_TRIAL
            update_room(replica)


def forget_missing(replica_set: ReplicaSet, now: float, after_s: float) -> None:
    """Stops expecting the nodes that have been missing for longer than `after_s`."""
    since = {node: now if at is None else at for node, at in replica_set.missing.items()}
    replica_set.missing = {node: at for node, at in since.items() if now < at + after_s}


def pick(replica_set: ReplicaSet) -> ReplicaLoad | None:
    """A replica with an idle worker, or else one with capacity, in turn."""
    group = replica_set.idle or replica_set.with_capacity
    if not group:
        return None
    replica = next(iter(group))
    group.move_to_end(replica)
    return replica


def best(replica_set: ReplicaSet, but: Container[str] = ()) -> ReplicaLoad | None:
    """The healthiest replica, and of those the least loaded, even if it has no capacity."""
    eligible = (replica for replica in replica_set.serving if str(replica.node) not in but)
    return min(eligible, key=lambda r: (_unwellness(r), r.computing / r.workers), default=None)


def _unwellness(replica: ReplicaLoad) -> tuple[bool, int, bool, float]:
    health, is_stuck = replica.health, replica.overtaken_transfers > 0
    return is_stuck, health.condition.value, health.has_rested_lately, round(health.evidence, 1)


def place(worker: DedicatedWorker, replica_set: ReplicaSet) -> None:
    """Picks a replica for the worker, if any serves. It is lost if the node it names doesn't."""

    def rank(replica: ReplicaLoad) -> tuple[bool, bool, float]:
        is_resting = replica.health.condition is Condition.RESTING
        load = (replica.dedicated_workers + 1) / replica.workers
        return str(replica.node) in worker.avoid, is_resting, load

    eligible = [r for r in replica_set.serving if worker.node in (None, str(r.node))]
    if eligible:
        worker.replica = min(eligible, key=rank)
        worker.replica.dedicated_workers += 1
    elif worker.node:
        worker.lost = Loss(worker.node, "it is not serving")


def record_work(replica: ReplicaLoad, task_s: float) -> None:
    usual_s = task_s if replica.task_s is None else replica.task_s
    replica.task_s = usual_s + (task_s - usual_s) * 0.25
    set_depth(replica)


def record_delivery(replica: ReplicaLoad, turnaround_s: float, transfer_s: float) -> None:
    """Limits the replica's work to what its link delivers in about the other nodes' time."""
    usual, is_first = replica.replica_set.turnaround, replica.turnaround.mean_s is None
    for turnaround in (replica.turnaround, usual):
        mean_s = turnaround_s if turnaround.mean_s is None else turnaround.mean_s
        turnaround.mean_s = mean_s + (turnaround_s - mean_s) * _SMOOTHING
        turnaround.spread_s += (abs(turnaround_s - mean_s) - turnaround.spread_s) * _SMOOTHING
    replica.transfer_s += (transfer_s - replica.transfer_s) * (0.25 if replica.transfer_s else 1)
    replica.link_depth = math.inf
    if replica.transfer_s and usual.mean_s and len(replica.replica_set.serving) > 1:
        allowed_s = 2 * (usual.mean_s + replica.round_trip_s)
        replica.link_depth = max(1, int(allowed_s / replica.transfer_s))
    if is_first:
        set_depth(replica)


def late_after_s(*measures: Turnaround) -> float:
    """How long until an attempt counts as late, by the first measure that has any history."""
    for turnaround in measures:
        if turnaround.mean_s is not None:
            return max(MIN_LATE_S, 2.5 * turnaround.mean_s + 4 * turnaround.spread_s)
    return _LATE_WITHOUT_HISTORY_S
