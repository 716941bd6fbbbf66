import copy

import pytest
import torch

from rpcloader import RemoteModule, WorkerPool


@pytest.fixture(autouse=True)
def one_thread():
    """As on a node, so that sums are taken in the same order."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def node(heavy_node):
    return heavy_node


@pytest.fixture
def pool(node):
    pool = WorkerPool(node)
    yield pool
    pool.close()


@pytest.fixture
def twins(pool):
    """Makes a local module and a remote copy of it."""
    torch.manual_seed(0)

    def make(module):
        return copy.deepcopy(module), RemoteModule(pool, module)

    return make
