"""torch.distributed.checkpoint saves a loader at any moment, and loads it into a new one."""

import multiprocessing
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler

from rpcloader import RemoteDataLoader
from tests.toys import Augmented, Resumable, assert_same, indices_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is ")
LENGTH = 12
OWN_TO_EACH_RANK = {
    "shuffle": lambda: (Augmented(LENGTH), {"shuffle": True}),
    "streams": lambda: (Resumable(LENGTH), {"num_workers": 2}),
    "torch's workers": lambda: (Augmented(LENGTH), {"num_workers": 2, "seeding": "worker"}),
}


def new_loader(kind, workers, seed):
    torch.manual_seed(seed)
    dataset, options = OWN_TO_EACH_RANK[kind]()
    return RemoteDataLoader(dataset, 2, workers=workers, **options)


def assert_resumes(kind, workers, steps, folder, seed=0):
    saved = new_loader(kind, workers, seed)
    iterator = iter(saved) if steps else iter(())
    list(islice(iterator, steps))
    dcp.save({"loader": saved}, checkpoint_id=folder)
    expected = list(iterator) or list(saved)
    resumed = new_loader(kind, workers, seed + 100)
    dcp.load({"loader": resumed}, checkpoint_id=folder)
    assert_same(list(resumed), expected)


@pytest.mark.parametrize("steps", [0, 2, 6, 7], ids=["new", "midway", "last step", "ended"])
@pytest.mark.parametrize("kind", OWN_TO_EACH_RANK)
def test_a_new_loader_goes_on_exactly(tmp_path, kind, steps):
    assert_resumes(kind, "inline", steps, tmp_path)


def split_loader(workers, rank, world_size):
    sampler = DistributedSampler(range(LENGTH), world_size, rank, shuffle=False)
    return RemoteDataLoader(Augmented(LENGTH), sampler=sampler, workers=workers)


def one_of_two_ranks(rank, node, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for kind in OWN_TO_EACH_RANK:
        assert_resumes(kind, node, 2 + rank, folder / kind, seed=rank)
    grown = split_loader(node, rank, 2)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"loader": grown}, checkpoint_id=folder / "one rank", planner=planner)
    assert indices_of(islice(grown, 2)) == [2 + rank, 4 + rank]
    dcp.save({"loader": grown}, checkpoint_id=folder / "two ranks")
    dist.destroy_process_group()


def test_each_rank_gets_its_own_state_and_the_world_size_may_change(node, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = split_loader(node, 0, 1)
    assert indices_of(islice(alone, 2)) == [0, 1]
    dcp.save({"loader": alone}, checkpoint_id=tmp_path / "one rank")
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=one_of_two_ranks, args=(n, node, tmp_path)) for n in range(2)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    finally:
        for rank in filter(multiprocessing.Process.is_alive, ranks):
            rank.kill()
    shrunk = split_loader(node, 0, 1)
    dcp.load({"loader": shrunk}, checkpoint_id=tmp_path / "two ranks")
    assert indices_of(shrunk) == [*range(6, LENGTH)]
