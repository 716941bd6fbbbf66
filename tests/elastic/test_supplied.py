"""What a pool's I/O thread tells its member, with real nodes."""

import pytest
from torch.utils.data import Subset

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.trainer.client.supplied import SuppliedLoop


class NoSupply:
    def start(self, io_loop):
        self.io_loop = io_loop

    def check(self, io_loop): ...

    def stop(self): ...


@pytest.fixture
def supplied(node):
    with WorkerPool(node) as pool:
        connections, supply = pool.connections, NoSupply()
        connections._new_io_loop = lambda: SuppliedLoop(
            connections.workers, connections.options, supply
        )
        yield pool, supply


def test_validation_is_told_from_training_even_as_a_split_of_one_dataset(supplied, node):
    pool, supply = supplied
    whole, seen = RemoteDataset(pool, range, 30), []
    training = RemoteDataLoader(Subset(whole, range(20)))
    validation = RemoteDataLoader(Subset(whole, range(20, 30)))
    for loader in (training, validation, training):
        list(loader)
        seen.append(supply.io_loop.busiest_dataset())
    assert seen[0] == seen[2] == supply.io_loop.busiest_dataset() != seen[1]
    assert supply.io_loop.node_conditions() == ([node], {}, None)
