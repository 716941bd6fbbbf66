"""How much work each node of a crew may have, and which of them has room."""

from rpcloader.trainer.work import Crew, Lane, Loss, Seat

_BASE_DEPTH = 2
# Tasks shorter than this are sent in greater numbers, to cover the round trip for the next ones.
_COVERED_S = 0.016
_MAX_DEPTH = 64
# A node whose link is the slow part gets no more work while this many results queue up on it.
_MAX_TRANSFERS = 4
_SMOOTHING = 0.1
_LATE_WITHOUT_HISTORY_S = 5.0
_MIN_LATE_S = 0.4


def admit(seat: Seat) -> None:
    seat.crew.seats[seat] = None
    seat.crew.workers += seat.workers
    set_depth(seat)


def dismiss(seat: Seat, loss: Loss) -> None:
    seat.lost = seat.lost or loss
    if seat in seat.crew.seats:
        del seat.crew.seats[seat]
        seat.crew.workers -= seat.workers
        seat.crew.depth -= seat.depth
        update_room(seat)


def set_prefetch_factor(crew: Crew, prefetch_factor: int | None) -> None:
    crew.prefetch_factor = prefetch_factor
    for seat in crew.seats:
        set_depth(seat)


def set_depth(seat: Seat) -> None:
    if seat not in seat.crew.seats:
        return
    per_worker = seat.crew.prefetch_factor
    if per_worker is None:
        cover = int(_COVERED_S / max(seat.task_s, 1e-6)) if seat.task_s is not None else 0
        per_worker = min(_MAX_DEPTH, _BASE_DEPTH + cover)
    depth = seat.workers * per_worker
    seat.crew.depth += depth - seat.depth
    seat.depth = depth
    update_room(seat)


def update_room(seat: Seat) -> None:
    crew = seat.crew
    usable = seat in crew.seats and seat.transferring < max(_MAX_TRANSFERS, seat.workers)
    for group, limit in ((crew.idle, seat.workers), (crew.roomy, seat.depth)):
        if usable and seat.computing < limit:
            group[seat] = None
        else:
            group.pop(seat, None)


def pick(crew: Crew) -> Seat | None:
    """A seat with an idle worker, or else one with room, in turn."""
    group = crew.idle or crew.roomy
    if not group:
        return None
    seat = next(iter(group))
    group.move_to_end(seat)
    return seat


def least_loaded(crew: Crew) -> Seat | None:
    return min(crew.seats, key=lambda seat: seat.computing / seat.workers, default=None)


def place(lane: Lane, crew: Crew) -> None:
    lane.seat = min(crew.seats, key=lambda seat: (seat.lanes + 1) / seat.workers, default=None)
    if lane.seat:
        lane.seat.lanes += 1


def record(seat: Seat, task_s: float, turnaround_s: float) -> None:
    crew = seat.crew
    seat.task_s = task_s if seat.task_s is None else seat.task_s + (task_s - seat.task_s) * 0.25
    if crew.turnaround_s is None:
        crew.turnaround_s = turnaround_s
    error_s = turnaround_s - crew.turnaround_s
    crew.turnaround_s += error_s * _SMOOTHING
    crew.turnaround_spread_s += (abs(error_s) - crew.turnaround_spread_s) * _SMOOTHING
    set_depth(seat)


def late_after_s(crew: Crew) -> float:
    if crew.turnaround_s is None:
        return _LATE_WITHOUT_HISTORY_S
    return max(_MIN_LATE_S, 2.5 * crew.turnaround_s + 4 * crew.turnaround_spread_s)
