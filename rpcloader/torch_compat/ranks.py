"""Which rank of a distributed run this process is."""

import functools
import os
import socket
import uuid

import torch.distributed as dist
from torch.utils.data import get_worker_info

from rpcloader.system.processes import start_of
from rpcloader.torch_compat import torch_internals

OWN_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_VARIABLES = (*OWN_RANK_VARIABLES, "WORLD_SIZE")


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


def job_name() -> str:
    """The same on the ranks of one run, and on no other run's. Empty if no such name is known.

    It needs no collective, so a rank may ask alone.
    """
    if rank_and_world_size()[1] == 1:
        return ""
    if "TORCHELASTIC_RUN_ID" in os.environ and process_group() is None:
        return _name_from_torchrun()
    return _name_from_store(dist.group.WORLD) if process_group() else ""


@functools.lru_cache(maxsize=1)
def _name_from_store(group: object) -> str:
    """The first rank to ask chooses it. torchrun's store outlives a restart of the ranks."""
    store = torch_internals.default_store()
    # A forked process shares its parent's connection to the store, and must not write to that.
    if store is None or group is _inherited_group or get_worker_info():
        return ""
    key = f"rpcloader/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        chosen: bytes = store.compare_set(key, "", uuid.uuid4().hex)
    except dist.DistError:  # The rank that held the store has ended.
        return ""
    return chosen.decode()


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = dist.group.WORLD if dist.is_available() else None


_inherited_group: object = None
os.register_at_fork(after_in_child=_note_fork)


def _name_from_torchrun() -> str:
    """Before the process group is set up, one machine's ranks know each other by their parent."""
    parent = os.getppid()
    if parent == 1 or not (started_at := start_of(parent)):
        return ""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return f"{socket.gethostname()} {parent} {started_at} {restarts}"
