"""A long round trip is measured, and told apart from a link that is narrow."""

import statistics

import pytest
import torch

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.net.chunk_stream import WINDOW_CHUNKS, ChunkStream
from rpcloader.trainer.io import node_link
from rpcloader.trainer.remote_loader.recorder import Recorder
from tests.nodes import wait_until
from tests.relay import Relay
from tests.toys import BULKY, Made, Numbers, indices_of

ROUND_TRIP_S = 0.1


@pytest.fixture
def results(monkeypatch):
    """Each ReceivedResult that a loader delivers."""
    seen, add = [], Recorder.add

    def note(self, received, *args, **kwargs):
        seen.append(received)
        add(self, received, *args, **kwargs)

    monkeypatch.setattr(Recorder, "add", note)
    return seen


@pytest.mark.filterwarnings("ignore:can't reach")
@pytest.mark.parametrize("data_port", ["relayed", "closed"])
def test_the_round_trip_is_no_part_of_the_transfer(launchers, results, data_port):
    with Relay(launchers[0], data_port, round_trip_s=ROUND_TRIP_S) as relay:
        loader = RemoteDataLoader(Numbers(6, BULKY), workers=relay.address, prefetch_factor=1)
        assert indices_of(loader) == [*range(6)]
    assert ROUND_TRIP_S <= results[-1].round_trip_s < 2 * ROUND_TRIP_S
    assert statistics.median(each.transfer_s for each in results) < ROUND_TRIP_S / 2


def test_a_delay_that_rises_in_mid_run_is_noticed(launchers, results, monkeypatch):
    monkeypatch.setattr(node_link, "_MAX_PING_PAUSE_S", 0.01)
    with Relay(launchers[0], round_trip_s=0.001) as relay, WorkerPool(relay.address) as pool:
        batches = iter(RemoteDataLoader(Numbers(10**6, BULKY), workers=pool))
        next(batches)
        relay.round_trip_s = ROUND_TRIP_S
        wait_until(lambda: next(batches) and results[-1].round_trip_s > ROUND_TRIP_S / 2)


def test_a_narrow_link_is_busy_and_not_far(launchers, results):
    with Relay(launchers[0], bytes_per_s=4 * BULKY / 0.1) as relay:
        assert indices_of(RemoteDataLoader(Numbers(4, BULKY), workers=relay.address))
    assert results[-1].round_trip_s < 0.05 < statistics.mean(each.transfer_s for each in results)


def test_a_link_that_is_only_far_does_not_turn_compression_on(launchers):
    dataset = Made(16, lambda _: torch.zeros(BULKY))
    with Relay(launchers[0], round_trip_s=ROUND_TRIP_S) as relay, WorkerPool(relay.address) as pool:
        loader = RemoteDataLoader(dataset, workers=pool, prefetch_factor=2)
        assert len(list(loader)) == 16
    assert loader.stats()["wire_bytes"] == loader.stats()["decoded_bytes"]


def test_small_writes_that_wait_for_credit_share_a_chunk():
    wire = []
    stream = ChunkStream(wire.append)
    assert stream.ping() and not stream.ping()
    for number in range(100):
        stream.write(iter([bytes([number])]))
    stream.acknowledged()
    assert len(wire) == WINDOW_CHUNKS + 1
    assert b"".join(chunk.data for chunk in wire) == bytes(range(100))
