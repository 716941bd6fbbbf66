"""What a pool's I/O thread tells its member, with real nodes."""

from functools import partial

import pytest
from torch.utils.data import Subset

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.elastic.member import Meter


class NoSupply:
    def attach(self, view):
        self.view = view
        return self

    def start(self): ...

    def check(self): ...

    def stop(self): ...


@pytest.fixture
def supplied(node):
    with WorkerPool(node) as pool:
        connections, supply, meter = pool.connections, NoSupply(), Meter()
        connections._new_io_loop = lambda: connections._supplied_loop(supply.attach)
        pool.batch_listener = lambda dataset: partial(meter.add, dataset)
        yield pool, supply, meter


def test_validation_is_told_from_training_even_as_a_split_of_one_dataset(supplied, node):
    pool, supply, meter = supplied
    whole, seen = RemoteDataset(pool, range, 30), []
    training = RemoteDataLoader(Subset(whole, range(20)))
    validation = RemoteDataLoader(Subset(whole, range(20, 30)))
    for loader in (training, validation, training):
        list(loader)
        seen.append(meter.read({node}).dataset)
    assert seen[0] == seen[2] == meter.read({node}).dataset != seen[1]
    assert supply.view.node_conditions() == ([node], {}, None)
