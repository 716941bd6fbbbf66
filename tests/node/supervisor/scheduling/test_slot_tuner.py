"""A node that chooses its number of workers: against simulated storage, and for real."""

import os
import time

import pytest

from rpcloader import RemoteDataLoader
from rpcloader.net.messages import Timing
from rpcloader.node.supervisor.scheduling.slot_tuner import MAX_WORKERS_PER_CPU, Memory, SlotTuner
from tests.toys import Numbers, indices_of

CPUS, BATCH, TICK_S = 4, 16, 0.5
GB = 1 << 30


class Simulation:
    def __init__(self):
        self.tuner, self.now = SlotTuner(CPUS, most=1000), 0.0

    def run(self, seconds, cpu_s=0.001, wait_s=0.05, readers=1e9, worker_bytes=0, crowded=True):
        """Storage serves `readers` at once. Returns the slots at each tick."""
        tuner, history, ends_at = self.tuner, [], self.now + seconds
        while self.now < ends_at:
            slots, started_at = tuner.slots, self.now
            blocked_s = wait_s * max(1, slots / readers)
            sample_s = max(cpu_s + blocked_s, cpu_s * slots / CPUS)
            for _ in range(max(1, round(BATCH * sample_s / TICK_S))):
                self.now += TICK_S
                history.append(slots)
            for _ in range(slots):
                timing = Timing(BATCH, BATCH * sample_s, blocked_s=BATCH * blocked_s)
                tuner.note(started_at, timing, crowded)
            tuner.decide(self.now, Memory(GB + slots * worker_bytes, 16 * GB))
        return history


def test_workers_that_wait_are_soon_many():
    history = Simulation().run(60)
    assert history[20] >= 16 * CPUS and max(history) == MAX_WORKERS_PER_CPU * CPUS


@pytest.mark.parametrize("limit", [{"cpu_s": 0.05, "wait_s": 0.001}, {"crowded": False}])
def test_it_stays_at_its_cpus_if_workers_compute_or_have_no_more_to_do(limit):
    assert set(Simulation().run(300, **limit)) == {CPUS}


def test_it_stops_where_the_cpus_are_full():
    assert Simulation().run(300, cpu_s=0.01, wait_s=0.03)[-1] == 4 * CPUS


def test_a_step_that_storage_does_not_repay_is_undone_and_seldom_tried_again():
    history = Simulation().run(3000, readers=CPUS)
    assert history.count(CPUS) > 0.95 * len(history)


@pytest.mark.parametrize("later", [{"readers": CPUS}, {"cpu_s": 0.05, "wait_s": 0}])
def test_it_backs_off_when_the_limit_moves(later):
    simulation = Simulation()
    assert simulation.run(30)[-1] > 8 * CPUS
    history = simulation.run(600, **later)[-100:]
    assert sorted(history)[50] <= 1.5 * CPUS


def test_memory_bounds_it():
    simulation = Simulation()
    assert 4 * CPUS <= max(simulation.run(120, worker_bytes=GB // 2)) <= 23
    assert simulation.run(120, worker_bytes=GB)[-1] <= 13


def test_a_launcher_without_a_number_runs_more_workers_than_cpus():
    cpus = len(os.sched_getaffinity(0))
    dataset = Numbers(100_000, hook=lambda _: time.sleep(0.05))
    with RemoteDataLoader(dataset, batch_size=2, workers="local") as loader:
        seen = []
        for batch in loader:
            seen += indices_of([batch])
            if loader.stats()["node/local/workers"] > cpus:
                break
    assert seen == list(range(len(seen)))
