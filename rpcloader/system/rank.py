"""Which process of a distributed run speaks for all. It imports no torch."""

import os
import sys


def is_first_rank() -> bool:
    """By the process group if there is one, or else by what torchrun or srun has said."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return (os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0") == "0"
