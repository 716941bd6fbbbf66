"""The estimate of a link's round trip, from made-up pings and transfers."""

import pytest

from rpcloader.trainer.io.routes import RoundTripEstimator

SIZE = 1_000_000


def run(link, round_trip_s, bytes_per_s, pings, queued=0):
    """Between two pings a result arrives, and each ping waits behind `queued` more of them."""
    for _ in range(pings):
        busy_s = link.transferred(SIZE, 0, 0, round_trip_s + SIZE / bytes_per_s)
        link.pinged(round_trip_s + queued * SIZE / bytes_per_s, queued * SIZE)
    return busy_s


@pytest.fixture
def link():
    link = RoundTripEstimator()
    link.pinged(0.001, 0)
    return link


@pytest.mark.parametrize("queued", [0, 8])
def test_a_delay_that_rises_is_followed_within_six_pings(link, queued):
    run(link, 0.001, 1e9, 100, queued)
    run(link, 0.3, 1e9, 6, queued)
    assert link.seconds == pytest.approx(0.3, rel=0.01)
    assert run(link, 0.3, 1e9, 1, queued) == pytest.approx(SIZE / 1e9, abs=0.001)


def test_a_delay_that_falls_is_followed_at_once(link):
    run(link, 0.3, 1e9, 6)
    link.transferred(SIZE, 0, 0, 0.02)
    assert link.seconds == 0.02
    link.pinged(0.01, SIZE)
    assert link.seconds == 0.01


def test_the_queue_on_a_narrow_link_is_not_taken_for_distance(link):
    assert run(link, 0.001, 1e7, 100, queued=4) == pytest.approx(0.1)
    assert link.seconds == pytest.approx(0.001)


def test_a_few_late_pings_change_nothing(link):
    for _ in range(5):
        link.pinged(2.0, 0)
    assert link.seconds == 0.001
