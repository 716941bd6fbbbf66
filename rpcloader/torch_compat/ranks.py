"""Which rank of a distributed run this process is."""

import os

import torch.distributed as dist

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def process_group() -> tuple[int, int] | None:
    """The rank and the world size, if torch.distributed is set up."""
    is_set_up = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_set_up else None


def rank_variables() -> dict[str, str | None]:
    """What a dataset's processes should find in their environment. None: unset."""
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    if group := process_group():
        variables["RANK"], variables["WORLD_SIZE"] = map(str, group)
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
