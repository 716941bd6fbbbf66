from collections import Counter

from rpcloader.node.supervisor.scheduling.fair_share import (
    SHUT_OUT_S,
    FairShare,
    ReplicaQueue,
    Reservation,
    Usage,
)


def queue_of(slots, count, trainer=None, workers=8, result_bytes=0, now=0):
    queue = ReplicaQueue(trainer or Usage(), workers, result_bytes=result_bytes)
    for _ in range(count):
        slots.add(Reservation(queue), now)
    return queue


def start_all(slots, now=0):
    return list(iter(lambda: slots.start_next(now), None))


def test_slots_are_shared_by_trainer_however_many_jobs_each_has():
    slots, busy = FairShare(4, 100), Usage()
    for _ in range(3):
        queue_of(slots, 10, busy)
    modest = queue_of(slots, 10)
    started = Counter(reservation.queue.trainer for reservation in start_all(slots))
    assert started == {busy: 2, modest.trainer: 2}


def test_one_slot_is_shared_by_time_not_by_tasks():
    slots, now, used = FairShare(1, 100), 0.0, Counter()
    cost = {queue_of(slots, 2000): 0.01, queue_of(slots, 2000): 0.1}
    while now < 20:
        reservation = slots.start_next(now)
        now += cost[reservation.queue]
        used[reservation.queue] += cost[reservation.queue]
        slots.finish(reservation, 0, now)
    assert all(9 < seconds < 11 for seconds in used.values())


def test_a_trainer_learns_how_long_others_kept_it_waiting():
    slots = FairShare(1, 100)
    first = queue_of(slots, 3)
    (running,) = start_all(slots)
    late = queue_of(slots, 1, now=2)
    for now in (5, 6, 10):
        slots.finish(running, 0, now)
        (running,) = start_all(slots, now)
    assert [late.trainer.take_rivals_s() for _ in range(2)] == [3, 0]
    assert first.trainer.take_rivals_s() == 1


def test_a_job_that_is_stuck_in_every_slot_delays_others_only_briefly():
    slots = FairShare(2, 100)
    queue_of(slots, 5)
    assert len(start_all(slots)) == 2
    other = queue_of(slots, 5)
    assert not start_all(slots) and slots.next_deadline(0) == SHUT_OUT_S
    assert [reservation.queue for reservation in start_all(slots, SHUT_OUT_S)] == [other]


def fill(slots):
    count = 0
    while reservation := slots.start_next(0):
        slots.finish(reservation, 10, 0)
        count += 1
    return count


def test_a_job_that_is_not_read_leaves_memory_for_others():
    slots = FairShare(1, 200)
    queue_of(slots, 50, result_bytes=10)
    assert fill(slots) == 10
    queue_of(slots, 50, result_bytes=10)
    assert fill(slots) == 5


def test_only_an_urgent_task_exceeds_the_budget():
    slots = FairShare(2, 5)
    queue = queue_of(slots, 3, result_bytes=10)
    assert not start_all(slots)
    last = list(queue.shared)[-1]
    slots.prioritize(last)
    assert start_all(slots) == [last]
    slots.finish(last, 10, 0)
    slots.release(last)
    assert (slots.held_bytes, slots.running) == (0, 0)
