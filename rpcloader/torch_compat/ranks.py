"""Which rank of a distributed run this process is."""

import functools
import math
import os
import socket
import uuid

import torch.distributed as dist
from torch.utils.data import get_worker_info

from rpcloader.system import limits
from rpcloader.system.limits import count_in
from rpcloader.system.processes import start_of
from rpcloader.torch_compat import torch_internals

OWN_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_VARIABLES = (*OWN_RANK_VARIABLES, "WORLD_SIZE")


def process_group() -> tuple[int, int] | None:
    """Returns the rank and the world size, if torch.distributed is set up."""
    is_set_up = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_set_up else None


def rank_variables() -> dict[str, str | None]:
    """Returns what a dataset's processes should find in their environment. None means unset."""
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    if group := process_group():
        variables["RANK"], variables["WORLD_SIZE"] = map(str, group)
    return variables


def rank_and_world_size() -> tuple[int, int]:
    variables = rank_variables()
    return int(variables["RANK"] or 0), int(variables["WORLD_SIZE"] or 1)


def local_ranks() -> int:
    """Returns how many ranks share this process's CPUs, as torchrun or SLURM tells it."""
    tasks, node_cpus = count_in("SLURM_NTASKS_PER_NODE"), count_in("SLURM_CPUS_ON_NODE")
    ranks = count_in("LOCAL_WORLD_SIZE") or tasks or 1
    if ranks == tasks and node_cpus:
        # srun usually binds each task to its own part of the job's CPUs.
        return min(ranks, math.ceil(ranks * limits.usable_cpus() / node_cpus))
    return ranks


def job_name() -> str:
    """Returns a name that the ranks of one run share with no other run, or "" if none is known.

    Finding it needs no collective, so a rank may ask alone.
    """
    if rank_and_world_size()[1] == 1:
        return ""
    if "TORCHELASTIC_RUN_ID" in os.environ and process_group() is None:
        return _name_from_torchrun()
    return _name_from_store(dist.group.WORLD) if process_group() else ""


@functools.lru_cache(maxsize=1)
def _name_from_store(group: object) -> str:
    """Lets the first rank that asks choose the name. torchrun's store outlives a restart."""
    store = torch_internals.default_store()
    # A forked process shares its parent's connection to the store, and must not write to that.
    if store is None or group is _inherited_group or get_worker_info():
        return ""
    key = "rpcloader/job"
    try:
        chosen: str = store.compare_set(key, "", uuid.uuid4().hex).decode()
        # A name that this rank has taken before is from before a restart, so it is replaced.
        # TORCHELASTIC_RESTART_COUNT can't tell that, because each machine's agent counts alone.
        while store.add(f"{key}/{chosen}/{dist.get_rank()}", 1) > 1:
            chosen = store.compare_set(key, chosen, uuid.uuid4().hex).decode()
    except dist.DistError:  # The rank that held the store has ended.
        return ""
    return chosen


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = dist.group.WORLD if dist.is_available() else None


_inherited_group: object = None
os.register_at_fork(after_in_child=_note_fork)


def _name_from_torchrun() -> str:
    """Names the job by the ranks' parent process, for use before the process group is set up."""
    parent = os.getppid()
    if parent == 1 or not (started_at := start_of(parent)):
        return ""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return f"{socket.gethostname()} {parent} {started_at} {restarts}"
