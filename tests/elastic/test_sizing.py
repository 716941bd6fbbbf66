"""The policy against a simulated cluster."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.elastic.simulation import HOUR, NOISE, Simulation, Work, mean


def assert_settled(run, demand, start_s, end_s=math.inf):
    """Waits under 2%, at one size, of at most 1.25 times what its highest demand needs."""
    moments, needed = run.between(start_s, end_s), math.ceil(demand * (1 + NOISE))
    assert mean(moment.wait_share for moment in moments) < 0.02
    [target] = run.targets(start_s, end_s)
    assert target <= 1.25 * needed
    # Successors are paid for too.
    assert mean(moment.serving for moment in moments) <= 1.25 * needed + 0.05


@settings(max_examples=10)
@given(
    demands=st.lists(st.floats(0.2, 30), min_size=2, max_size=2),
    longest_queue_s=st.integers(10, 240),
    seed=st.integers(0, 99),
)
def test_it_settles_on_each_demand_in_turn(demands, longest_queue_s, seed):
    def work_at(now):
        return Work(demands[now // HOUR])

    run = Simulation(work_at, 64, queue_s=(0, longest_queue_s), seed=seed).run(2 * HOUR)
    for hour, demand in enumerate(demands):
        assert_settled(run, demand, (hour + 0.5) * HOUR, (hour + 1) * HOUR)
        targets = run.targets(hour * HOUR, (hour + 1) * HOUR)
        assert targets in (sorted(targets), sorted(targets, reverse=True))


def test_a_thousand_nodes_with_a_queue_pre_emption_time_limits_and_a_falling_demand():
    run = Simulation(
        lambda now: Work(880 if now < HOUR else 300),
        max_nodes=1000,
        queue_s=(20, 180),
        time_limit_s=HOUR,
        pre_emptions_per_hour=0.3,
    ).run(1.6 * HOUR)
    assert_settled(run, 880, 0.5 * HOUR, HOUR)
    assert_settled(run, 300, 1.25 * HOUR)
    assert max(run.targets()) > 900 and run.said("pre-empted") and not run.timed_out


def test_a_day_on_one_hour_jobs_never_waits_for_a_successor():
    run = Simulation(lambda _: Work(3.5), 4, queue_s=(30, 200), time_limit_s=HOUR).run(24 * HOUR)
    assert max(moment.wait_share for moment in run.between(HOUR / 2)) == 0
    assert not run.timed_out and 4 * 24 <= run.submitted <= 4 * 24 * 1.2
    assert mean(moment.serving for moment in run.moments) < 4.1


def test_pre_empted_nodes_are_replaced_without_changing_the_size():
    run = Simulation(lambda _: Work(20), 64, pre_emptions_per_hour=1).run(4 * HOUR)
    assert_settled(run, 20, HOUR / 2)
    assert len(run.said("pre-empted")) > 40


def test_it_stops_at_max_nodes_and_says_so_once():
    run = Simulation(lambda _: Work(50), 8).run(HOUR)
    assert max(moment.held for moment in run.moments) == 8 == run.submitted
    assert len(run.said("that is max_nodes")) == 1


def test_queued_jobs_count_as_coming():
    run = Simulation(lambda _: Work(3.4), 64, queue_s=(1500, 1500), beside=0.25).run(2 * HOUR)
    assert run.submitted == 4 and run.targets() == [1, 4]
    assert run.moments[10].held == 4  # The local node's figures were enough to go by.
    assert [line.endswith(": Resources") for line in run.said("has been queued")] == [True] * 5


def test_queued_jobs_are_given_back_once_they_are_not_needed():
    def work_at(now):
        return Work(3.4 if now < 600 else 0.1)

    run = Simulation(work_at, 64, queue_s=(HOUR, HOUR), beside=0.25).run(HOUR / 2)
    assert run.targets() == [1, 4, 2, 1] and run.moments[-1].held == 1


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (Work(20, most=0.4, limit="network"), "the network is the limit"),
        (Work(20, most=0.4, limit="storage"), "wait for storage"),
        (Work(0.6, overhead=0.3), "the nodes are not busy"),
    ],
)
def test_it_does_not_grow_for_another_limit(work, cause):
    run = Simulation(lambda _: work, 64).run(HOUR)
    assert run.targets() == [1] and len(run.said(cause)) == 1


def test_a_step_that_does_not_help_is_undone_and_tried_ever_more_rarely():
    run = Simulation(lambda _: Work(40, most=6, limit="hidden"), 64).run(8 * HOUR)
    assert 3 <= len(run.said("raised the rate by")) <= 5
    assert mean(moment.held for moment in run.between(HOUR)) <= 1.25 * 6
    assert mean(moment.wait_share for moment in run.between(HOUR)) < 1 - 5.9 / 40


def test_a_ceiling_does_not_hold_when_the_demand_rises():
    def work_at(now):
        return Work(9 if now < 900 else 18, overhead=0.05)

    run = Simulation(work_at, 64).run(1500)
    assert run.said("not tried for") and run.moments[-1].wait_share < 0.06


def test_a_step_down_that_hurts_is_undone():
    """Idle CPUs, but each node's own link is full."""

    def work_at(now):
        nodes = run.moments[-1].serving if run.moments else 0
        return Work(7) if now < 900 else Work(2, most=nodes * 0.26, limit="network")

    run = Simulation(work_at, 8)
    run.run(4 * HOUR)
    assert 2 <= len(run.said("with fewer the trainer waits")) <= 4
    assert mean(moment.wait_share for moment in run.between(900)) < 0.02


@pytest.mark.parametrize("other", [None, Work(0.5, dataset=1)], ids=["checkpoint", "validation"])
def test_half_an_hour_of_something_else_gives_nothing_back(other):
    run = Simulation(lambda now: Work(10) if now % HOUR < HOUR / 2 else other, 64).run(3 * HOUR)
    assert len(run.targets(HOUR / 4)) == 1


@pytest.mark.parametrize("other", [None, Work(0.5, dataset=1)], ids=["nothing", "another"])
def test_a_dataset_that_is_no_longer_read_is_forgotten(other):
    run = Simulation(lambda now: Work(10) if now < HOUR else other, 64).run(2.2 * HOUR)
    assert run.targets(HOUR, 1.9 * HOUR) == [11] and run.moments[-1].held == 1
