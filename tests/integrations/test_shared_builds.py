"""One build on a node serves all ranks of a job."""

import pytest
import torch

from rpcloader import RemoteDataset, WorkerPool
from tests.integrations.programs.shared_builds import Built
from tests.integrations.ranks import run_ranks


@pytest.fixture(scope="module")
def seen(nodes, tmp_path_factory):
    return run_ranks("shared_builds", 2, nodes, tmp_path_factory.mktemp("shared_builds"))


@pytest.mark.parametrize(
    "case", ["nothing", "our own import", "WORLD_SIZE", "plain", "seeded alike"]
)
def test_ranks_share_a_build_and_each_loads_as_itself(seen, case):
    first, second = seen[case]
    assert first[0] == second[0]
    assert (first[-2:], second[-2:]) == ([0, 0], [1, 1])


@pytest.mark.parametrize(
    "case", ["RANK", "SLURM_PROCID", "a copy of the environment", "get_rank", "a program"]
)
def test_a_build_that_reads_the_rank_is_that_ranks_own(seen, case):
    assert [sample[1] for sample in seen[case]] == [0, 1]


def test_a_build_that_draws_is_shared_only_by_ranks_with_its_seed(seen):
    own = [torch.rand((), generator=torch.Generator().manual_seed(rank)).item() for rank in (0, 1)]
    assert [sample[1] for sample in seen["seeded by rank"]] == own


def test_builds_that_wait_for_one_another_run_side_by_side(seen):
    assert len({sample[0] for sample in seen["waiting"]}) == 2


def test_a_dataset_that_is_made_again_is_built_again(seen):
    assert seen["again"][0] == seen["again"][1] and len(set(seen["again"][0])) == 2


def test_a_ranks_changes_stay_its_own(seen):
    assert [sample[2] for sample in seen["changed"]] == [10, 11]
    assert {sample[0] for sample in seen["changed"]} == {seen["again"][0][0]}


def test_a_build_with_shared_memory_is_that_ranks_own(seen):
    assert seen["shared memory"] == [0, 1]


def test_a_build_from_before_a_barrier_is_not_given_to_a_rank_after_it(seen):
    first, second = seen["prepared"]
    assert first[:2] == second[:2] and first[1] == "new"


def test_the_rank_that_built_it_may_go(seen):
    (built, _), after = seen["survivor"]
    assert after == (built, built)


def test_separate_runs_never_share(node, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    with WorkerPool(node) as one, WorkerPool(node) as other:
        datasets = [RemoteDataset(pool, Built) for pool in (one, other)]
        assert datasets[0].build != datasets[1].build
