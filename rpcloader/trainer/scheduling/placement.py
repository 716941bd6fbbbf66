"""How much work each replica may have, and which of them has capacity for more."""

from rpcloader.trainer.scheduling.records import DedicatedWorker, Loss, ReplicaLoad, ReplicaSet

_BASE_DEPTH = 2
# Tasks shorter than this are sent in greater numbers, to cover the round trip for the next ones.
_COVERED_S = 0.016
_MAX_DEPTH = 64
# A node whose link is the slow part gets no more work while this many results queue up on it.
_MAX_TRANSFERS = 4
_SMOOTHING = 0.1
_LATE_WITHOUT_HISTORY_S = 5.0
_MIN_LATE_S = 0.4


def admit(replica: ReplicaLoad) -> None:
    replica.replica_set.serving[replica] = None
    replica.replica_set.workers += replica.workers
    set_depth(replica)


def dismiss(replica: ReplicaLoad, loss: Loss) -> None:
    replica.lost = replica.lost or loss
    if replica in replica.replica_set.serving:
        del replica.replica_set.serving[replica]
        replica.replica_set.workers -= replica.workers
        replica.replica_set.depth -= replica.depth
        update_room(replica)


def set_prefetch_factor(replica_set: ReplicaSet, prefetch_factor: int | None) -> None:
    replica_set.prefetch_factor = prefetch_factor
    for replica in replica_set.serving:
        set_depth(replica)


def set_depth(replica: ReplicaLoad) -> None:
    if replica not in replica.replica_set.serving:
        return
    per_worker = replica.replica_set.prefetch_factor
    if per_worker is None:
        cover = int(_COVERED_S / max(replica.task_s, 1e-6)) if replica.task_s is not None else 0
        per_worker = min(_MAX_DEPTH, _BASE_DEPTH + cover)
    depth = replica.workers * per_worker
    replica.replica_set.depth += depth - replica.depth
    replica.depth = depth
    update_room(replica)


def update_room(replica: ReplicaLoad) -> None:
    replica_set = replica.replica_set
    usable = replica in replica_set.serving and replica.transferring < max(
        _MAX_TRANSFERS, replica.workers
    )
    for group, limit in (
        (replica_set.idle, replica.workers),
        (replica_set.with_capacity, replica.depth),
    ):
        if usable and replica.computing < limit:
            group[replica] = None
        else:
            group.pop(replica, None)


def pick(replica_set: ReplicaSet) -> ReplicaLoad | None:
    """A replica with an idle worker, or else one with capacity, in turn."""
    group = replica_set.idle or replica_set.with_capacity
    if not group:
        return None
    replica = next(iter(group))
    group.move_to_end(replica)
    return replica


def least_loaded(replica_set: ReplicaSet) -> ReplicaLoad | None:
    return min(
        replica_set.serving, key=lambda replica: replica.computing / replica.workers, default=None
    )


def place(worker: DedicatedWorker, replica_set: ReplicaSet) -> None:
    """Leaves it unplaced while no replica serves, and lost if the node that it names doesn't."""
    eligible = [r for r in replica_set.serving if worker.node in (None, str(r.node))]
    if eligible:
        worker.replica = min(eligible, key=lambda r: (r.dedicated_workers + 1) / r.workers)
        worker.replica.dedicated_workers += 1
    elif worker.node:
        worker.lost = Loss(worker.node, "it is not serving")


def record(replica: ReplicaLoad, task_s: float, turnaround_s: float) -> None:
    replica_set = replica.replica_set
    replica.task_s = (
        task_s if replica.task_s is None else replica.task_s + (task_s - replica.task_s) * 0.25
    )
    if replica_set.turnaround_s is None:
        replica_set.turnaround_s = turnaround_s
    error_s = turnaround_s - replica_set.turnaround_s
    replica_set.turnaround_s += error_s * _SMOOTHING
    replica_set.turnaround_spread_s += (abs(error_s) - replica_set.turnaround_spread_s) * _SMOOTHING
    set_depth(replica)


def late_after_s(replica_set: ReplicaSet) -> float:
    if replica_set.turnaround_s is None:
        return _LATE_WITHOUT_HISTORY_S
    return max(_MIN_LATE_S, 2.5 * replica_set.turnaround_s + 4 * replica_set.turnaround_spread_s)
