"""Which rank of a distributed run this process is."""

import os

import torch.distributed as dist

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def rank_variables() -> dict[str, str | None]:
    """What a dataset's processes should find in their environment. None: unset."""
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    if dist.is_available() and dist.is_initialized():
        variables["RANK"] = str(dist.get_rank())
        variables["WORLD_SIZE"] = str(dist.get_world_size())
    return variables


def rank_and_world_size() -> tuple[int, int]:
    variables = rank_variables()
    return int(variables["RANK"] or 0), int(variables["WORLD_SIZE"] or 1)


def local_ranks() -> int:
    """How many ranks share this machine, as torchrun or SLURM tells it."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    return 1
