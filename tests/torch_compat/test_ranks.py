import os

import pytest
import torch.distributed as dist

from rpcloader.system import limits
from rpcloader.torch_compat import ranks, torch_internals

EIGHT_TASKS = {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "96"}


@pytest.mark.parametrize(
    ("variables", "usable_cpus", "sharing"),
    [
        (EIGHT_TASKS, 12, 1),
        (EIGHT_TASKS, 48, 4),
        (EIGHT_TASKS, 128, 8),
        (EIGHT_TASKS | {"LOCAL_WORLD_SIZE": "8"}, 12, 1),
        (EIGHT_TASKS | {"SLURM_NTASKS_PER_NODE": "1", "LOCAL_WORLD_SIZE": "8"}, 48, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 16, 4),
        ({}, 16, 1),
    ],
)
def test_cpus_that_srun_has_divided_are_not_divided_again(
    monkeypatch, variables, usable_cpus, sharing
):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(limits, "usable_cpus", lambda: usable_cpus)
    assert ranks.local_ranks() == sharing


def test_ranks_agree_on_a_new_name_after_a_restart_that_their_agents_count_differently(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(torch_internals, "default_store", lambda: store)

    def name(rank, restarts):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        return ranks._name_from_store(object())

    first = name(0, restarts=0)
    assert name(1, restarts=0) == first
    second = name(1, restarts=1)
    assert name(0, restarts=0) == second != first
